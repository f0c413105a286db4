"""A queue of jobs that share a device, against one job at a time with a fixed compile pool. Both go through REST.

    python -m benchmarks.search.sharing [--jobs 20] [--at-once 4] [--output FILE.json]

Each side is a new install. Afterwards both sides' winners are timed again, in turns, on the quiet device.
"""

import argparse
import contextlib
import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx

from benchmarks.harness.processes import Command, finished
from benchmarks.harness.suites import suite
from benchmarks.search import inputs
from tuner.execution.measuring.measurer import Measurer
from tuner.execution.measuring.messages import Case, Kernel, Request
from tuner.execution.pools import compile_cores
from tuner.ops import Workload

_WARM_UP = {"workload": {"op": "softmax", "rows": 1, "cols": 8}, "budget": {"max_trials": 1}}
_RETIMING_LIMIT_S = 60.0


def submit(client: httpx.Client, request: dict[str, Any]) -> str:
    return str(client.post("/v1/jobs", json=request).raise_for_status().json()["id"])


def busy_s(client: httpx.Client, job_id: str) -> float:
    total, query = 0.0, {"limit": "200"}
    while True:
        page = client.get(f"/v1/jobs/{job_id}/trials", params=query).raise_for_status().json()
        total += sum(trial["measure_s"] for trial in page["items"])
        if not page["next"]:
            return total
        query["cursor"] = page["next"]


def run_queue(client: httpx.Client, workloads: Sequence[Workload], budget: dict[str, float]) -> dict[str, Any]:
    start = time.monotonic()
    ids = [submit(client, {"workload": json.loads(workload.key), "budget": budget}) for workload in workloads]
    jobs = [finished(client, job_id) for job_id in ids]
    seconds = time.monotonic() - start
    if errors := [job["error"] for job in jobs if job["status"] != "succeeded"]:
        raise SystemExit(f"{len(errors)} jobs failed, the first with: {errors[0]}")
    return {
        "seconds": seconds,
        "busy_share": sum(busy_s(client, job_id) for job_id in ids) / seconds,
        "jobs": [{name: job[name] for name in ("seconds", "trials", "best", "phases_s")} for job in jobs],
    }


def download(client: httpx.Client, best: dict[str, Any], path: Path) -> Kernel:
    path.write_bytes(client.get(f"/v1/schedules/{best['schedule_id']}/library").raise_for_status().content)
    return Kernel(path, None, best["workspace_bytes"], best["packed_bytes"])


def report(sides: dict[str, dict[str, Any]]) -> str:
    lines = [
        "| queue | jobs a minute | device busy | median job, s | kernels, µs | misreported: median, worst |",
        "| --- " * 6 + "|",
    ]
    for name, side in sides.items():
        jobs = side["jobs"]
        errors = [abs(job["best"]["latency_us"] / job["quiet_us"] - 1) for job in jobs]
        cells = (
            f"{60 * len(jobs) / side['seconds']:.1f}",
            f"{side['busy_share']:.0%}",
            f"{statistics.median(job['seconds'] for job in jobs):.2f}",
            f"{statistics.geometric_mean(job['quiet_us'] for job in jobs):.2f}",
            f"{statistics.median(errors):.1%}, {max(errors):.1%}",
        )
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto", choices=("auto", "cuda", "cpu"))
    parser.add_argument("--jobs", type=int, default=20)
    parser.add_argument("--at-once", type=int, help="by default, the service's own")
    parser.add_argument("--job-seconds", type=float, default=120.0, help="each job's budget")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    local = inputs.find_device(options.device)
    kind = local.device.kind
    unseen = [workload for workload in suite("resnet50") + suite("transformers") if workload not in inputs.past()]
    workloads = [unseen[place * len(unseen) // options.jobs] for place in range(options.jobs)]
    slots = "jobs_per_gpu" if kind == "cuda" else "jobs_per_cpu"
    settings = {
        "one at a time": {slots: 1, "compilers": compile_cores(kind)},
        "shared": {slots: options.at_once} if options.at_once else {},
    }
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        quiet = stack.enter_context(contextlib.closing(Measurer(local, folder)))

        def start(name: str) -> httpx.Client:
            given = {"home": folder / name, "log_level": "warning", **settings[name]}
            server = stack.enter_context(Command("serve", "--port", "0", "--device", kind, settings=given))
            client = stack.enter_context(server.client())
            finished(client, submit(client, _WARM_UP))
            return client

        with ThreadPoolExecutor() as threads:
            clients = dict(zip(settings, threads.map(start, settings), strict=True))
        sides = {}
        for name, client in clients.items():
            sides[name] = run_queue(client, workloads, {"max_seconds": options.job_seconds})
            print(f"{name}: {sides[name]['seconds']:.1f} s", flush=True)
        for place, workload in enumerate(workloads):
            jobs = {name: side["jobs"][place] for name, side in sides.items()}
            kernels = tuple(
                download(clients[name], job["best"], folder / f"{name}{place}.so") for name, job in jobs.items()
            )
            reply = quiet.submit(Request(Case(workload, place), kernels, _RETIMING_LIMIT_S, final=True)).result()
            for job, measurement in zip(jobs.values(), reply.measurements, strict=True):
                job |= {"workload": workload.label, "quiet_us": measurement.latency_us}
        if options.output:
            options.output.write_text(json.dumps({"device": local.device.id, **sides}))
        print(f"\n{local.device.model}, {len(workloads)} jobs\n\n{report(sides)}", flush=True)


if __name__ == "__main__":
    main()
