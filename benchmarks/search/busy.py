"""Tunes on a CPU that busy loops are fighting over, and checks that no false figure comes of it, or stays.

    taskset -c 0,1 python -m benchmarks.search.busy [--loops 12]

Each workload is tuned with a control beside the loops, and then again once they have ended. Every stored latency is
then compared with a timing of its library that is taken apart.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

from benchmarks.demo import Fields, ended, tune
from benchmarks.harness.processes import Command
from benchmarks.search import inputs
from tuner.devices.roofline import floor_us
from tuner.execution.measuring.measurer import Measurer
from tuner.execution.measuring.messages import Case, Kernel, Request
from tuner.ops import parse_workload

WORKLOADS = [{"op": "matmul", "m": m, "n": n, "k": k} for m, n, k in ((64, 64, 128), (16, 16, 16), (128, 512, 512))]
_TIMINGS = 5


@contextlib.contextmanager
def busy_loops(count: int) -> Iterator[None]:
    """Each has a session of its own, so that Linux gives it as large a share as the whole service."""
    loop = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10_000))"
    processes = [subprocess.Popen([sys.executable, "-S", "-c", loop], start_new_session=True) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def items(http: httpx.Client, path: str, **filters: Any) -> list[Fields]:
    found: list[Fields] = http.get(path, params=filters).raise_for_status().json()["items"]
    return found


def timed_apart_us(http: httpx.Client, measurer: Measurer, schedule: Fields, folder: Path) -> float:
    (path := folder / f"{schedule['id']}.so").write_bytes(http.get(f"/v1/schedules/{schedule['id']}/library").content)
    kernel = Kernel(path, None, schedule["workspace_bytes"], schedule["packed_bytes"])
    request = Request(Case(parse_workload(schedule["workload"]), 0), (kernel,), 60.0, final=True)
    return statistics.median(measurer.submit(request).result().measurements[0].latency_us or 0 for _ in range(_TIMINGS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--loops", type=int, default=12)
    parser.add_argument("--workloads", type=int, default=len(WORKLOADS))
    parser.add_argument("--max-seconds", type=float, default=10.0, help="each job's budget")
    options = parser.parse_args()
    local, budget = inputs.find_device("cpu"), {"max_seconds": options.max_seconds}
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        serve = Command("serve", "--port=0", "--device=cpu", settings={"home": home, "log_level": "warning"})
        http = stack.enter_context(stack.enter_context(serve).client())
        measurer = stack.enter_context(contextlib.closing(Measurer(local, home)))
        tune(http, workload={"op": "matmul", "m": 96, "n": 96, "k": 96})  # Its binaries allow more trials.
        print("| workload | trials | disturbed | best over roofline | stored, µs | corrected, µs | apart, µs |")
        print("| --- " * 7 + "|")
        for workload in WORKLOADS[: options.workloads]:
            with busy_loops(options.loops):
                job = tune(http, workload=workload, budget=budget, compare=True)
                jobs = [job, ended(http, job["control_id"])]
            trials = [trial for each in jobs for trial in items(http, f"/v1/jobs/{each['id']}/trials", status="ok")]
            margin = min(trial["latency_us"] for trial in trials) / floor_us(local.device, parse_workload(workload))
            stored = {each["best"]["schedule_id"]: each["best"]["latency_us"] for each in jobs}
            tune(http, workload=workload, budget=budget, force=True)
            schedules = [http.get(f"/v1/schedules/{schedule_id}").json() for schedule_id in stored]
            corrected = [schedule["latency_us"] for schedule in schedules]
            apart = [timed_apart_us(http, measurer, schedule, home) for schedule in schedules]
            latencies = (", ".join(f"{us:,.1f}" for us in column) for column in (stored.values(), corrected, apart))
            counts = f"{len(trials)} | {sum(trial['disturbed'] for trial in trials)} | {margin:.1f}"
            print(f"| {job['label']} | {counts} | {' | '.join(latencies)} |", flush=True)


if __name__ == "__main__":
    main()
