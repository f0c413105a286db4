"""Tunes Llama-3-8B's four projections with a range of m, and times each library at random sizes.

Every range is tuned first, one at a time, so that the history holds none of the sizes that it is judged at. Then each
of those sizes gets a search of its own. The range, that size's winner and PyTorch's product, which is cuBLAS on a GPU,
are timed in turns by the tuner's own method.
"""

import argparse
import contextlib
import functools
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import httpx
import torch
import tvm_ffi

import warmtune
from benchmarks.harness.processes import Command, wait_for
from tuner.execution.measuring.buffers import Hardware
from tuner.execution.measuring.server import open_hardware
from tuner.execution.measuring.timing import take_turns
from tuner.ops import Ranged, parse_workload
from tuner.ranges.sizes import ragged
from warmtune._runtime.detect import local_devices
from warmtune._runtime.libraries import use_threads_as_timed

PROJECTIONS = {"qkv": (6144, 4096), "output": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
"""The n and k of each."""
_TOLERANCE = 8e-3
"""The limit on the norm of the difference from PyTorch's result, over that result's norm."""

Fields = dict[str, Any]


def tune_range(
    client: warmtune.Client, http: httpx.Client, workload: Fields, device: str, max_seconds: float
) -> Fields:
    """Tune the range, and say how long a user waited for it."""
    start = time.monotonic()
    job = client.submit(workload, device=device, max_seconds=max_seconds)
    wait_for(lambda: client.job(job).status not in ("queued", "running"), 10 * max_seconds, every_s=0.1)
    waited_s, job = time.monotonic() - start, client.wait(job)
    found = http.get(f"/v1/jobs/{job.id}").json()
    phases_s = {"points": job.seconds - sum(found["phases_s"].values()), **found["phases_s"]}
    return {"waited_s": waited_s, "trials": job.trials, "phases_s": phases_s, "config": found["best"]["config"]}


def compare(hardware: Hardware, kernels: Sequence[warmtune.Kernel], point: Fields) -> Fields:
    """Time the range's kernel, the point's own and PyTorch at one size."""
    m, n, k = (point[name] for name in "mnk")
    new = functools.partial(torch.randn, device=hardware.device.kind, dtype=getattr(torch, point["dtype"]))
    copies = [(new(m, k), new(n, k) * k**-0.5, new(m, n)) for _ in range(hardware.copies(parse_workload(point)))]
    contenders: list[list[Callable[[], object]]] = []
    for kernel in kernels:
        main = tvm_ffi.load_module(kernel.library)["main"]
        workspace = copies[0][0].new_empty(kernel.schedule.workspace_bytes, dtype=torch.uint8)
        contenders.append([functools.partial(main, *map(tvm_ffi.from_dlpack, (*each, workspace))) for each in copies])
    contenders.append([functools.partial(torch.matmul, a, b.T, out=out) for a, b, out in copies])
    results = []
    for launches in contenders:
        copies[0][2].fill_(torch.nan)
        for launch in launches:
            launch()
        results.append(copies[0][2].to(torch.float32, copy=True))
    error = float((results[0] - results[-1]).norm() / results[-1].norm())
    with contextlib.ExitStack() as stack:
        samples = take_turns([stack.enter_context(hardware.sampler(launches)) for launches in contenders])
    latencies = dict(zip(("range_us", "own_us", "vendor_us"), map(statistics.median, samples), strict=True))
    return {"m": m, **latencies, "right": error <= _TOLERANCE, "own_config": kernels[1].schedule.config}


def summary(name: str, tuned: Fields, rows: Sequence[Fields]) -> str:
    behind = {row["m"]: row["range_us"] / row["own_us"] for row in rows}
    worst = max(behind, key=lambda m: behind[m])
    cells = (
        name,
        f"{tuned['waited_s']:.1f}",
        ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in tuned["phases_s"].items()),
        len(tuned["config"]["pieces"]),
        f"{statistics.geometric_mean(behind.values()):.3f}",
        f"{behind[worst]:.3f} at m = {worst}",
        f"{statistics.geometric_mean(row['vendor_us'] / row['range_us'] for row in rows):.3f}",
        sum(not row["right"] for row in rows),
    )
    return f"| {' | '.join(map(str, cells))} |"


def draw_sizes(workload: Fields, count: int, rng: random.Random) -> list[int]:
    ranged, sizes = parse_workload(workload), set[int]()
    assert isinstance(ranged, Ranged)
    while len(sizes) < min(count, ranged.most[0]):
        sizes.add(ragged(ranged, rng)[0])
    return sorted(sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--projections", nargs="+", choices=PROJECTIONS, default=list(PROJECTIONS))
    parser.add_argument("--sizes", type=int, default=40, help="distinct log-uniform sizes for each projection")
    parser.add_argument("--max-m", type=int, default=8192)
    parser.add_argument("--max-seconds", type=float, default=120.0, help="the budget of each job")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divide n and k by this, as a CPU needs")
    parser.add_argument("--server", help="a service on this host to use; by default one is started, on a new store")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, help="write every figure here, as JSON Lines")
    arguments = parser.parse_args()
    kind, rng = arguments.device, random.Random(arguments.seed)
    common = {"op": "matmul", "m": f"1..{arguments.max_m}", "transpose_b": True}
    common["dtype"] = "bfloat16" if kind == "cuda" else "float32"
    workloads = {
        name: common | {side: size // arguments.shrink for side, size in zip("nk", PROJECTIONS[name], strict=True)}
        for name in arguments.projections
    }
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory())
        serve = ("serve", "--port", "0", "--device", kind)
        url = (
            arguments.server
            or stack.enter_context(Command(*serve, settings={"home": home, "log_level": "warning"})).url
        )
        local = next(each for each in local_devices() if each.device.kind == kind)
        use_threads_as_timed(local.device)
        hardware: Any = open_hardware(local)
        hardware.warm_up()
        if kind == "cuda":
            torch.cuda.set_stream(torch.cuda.ExternalStream(hardware.stream))
        client = warmtune.Client(url, cache=Path(home, "client"))
        http = stack.enter_context(httpx.Client(base_url=url, trust_env=False))
        wait_for(lambda: any(each["status"] == "running" for each in http.get("/v1/workers").json()["items"]))
        output = stack.enter_context((arguments.output or Path(home, "rows")).open("w", buffering=1))
        tuned = {name: tune_range(client, http, each, kind, arguments.max_seconds) for name, each in workloads.items()}
        print(*(json.dumps({"projection": name, **each}) for name, each in tuned.items()), sep="\n", file=output)

        print(f"{local.device.model}, PyTorch {torch.__version__}\n")
        print(
            "| projection | tuned in, s | of which | pieces | over own winners | worst | PyTorch over range | wrong |"
        )
        print("| --- " * 8 + "|", flush=True)
        wrong = 0
        for name, workload in workloads.items():
            points = [workload | {"m": m} for m in draw_sizes(workload, arguments.sizes, rng)]
            for job in client.submit_many(points, device=kind, max_seconds=arguments.max_seconds):
                client.wait(job)
            ranged, rows = client.kernel(workload, device=kind), []
            for point in points:
                rows.append(compare(hardware, (ranged, client.kernel(point, device=kind)), point))
                print(json.dumps({"projection": name, **rows[-1]}), file=output)
            print(summary(name, tuned[name], rows), flush=True)
            wrong += sum(not row["right"] for row in rows)
    raise SystemExit(wrong > 0)


if __name__ == "__main__":
    main()
