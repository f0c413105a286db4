"""Tunes the formulas of `workloads/formulas.jsonl`, and times each beside the same function under `torch.compile`.

PyTorch compiles in other processes, which then time both sides in turns by the tuner's own method. A plain copy of as
many bytes takes its turn too. On a GPU those processes compile while the formulas are tuned.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.suites import suite
from tuner.execution.measuring.messages import Launch, Sampler
from tuner.execution.measuring.timing import take_turns
from tuner.learning.tables import Row, Table, write_tables
from tuner.ops import Workload
from tuner.records import Budget, Trial
from tuner.task import Task, Winner
from tuner.tune import Tuner
from warmtune._runtime.detect import LocalDevice, local_devices
from warmtune._runtime.libraries import load_runtime, use_threads_as_timed

NAMES = (
    *("residual + RMS norm", "group norm + SiLU", "global average pool", "channel gate", "max pool", "average pool"),
    *("NCHW to NHWC", "split heads", "rotary embedding", "upsample + concatenate", "embedding + position"),
    *("cross entropy", "bias gradient", "pixel shuffle", "L2 normalise", "L1 distances"),
)
_TOLERANCES = {"float16": 2e-3, "bfloat16": 1e-2, "float32": 2e-5}
"""Of the error's norm over the answer's."""
_SETTLE_S = 0.05
"""On a CPU, one side's threads get this long to stop spinning before the other's turn."""
_PEER_SETTINGS = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
"""The C library keeps freed memory, or PyTorch would pay page faults for each output, which our side allocates once."""


class Tuned(NamedTuple):
    winner: Winner
    trials: list[Trial]
    seconds: float


class Comparison(NamedTuple):
    ours_us: float
    torch_us: float
    copy_us: float
    error: float


@functools.cache
def _hardware(local: LocalDevice) -> Any:
    import torch

    from tuner.execution.measuring.cpu import Cpu

    use_threads_as_timed(local.device)
    load_runtime()
    import tvm  # noqa: F401  The libraries need its runtime.

    if local.device.kind == "cpu":
        torch.set_num_threads(local.device.cores)
        return Cpu(local.device)
    from tuner.execution.measuring.gpu import Gpu

    gpu = Gpu(local)
    torch.cuda.set_stream(torch.cuda.ExternalStream(gpu.stream))
    return gpu


def _random_inputs(workload: Workload, kind: str) -> list[Any]:
    """The integer inputs of these formulas are places in the longest axis of the first input."""
    import torch

    places = max(workload.inputs[0].shape)
    return [
        (
            torch.randint(places, each.shape, device=kind)
            if each.dtype == "int32"
            else torch.randn(each.shape, device=kind)
        ).to(getattr(torch, each.dtype))
        for each in workload.inputs
    ]


@functools.cache
def _compiled(local: LocalDevice, number: int, workload: Workload) -> Any:
    import torch

    from benchmarks.kernels.formula_peers import PEERS

    _hardware(local)
    function = torch.compile(PEERS[number], dynamic=False, fullgraph=True)
    function(*_random_inputs(workload, local.device.kind))
    return function


def compile_peer(local: LocalDevice, number: int, workload: Workload) -> None:
    _compiled(local, number, workload)


def compare(local: LocalDevice, number: int, workload: Workload, winner: Winner) -> Comparison:
    import torch
    import tvm_ffi

    hardware, peer, kind = _hardware(local), _compiled(local, number, workload), local.device.kind
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "kernel.so").write_bytes(winner.library)
        main = tvm_ffi.load_module(path)["main"]
    inputs = [_random_inputs(workload, kind) for _ in range(hardware.copies(workload))]
    outputs = [
        [torch.empty(t.shape, dtype=getattr(torch, t.dtype), device=kind) for t in workload.outputs] for _ in inputs
    ]
    workspace = torch.empty(winner.workspace_bytes, dtype=torch.uint8, device=kind)
    halves = [torch.zeros((2, workload.moved_bytes // 32 * 16), dtype=torch.uint8, device=kind) for _ in inputs]
    results: list[Any] = [None] * len(inputs)

    def run_peer(copy: int) -> None:
        """Each result is kept, so that PyTorch's allocator rotates outputs as our side does."""
        results[copy] = None
        results[copy] = peer(*inputs[copy])

    contenders: list[list[Launch]] = [
        [
            functools.partial(main, *map(tvm_ffi.from_dlpack, (*x, *y, workspace)))
            for x, y in zip(inputs, outputs, strict=True)
        ],
        [functools.partial(run_peer, copy) for copy in range(len(inputs))],
        [functools.partial(target.copy_, source) for source, target in halves],
    ]
    for launch in (launch for launches in contenders for launch in launches):
        launch()
    hardware.warm_up()
    with contextlib.ExitStack() as stack:
        samplers = [stack.enter_context(hardware.sampler(launches)) for launches in contenders]
        ours_us, torch_us, copy_us = map(
            statistics.median, take_turns([_settled(s) if kind == "cpu" else s for s in samplers])
        )
    answers = results[0] if isinstance(results[0], tuple) else (results[0],)
    errors = [
        (ours.float() - theirs.float()).norm() / theirs.float().norm()
        for ours, theirs in zip(outputs[0], answers, strict=True)
    ]
    return Comparison(ours_us, torch_us, copy_us, float(max(errors)))


