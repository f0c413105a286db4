"""Times lookups and the loading of a job's history in a large store, and in one a tenth of the size.

The records are synthetic. Lookups are timed by an HTTP client, one at a time, against `warmtune serve` on loopback.
"""

import argparse
import contextlib
import functools
import gc
import itertools
import os
import random
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
import sqlalchemy as sa

from benchmarks.harness.postgres import Postgres
from benchmarks.harness.processes import Command
from history_db import devices, tables
from history_db.jobs import trials
from history_db.search import neighbours
from service.context import Service, open_service
from service.settings import Settings
from tuner.ops import Workload, parse_workload
from tuner.records import Config
from warmtune._runtime.detect import local_devices
from warmtune._runtime.device import Device

GPU = Device("cuda", "Synthetic GPU", "sm_90", 132, "synthetic", 80 << 30, 50 << 20, 227 << 10, 3350.0, 67.0, 990.0)
LONG_SEARCHES = 0.002
"""The share of workloads that had a full 512 trials. They lie together, so that loading there is the worst case."""
BATCH, BATCHES = 500, 7
KNOBS = ("block_m", "block_n", "block_k", "warp_m", "warp_n", "stages", "split_k", "raster")


def shapes(draw: random.Random) -> Iterator[Workload]:
    """Distinct matmuls and convolutions, in equal numbers."""
    seen = set()

    def size(low: int, high: int) -> int:
        return round(2 ** draw.uniform(low, high))

    while True:
        fields: dict[str, Any] = {"op": "matmul", "m": size(0, 13), "n": 8 * size(2, 11), "k": 8 * size(2, 11)}
        if draw.random() < 0.5:
            side, channels = size(3, 8), {"in_channels": 8 * size(0, 8), "out_channels": 8 * size(0, 8)}
            fields = {"op": "conv2d", "batch": size(0, 6), "height": side, "width": side, **channels, "layout": "NHWC"}
            fields["kernel"] = draw.choice([1, 3, 5])
        workload = parse_workload(fields | {"dtype": draw.choice(["float16", "bfloat16", "float32"])})
        if workload.key not in seen:
            seen.add(workload.key)
            yield workload


def well_tuned(step: int) -> Workload:
    return parse_workload({"op": "matmul", "batch": 3, "m": 1000, "n": 1000, "k": 1024 + 8 * step, "dtype": "int8"})


def fill(service: Service, workloads: Sequence[Workload], counts: Sequence[int], draw: random.Random) -> None:
    """Give each workload a job with that many trials, a winner and a saving, spread over the last 90 days."""
    knobs = ({knob: 2 ** draw.randrange(8) for knob in KNOBS} for _ in range(20_000))
    configs = [trials.encode_config(Config.of("cuda_mma", setting)) for setting in knobs]
    with service.database.write() as connection:
        device_pk = devices.offer(connection, GPU)
    for first in range(0, len(workloads), 1000):
        rows: dict[sa.Table, list[dict[str, Any]]] = {}
        for pk, (workload, count) in enumerate(
            zip(workloads[first : first + 1000], counts[first:], strict=False), first + 1
        ):
            at = time.time() - 90 * 86400 * (1 - pk / len(workloads))
            measured = [(config, draw.uniform(10, 100)) for config in draw.sample(configs, count)]
            for table, row in _records(pk, workload, device_pk, measured, at):
                rows.setdefault(table, []).append(row)
        with service.database.write() as connection:
            for table, batch in rows.items():
                connection.execute(table.insert(), batch)
    if service.database.engine.dialect.name == "postgresql":
        with service.database.write() as connection:
            for name in ("workloads", "schedules", "jobs"):
                connection.execute(sa.select(sa.func.setval(f"{name}_pk_seq", len(workloads))))
            connection.exec_driver_sql("ANALYZE")  # autovacuum would have, had the rows come one job at a time


def _records(
    pk: int, workload: Workload, device_pk: int, measured: list[tuple[str, float]], at: float
) -> Iterator[tuple[sa.Table, dict[str, Any]]]:
    here = {"pk": pk, "id": f"{pk:016x}", "workload_pk": pk, "device_pk": device_pk, "created_at": at}
    config, best_us = min(measured, key=lambda trial: trial[1])
    kernel = {"config": config, "family_version": 1, "latency_us": best_us}
    yield (
        tables.workloads,
        {"pk": pk, "key": workload.key, "op": workload.op, "dtype": workload.dtype, "label": workload.label},
    )
    yield tables.schedules, here | kernel | {"workspace_bytes": 64, "packed_bytes": 0, "standing": "current"}
    request = {"strategy": "xgboost", "history": True, "max_trials": 512, "max_seconds": 120, "seed": 0}
    outcome = {"status": "succeeded", "trials": len(measured), "seconds": 3, "seeded": True, "finished_at": at}
    yield tables.jobs, here | request | outcome | {"fastest_us": best_us, "schedule_pk": pk, "curve": [[1, best_us]]}
    saving = {"saved_s": 9, "with_history_s": 1, "without_history_s": 10, "basis": []}
    yield tables.savings, {"job_pk": pk, "kind": "estimated" if pk % 10 else "measured", **saving}
    constant = {
        "origin": "model",
        "status": "ok",
        "compile_s": 0.5,
        "measure_s": 0.01,
        "message": "",
        "disturbed": False,
    }
    for number, (config, latency_us) in enumerate(measured, 1):
        timing = {"config": config, "latency_us": latency_us, "elapsed_s": number / 10}
        yield tables.trials, {"job_pk": pk, "number": number, **kernel, **constant, **timing}


