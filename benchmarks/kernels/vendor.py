"""Tunes workloads over REST, checks each served library against PyTorch, and times it beside cuBLAS or cuDNN.

Jobs take the strategies in turn and share one store, so later ones are seeded by earlier ones. Both sides are
timed in turns by the tuner's own method, and the vendor is given the fastest of its routes.
"""

import argparse
import contextlib
import functools
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import httpx
import torch
import tvm_ffi

from benchmarks.harness.processes import Command, finished
from benchmarks.harness.suites import suite
from benchmarks.kernels import vendor_kernels
from benchmarks.kernels.routes import Route, Tensors
from tuner.devices.roofline import floor_us
from tuner.execution.measuring.gpu import Gpu
from tuner.execution.measuring.timing import take_turns
from tuner.ops import Workload
from warmtune._runtime.detect import local_devices
from warmtune._runtime.libraries import load_runtime
from warmtune._runtime.signature import Signature, in_order

Launches = Sequence[Callable[[], object]]
_TOLERANCES = {"float16": 2e-3, "bfloat16": 8e-3, "float32": 2e-5, "tf32": 1e-3, "int8": 0.0}
"""The limits on the norm of the error over the norm of the answer."""


def served_launches(
    library: Any, schedule: dict[str, Any], workload: Workload, copies: Sequence[Tensors]
) -> tuple[Launches, Any]:
    """A launch for each copy of the inputs, and the first one's output."""
    shape, dtype = workload.tensors[-1].shape, workload.tensors[-1].dtype
    outputs = [torch.full(shape, 127, dtype=getattr(torch, dtype), device="cuda") for _ in copies]
    workspace = torch.full((schedule["workspace_bytes"],), 255, dtype=torch.uint8, device="cuda")
    signature, launches = Signature.from_json(schedule["signature"]), []
    for tensors, out in zip(copies, outputs, strict=True):
        packed = torch.empty(schedule["packed_bytes"], dtype=torch.uint8, device="cuda")
        given = {**tensors, "packed": packed, "out": out, "workspace": workspace}
        if signature.prepare:
            library["prepare"](*map(tvm_ffi.from_dlpack, in_order(signature.prepare, given)))
        launches.append(functools.partial(library["main"], *map(tvm_ffi.from_dlpack, in_order(signature.main, given))))
    return launches, outputs[0]


def vendor_launches(route: Route, copies: Sequence[Tensors]) -> Launches:
    """A launch for each copy of the inputs.

    Each keeps its result alive, so that PyTorch's allocator rotates outputs as our side does.
    """
    results: list[Any] = [None] * len(copies)

    def launch(index: int, run: Callable[[], Any]) -> None:
        results[index] = None
        results[index] = run()

    return [functools.partial(launch, index, route.bind(tensors)) for index, tensors in enumerate(copies)]


def medians_us(gpu: Gpu, contenders: Sequence[Launches]) -> list[float]:
    with contextlib.ExitStack() as stack:
        samplers = [stack.enter_context(gpu.sampler(launches)) for launches in contenders]
        return [statistics.median(samples) for samples in take_turns(samplers)]


def medians_apart_us(gpu: Gpu, contenders: Sequence[Launches]) -> list[float]:
    """Time the contenders with a tiny ordinary kernel between launches, so that no launch overlaps the last."""
    spacer = torch.zeros(1, device="cuda").zero_
    spaced = [[step for launch in launches for step in (launch, spacer)] for launches in contenders]
    *halves, spacer_us = medians_us(gpu, [*spaced, [spacer] * 32])
    return [2 * half - spacer_us for half in halves]


def compare(gpu: Gpu, library: Any, schedule: dict[str, Any], workload: Workload, inputs: Tensors) -> dict[str, Any]:
    copies = [inputs, *({name: x.clone() for name, x in inputs.items()} for _ in range(gpu.copies(workload) - 1))]
    ours, out = served_launches(library, schedule, workload, copies)
    for launch in ours:
        launch()
    tf32 = getattr(workload, "allow_tf32", False)
    vendor_kernels.allow_tf32(tf32)
    torch.backends.cudnn.benchmark = True
    routes, refused = {}, []
    for route in vendor_kernels.routes(workload):
        try:
            launches = vendor_launches(route, copies)
            for launch in launches:
                launch()
            routes[route] = launches
        except (RuntimeError, ValueError):
            refused.append(route.name)
    ours_us, *vendor_us = medians_us(gpu, [ours, *routes.values()])
    best_us, best = min(zip(vendor_us, routes, strict=True), key=lambda pair: pair[0])
    apart_us = medians_apart_us(gpu, [ours, routes[best]])
    # This comes last, since PyTorch would keep the untuned cuDNN plan of this call for the vendor's routes.
    answer = vendor_kernels.expected(workload, inputs)
    error = float((out.to(answer.dtype) - answer).norm() / answer.norm().clamp(min=1e-30))
    return {
        "right": error <= _TOLERANCES["tf32" if tf32 else workload.dtype],
        "error": error,
        "ours_us": ours_us,
        "vendor_us": best_us,
        "ours_apart_us": apart_us[0],
        "vendor_apart_us": apart_us[1],
        "floor_us": floor_us(gpu.device, workload),
        "route": best.name,
        "unfused": best.unfused,
        "refused": refused,
    }