def _settled(sampler: Sampler) -> Sampler:
    def sample(count: int) -> Sequence[float]:
        time.sleep(_SETTLE_S)
        return sampler(count + 1)[1:]

    return sample


def tune(tuner: Tuner, budget: Budget, workload: Workload) -> Tuned:
    trials: list[Trial] = []
    start = time.monotonic()
    if (winner := tuner.run(Task(workload, budget=budget), trials.extend).winner) is None:
        raise RuntimeError(f"no kernel worked: {trials[0].message}")
    return Tuned(winner, trials, time.monotonic() - start)


def describe(tuned: Tuned) -> str:
    config, failed = tuned.winner.config, [trial for trial in tuned.trials if trial.status != "ok"]
    knobs = " ".join(f"{name}={value}" for name, value in config.settings)
    faults = f", {len(failed)} failed ({failed[0].status}: {failed[0].message[:120]})" if failed else ""
    return f"{config.family} {knobs} | {len(tuned.trials)} trials, {tuned.seconds:.1f} s{faults}"


def tune_all(local: LocalDevice, workloads: dict[int, Workload], options: argparse.Namespace) -> dict[int, Tuned]:
    found = {}
    with (
        tempfile.TemporaryDirectory() as home,
        Tuner(local, Path(home)) as tuner,
        ThreadPoolExecutor(options.jobs) as threads,
    ):
        tuner.wait_ready()
        budget = Budget(max_seconds=options.max_seconds)
        for number, job in [(number, threads.submit(tune, tuner, budget, w)) for number, w in workloads.items()]:
            try:
                found[number] = tuned = job.result()
            except Exception as error:
                print(f"{NAMES[number]} failed: {str(error)[:300]}", flush=True)
                continue
            print(f"{NAMES[number]}: {tuned.winner.latency_us:.1f} µs | {describe(tuned)}", flush=True)
            if options.tables:
                rows = {t.config: Row(t.family_version, t.status, t.latency_us, 0.0, "", 0.0) for t in tuned.trials}
                write_tables(options.tables, [Table(workloads[number], local.device, rows, 0)], append=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--suite", default="formulas", help="a list with the same formulas, such as held-out-formulas")
    parser.add_argument("--rows", type=int, nargs="+", default=range(len(NAMES)), help="counted from 0")
    parser.add_argument("--max-seconds", type=float, default=120.0, help="the budget of each job")
    parser.add_argument("--jobs", type=int, default=1, help="how many are tuned at once")
    parser.add_argument("--peers", type=int, default=1, help="the processes that run PyTorch; with 0, only tune")
    parser.add_argument("--tables", type=Path, help="append the trials here, for the starter history")
    options = parser.parse_args()
    local = next(each for each in local_devices() if each.device.kind == options.device)
    workloads = {number: each for number, each in enumerate(suite(options.suite)) if number in options.rows}
    os.environ.update(_PEER_SETTINGS)
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(options.peers)]
        peers = {number: pools[at % len(pools)] for at, number in enumerate(workloads) if pools}
        compiling = [pool.submit(compile_peer, local, number, workloads[number]) for number, pool in peers.items()]
        if options.device == "cpu":  # There, a compiler would disturb the search's timings.
            wait(compiling)
        tuned = tune_all(local, workloads, options)
        wait(compiling)
        if peers:
            report(local, {number: (peers[number], workloads[number], tuned[number]) for number in tuned})
    raise SystemExit(len(tuned) < len(workloads))


def report(local: LocalDevice, rows: dict[int, tuple[ProcessPoolExecutor, Workload, Tuned]]) -> None:
    print("\n| formula | MB | ours, µs | torch.compile, µs | ratio | of a copy's bandwidth |\n" + "| --- " * 6 + "|")
    ratios = []
    for number, (peer, workload, tuned) in rows.items():
        try:
            ours_us, torch_us, copy_us, error = peer.submit(compare, local, number, workload, tuned.winner).result()
        except Exception as failure:
            print(f"| {NAMES[number]} | failed: {str(failure)[:300]!r} |", flush=True)
            continue
        ratios.append(torch_us / ours_us)
        ratio = f"{ratios[-1]:.2f}" if error <= _TOLERANCES[workload.dtype] else f"WRONG by {error:.1e}"
        figures = (
            f"{workload.moved_bytes / 1e6:.1f} | {ours_us:,.1f} | {torch_us:,.1f} | {ratio} | {copy_us / ours_us:.0%}"
        )
        print(f"| {NAMES[number]} | {figures} |", flush=True)
    mean = statistics.geometric_mean(ratios)
    print(f"\n{local.device.id}, {len(ratios)} rows: torch.compile over ours {mean:.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    main()
