"""Times each page of the dashboard in a large store, beside the API's answer for the same records.

The records are the synthetic ones of `benchmarks.service.store`. One HTTP client asks `warmtune serve` on loopback.
"""

import argparse
import contextlib
import itertools
import os
import random
import statistics
import tempfile
from pathlib import Path

import httpx
import psutil

from benchmarks.harness.postgres import Postgres
from benchmarks.harness.processes import Command
from benchmarks.service.store import fill, milliseconds, shapes
from service.context import open_service
from service.settings import Settings
from tuner.ops import Workload
from warmtune._runtime.detect import local_devices

LONGEST_JOB = 20_000
"""Trials. The page of a job is timed on this one."""
LAYERS = 100


def pages(client: httpx.Client, layers: list[Workload]) -> dict[str, tuple[str, str]]:
    """By name: the path of each page, and that of the route nearest to it."""
    request = {"layers": [{"workload": layer.model_dump(mode="json")} for layer in layers]}
    model = client.post("/v1/models", json=request).raise_for_status().json()["id"]
    first = f"{1:016x}"
    return {
        "savings": ("/", "/v1/savings?group_by=day"),
        "savings, filtered": ("/?op=conv2d", "/v1/savings?group_by=day&op=conv2d"),
        "jobs": ("/jobs", "/v1/jobs?limit=50"),
        f"a job of {LONGEST_JOB:,} trials": (f"/jobs/{first}", f"/v1/jobs/{first}/trials"),
        "schedules": ("/schedules", "/v1/schedules?limit=50"),
        "a search that finds nothing": ("/schedules?search=absent", "/v1/schedules?search=absent"),
        "a schedule": (f"/schedules/{first}", f"/v1/schedules/{first}"),
        "models": ("/models", "/v1/models"),
        f"a model of {LAYERS} workloads": (f"/models/{model}", f"/v1/models/{model}"),
        "workers": ("/workers", "/metrics"),
        "the form": ("/jobs/new", "/v1/devices"),
    }


def measure(settings: Settings, job_count: int, trial_count: int, requests: int) -> list[str]:
    """The rows of the table."""
    draw, service = random.Random(0), open_service(settings)
    workloads = list(itertools.islice(shapes(draw), job_count))
    each, extra = divmod(trial_count - LONGEST_JOB, job_count - 1)
    fill(service, workloads, [LONGEST_JOB, *(each + (i < extra) for i in range(job_count - 1))], draw)
    service.database.close()

    rows = []
    environment = {"home": settings.home, "database_url": settings.database_url or "", "log_level": "warning"}
    with Command("serve", "--no-worker", "--port", "0", settings=environment) as server, server.client() as client:
        process = psutil.Process(server.process.pid)

        def timed(path: str) -> list[float]:
            return milliseconds(lambda path: client.get(path).raise_for_status(), [path] * requests)

        paths = pages(client, workloads[-LAYERS:])
        # Start-up has ended once a lookup is answered.
        client.post("/v1/schedules/lookup", json={"workload": {"op": "matmul", "m": 1, "n": 1, "k": 1}})
        for name, (page, route) in paths.items():
            before_s = sum(process.cpu_times()[:2])
            times = timed(page)
            cpu_ms = 1e3 * (sum(process.cpu_times()[:2]) - before_s) / requests
            figures = statistics.median(times), max(times), cpu_ms, statistics.median(timed(route))
            rows.append(f"| {name} | {' | '.join(f'{figure:,.0f}' for figure in figures)} |")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=50_000)
    parser.add_argument("--trials", type=int, default=1_000_000)
    parser.add_argument("--requests", type=int, default=10, help="of each page; the first is counted too")
    parser.add_argument("--database", choices=["sqlite", "postgresql"], action="append")
    arguments = parser.parse_args()
    cpu = local_devices()[-1].device
    print(f"{cpu.model}, {cpu.cores} cores; {arguments.trials:,} trials in {arguments.jobs:,} jobs")
    for database in arguments.database or ["sqlite", "postgresql"]:
        with tempfile.TemporaryDirectory(prefix="warmtune-pages-") as home, contextlib.ExitStack() as stack:
            url = stack.enter_context(Postgres()).new_database() if database == "postgresql" else None
            settings = Settings(home=Path(home), database_url=url)
            rows = measure(settings, arguments.jobs, arguments.trials, arguments.requests)
        print(f"\n{database}, load average {os.getloadavg()[0]:.1f}\n")
        print("| page | median ms | slowest ms | the service's CPU ms | API, median ms |\n|" + " --- |" * 5)
        print("\n".join(rows), flush=True)


if __name__ == "__main__":
    main()