def run_one(
    client: httpx.Client, gpu: Gpu, folder: Path, workload: Workload, options: dict[str, Any]
) -> list[dict[str, Any]]:
    """Tune the workload, and give a row for each of its sets of inputs."""
    request = {"workload": json.loads(workload.key), "device": gpu.device.id, **options}
    job = finished(client, client.post("/v1/jobs", json=request).raise_for_status().json()["id"])
    if job["status"] != "succeeded":
        raise RuntimeError(job["error"])
    found = client.post("/v1/schedules/lookup", json={name: request[name] for name in ("workload", "device")})
    schedule = found.raise_for_status().json()["schedule"]
    path = folder / f"{schedule['id']}.so"
    if not path.exists():
        path.write_bytes(client.get(f"/v1/schedules/{schedule['id']}/library").raise_for_status().content)
    search = {
        **{name: job[name] for name in ("strategy", "trials", "seconds")},
        "seeds": len(job["seeds"]),
        "config": schedule["config"],
        "reported_us": schedule["latency_us"],
    }
    library = tvm_ffi.load_module(path)
    return [
        {"workload": f"{workload.label} {name}".strip(), **search, **compare(gpu, library, schedule, workload, inputs)}
        for name, inputs in vendor_kernels.input_sets(workload).items()
    ]


def line(row: dict[str, Any]) -> str:
    cells = (
        row["workload"],
        row["config"]["family"],
        f"{row['strategy']}, {row['seeds']} seeds, {row['trials']} trials, {row['seconds']:.1f} s",
        *(f"{row[name]:.1f}" for name in ("floor_us", "ours_us", "vendor_us")),
        f"{row['vendor_us'] / row['ours_us']:.2f}" if row["right"] else f"WRONG by {row['error']:.1e}",
        f"{row['vendor_apart_us'] / row['ours_apart_us']:.2f}",
        " ".join(row["unfused"]),
    )
    return f"| {' | '.join(cells)} |"


def summary(name: str, rows: Sequence[dict[str, Any]]) -> str:
    ratios = [row["vendor_us"] / row["ours_us"] for row in rows]
    apart = statistics.geometric_mean(row["vendor_apart_us"] / row["ours_apart_us"] for row in rows)
    return (
        f"{name}: {len(rows)} workloads, vendor over ours {statistics.geometric_mean(ratios):.2f} "
        f"(least {min(ratios):.2f}, apart {apart:.2f}), {sum(not row['right'] for row in rows)} wrong"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", help="names that `benchmarks.harness.suites` knows, or paths")
    parser.add_argument("--strategies", nargs="+", default=["xgboost", "genetic"], help="jobs take these in turn")
    parser.add_argument("--max-seconds", type=float, default=120.0, help="the budget of each job")
    parser.add_argument("--time-limit", type=float, default=float("inf"), help="start no job after this many seconds")
    parser.add_argument("--home", type=Path, help="the store to use; by default a new one")
    parser.add_argument("--output", type=Path, help="append each row here, as JSON")
    arguments = parser.parse_args()
    deadline, strategies = time.monotonic() + arguments.time_limit, itertools.cycle(arguments.strategies)
    results: dict[str, list[dict[str, Any]]] = {}
    listed, failures = [(name, workload) for name in arguments.suites for workload in suite(name)], 0
    with tempfile.TemporaryDirectory() as folder:
        settings = {"home": arguments.home or folder, "log_level": "warning"}
        server = Command("serve", "--port", "0", "--device", "cuda", settings=settings)
        load_runtime()
        import tvm  # noqa: F401  served libraries need its CUDA runtime

        gpu = Gpu(local_devices()[0])
        gpu.warm_up()
        torch.cuda.set_stream(torch.cuda.ExternalStream(gpu.stream))
        print(f"{gpu.device.model}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}\n")
        print(
            "| workload | family | search | floor µs | ours µs | vendor µs | ratio | apart | vendor's unfused steps |"
        )
        print("| --- " * 9 + "|")
        with server, server.client() as client:
            for name, workload in listed:
                if time.monotonic() > deadline:
                    break
                options = {"strategy": next(strategies), "budget": {"max_seconds": arguments.max_seconds}}
                try:
                    rows = [{"suite": name} | row for row in run_one(client, gpu, Path(folder), workload, options)]
                except Exception as error:
                    print(f"| {workload.label} | failed: {str(error)[:300]!r} |", flush=True)
                    failures += 1
                    continue
                failures += sum(not row["right"] for row in rows)
                results.setdefault(name, []).extend(rows)
                print(*map(line, rows), sep="\n", flush=True)
                if arguments.output:
                    with arguments.output.open("a") as output:
                        print(*map(json.dumps, rows), sep="\n", file=output)
    print("", *itertools.starmap(summary, results.items()), sep="\n")
    raise SystemExit(failures > 0)


if __name__ == "__main__":
    main()
