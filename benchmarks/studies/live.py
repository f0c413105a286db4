"""Times `warmtune.autotune` against `triton.autotune` on a GPU, with the same kernels and configs.

    python -m benchmarks.studies.live [matmul attention norm]

Each kernel and tuner has a process and an empty cache of its own. The processes compile side by side and take turns on
the GPU, and waiting for a turn is not counted.
"""

import argparse
import contextlib
import fcntl
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
import triton.testing

import warmtune
from benchmarks.studies.kernels import CASES, Launch
from warmtune._local import LocalClient
from warmtune._triton.calls import Call


class Turns:
    """A lock on the GPU that processes get in turn. It counts the time that this process has waited for it."""

    def __init__(self, folder: Path) -> None:
        self._queue, self._gpu = ((folder / name).open("w") for name in ("queue", "gpu"))
        self.waited_s = 0.0

    def take(self) -> None:
        began = time.perf_counter()
        fcntl.flock(self._queue, fcntl.LOCK_EX)
        fcntl.flock(self._gpu, fcntl.LOCK_EX)
        fcntl.flock(self._queue, fcntl.LOCK_UN)
        self.waited_s += time.perf_counter() - began

    def give(self) -> None:
        torch.cuda.synchronize()
        fcntl.flock(self._gpu, fcntl.LOCK_UN)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        self.take()
        try:
            yield
        finally:
            self.give()

    def seconds(self, work: Callable[[Any], object], kernel: Any) -> float:
        began = time.perf_counter() - self.waited_s
        work(kernel)
        torch.cuda.synchronize()
        return time.perf_counter() - self.waited_s - began


class Tuned(NamedTuple):
    seconds: float
    config: Any


def edited(kernel: Any) -> Any:
    """A kernel with other source, which Triton must compile anew."""
    copy = triton.jit(kernel.fn)
    copy._unsafe_update_src(f"{kernel.src}    # edited\n")
    return copy


def run_triton(name: str, folder: Path, results: Any) -> None:
    """Tune an edited kernel, which for Triton is the same as a new one, and then a new shape."""
    case, turns = CASES[name], _set_up(folder, f"{name}-triton")
    tuner = triton.autotune(case.configs(), case.key)(edited(case.kernel))
    bench = tuner._bench

    def bench_in_turn(*args: Any, config: Any, **kwargs: Any) -> Any:
        tuner.fn.run(*args, **kwargs | {"warmup": True}, **config.all_kwargs())
        with turns.turn():
            return bench(*args, config=config, **kwargs)

    with turns.turn():
        launches = {"edited kernel": case.call(*case.shapes[0]), "new shape": case.call(*case.shapes[-1])}
    tuner._bench = bench_in_turn
    for phase, launch in launches.items():
        tuned = Tuned(turns.seconds(launch, tuner), tuner.best_config)
        print(f"{name}, triton, {phase}: {tuned.seconds:.2f} s for {len(tuner.configs)} configs", flush=True)
        results.put((phase, tuned))
    results.put(None)


def run_warmtune(name: str, folder: Path, results: Any) -> None:
    """Tune the shapes in order from an empty store, then an edited kernel, and compare with Triton's results."""
    case, turns = CASES[name], _set_up(folder, f"{name}-warmtune")
    compile_configs = Call.compile
    compiling_s: list[float] = []

    def compile_out_of_turn(call: Call, configs: Any) -> None:
        turns.give()
        began = time.perf_counter()
        compile_configs(call, configs)
        compiling_s.append(time.perf_counter() - began)
        turns.take()

    Call.compile = compile_out_of_turn  # type: ignore[method-assign, assignment]
    began, client = time.perf_counter(), LocalClient()
    warmtune.tune(lambda _: 1.0, kernel="start", version="1", device="any", shape={}, space={"a": [1]}, client=client)
    print(f"{name}, warmtune: its service started in {time.perf_counter() - began:.1f} s", flush=True)

    decorate = warmtune.autotune(case.configs(), case.key, client=client)
    original = decorate(case.kernel)
    steps = [(f"shape {shape}", original, shape) for shape in case.shapes[:-1]]
    steps += [
        ("new shape", original, case.shapes[-1]),
        ("edited kernel", decorate(edited(case.kernel)), case.shapes[0]),
    ]
    ours = {}
    for phase, tuner, shape in steps:
        compiling_s.clear()
        with turns.turn():
            launch = case.call(*shape)
            tuned = Tuned(turns.seconds(launch, tuner), tuner.best_config)
        ours[phase] = tuned, launch
        study = client._transport.send("GET", "/v1/studies").json()["items"][0]
        spent = f"{study['seconds']:.2f} s in {study['trials']} trials, {sum(compiling_s):.2f} s of it compiling"
        print(f"{name}, warmtune, {phase}: {tuned.seconds:.2f} s ({spent} in {len(compiling_s)} rounds)", flush=True)

    for phase, theirs in iter(results.get, None):
        tuned, launch = ours[phase]
        ours_us, theirs_us = _time_in_turns(case.kernel, [tuned.config, theirs.config], launch, turns)
        times = f"{theirs.seconds:.1f} s | {tuned.seconds:.2f} s | {theirs.seconds / tuned.seconds:.1f}×"
        winners = f"{theirs_us:.1f} µs | {ours_us:.1f} µs | {ours_us / theirs_us - 1:+.1%}"
        print(f"| {name} | {len(original.configs)} | {phase} | {times} | {winners} |", flush=True)


def _time_in_turns(kernel: Any, configs: list[Any], launch: Launch, turns: Turns) -> list[float]:
    """The median of five timings of each config by Triton's own `do_bench`."""
    tuners = [triton.autotune([config], [])(kernel) for config in configs]

    def time_us(tuner: Any) -> float:
        return 1000 * float(triton.testing.do_bench(lambda: launch(tuner), 5, 20, return_mode="median"))

    with turns.turn():
        rounds = [list(map(time_us, tuners)) for _ in range(5)]
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


def _set_up(folder: Path, name: str) -> Turns:
    """Give this process its own caches, and pay for what any program pays once before its first kernel."""
    os.environ |= {"TRITON_CACHE_DIR": str(folder / name / "triton"), "WARMTUNE_HOME": str(folder / name / "home")}
    os.environ.pop("WARMTUNE_DATABASE_URL", None)
    triton.runtime.driver.active.get_current_target()
    triton.runtime.cache.triton_key()
    return Turns(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", default=list(CASES))
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        queues = {name: context.Queue() for name in options.kernels}
        processes = [
            context.Process(target=run, args=(name, Path(folder), queue))
            for name, queue in queues.items()
            for run in (run_triton, run_warmtune)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()


if __name__ == "__main__":
    main()