def milliseconds(action: Callable[[Any], object], inputs: Sequence[Any]) -> list[float]:
    times = []
    for each in inputs:
        began = time.perf_counter()
        action(each)
        times.append(1e3 * (time.perf_counter() - began))
    return times


def measure(settings: Settings, workload_count: int, trial_count: int, requests: int) -> dict[str, float]:
    draw, service = random.Random(0), open_service(settings)
    fresh, long = shapes(draw), max(neighbours.NEIGHBOURS, round(LONG_SEARCHES * workload_count))
    workloads = [*map(well_tuned, range(long)), *itertools.islice(fresh, workload_count - long)]
    each, extra = divmod(trial_count - 512 * long, workload_count - long)
    fill(service, workloads, [512] * long + [each + (i < extra) for i in range(workload_count - long)], draw)
    unseen = list(itertools.islice(fresh, requests))

    figures = {}
    environment = {"home": settings.home, "database_url": settings.database_url or "", "log_level": "warning"}
    with Command("serve", "--no-worker", "--port", "0", settings=environment) as server, server.client() as client:

        def look_up(workload: Workload, match: str) -> None:
            answer = client.post("/v1/schedules/lookup", json={"workload": workload.model_dump(mode="json")})
            assert answer.json()["match"] == match, answer.text

        def look_up_many(batch: list[dict[str, Any]], match: str) -> None:
            answer = client.post("/v1/schedules/lookups", json={"workloads": batch})
            assert [item["match"] for item in answer.json()["items"]] == [match] * len(batch)

        figures["first nearest lookup after a start, ms"] = milliseconds(lambda w: look_up(w, "nearest"), unseen[:1])[0]
        look_up(workloads[0], "exact")
        api = psutil.Process(server.process.pid)
        times = milliseconds(client.get, ["/healthz"] * requests)  # the least that a request can cost on this host
        figures["GET /healthz, p99 ms"] = statistics.quantiles(times, n=100)[-1]
        for match, asked in (("exact", draw.choices(workloads, k=requests)), ("nearest", unseen)):
            used_s = sum(api.cpu_times()[:2])
            times = milliseconds(functools.partial(look_up, match=match), asked)
            figures[f"{match} lookup, API's CPU ms"] = 1e3 * (sum(api.cpu_times()[:2]) - used_s) / requests
            figures[f"{match} lookup, median ms"] = statistics.median(times)
            figures[f"{match} lookup, p99 ms"] = statistics.quantiles(times, n=100)[-1]
        for match, asked in (("exact", workloads), ("nearest", unseen)):
            batches = [[w.model_dump(mode="json") for w in draw.choices(asked, k=BATCH)] for _ in range(BATCHES)]
            used_s = sum(api.cpu_times()[:2])
            times = milliseconds(functools.partial(look_up_many, match=match), batches)
            figures[f"{BATCH} {match} lookups at once, API's CPU ms"] = (
                1e3 * (sum(api.cpu_times()[:2]) - used_s) / BATCHES
            )
            figures[f"{BATCH} {match} lookups at once, median ms"] = statistics.median(times)
        for path in ("/v1/savings", "/v1/savings?group_by=day", "/v1/jobs", "/metrics"):
            times = milliseconds(lambda path: client.get(path).raise_for_status(), [path] * 5)
            figures[f"GET {path}, median ms"] = statistics.median(times)
        figures["API memory, MB"] = api.memory_info().rss / 1e6

    def load(workload: Workload) -> None:
        trials.decode_config.cache_clear()
        with service.database.read() as connection:
            assert len(neighbours.load(connection, service.index, workload, GPU)) == neighbours.NEIGHBOURS

    load(unseen[0])  # a worker reads the index, and then freezes its heap, when it starts
    gc.freeze()
    figures["a job's history, median ms"] = statistics.median(milliseconds(load, unseen[:50]))
    figures["a job's history beside 16 full searches, slowest ms"] = max(milliseconds(load, workloads[:10]))
    service.database.close()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=int, default=50_000)
    parser.add_argument("--trials", type=int, default=1_000_000)
    parser.add_argument("--requests", type=int, default=2000, help="of each kind of lookup")
    parser.add_argument("--database", choices=["sqlite", "postgresql"], action="append")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    columns = {}
    for database, share in itertools.product(arguments.database or ["sqlite", "postgresql"], (10, 1)):
        with tempfile.TemporaryDirectory(prefix="warmtune-store-") as home, contextlib.ExitStack() as stack:
            url = stack.enter_context(Postgres()).new_database() if database == "postgresql" else None
            sizes = arguments.workloads // share, arguments.trials // share
            figures = measure(Settings(home=Path(home), database_url=url), *sizes, arguments.requests)
        columns[f"{database}, {sizes[0]:,} / {sizes[1]:,}"] = figures | {"load average": os.getloadavg()[0]}

    cpu = local_devices()[-1].device
    print(f"{cpu.model}, {cpu.cores} cores; each column gives its workloads / trials\n")
    print("| |", " | ".join(columns), "|\n|" + " --- |" * (1 + len(columns)))
    for name in next(iter(columns.values())):
        print(f"| {name} |", " | ".join(f"{column[name]:,.1f}" for column in columns.values()), "|")


if __name__ == "__main__":
    main()
