"""Runs a small fleet on PostgreSQL under faults, then checks that it lost nothing and doubled nothing.

The API and the workers are the real processes; only the tuner is a stand-in. Everything is on loopback.
"""

import contextlib
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.harness.postgres import Postgres
from benchmarks.harness.processes import wait_for
from benchmarks.service.faults import audit, clients
from benchmarks.service.faults.audit import Report
from benchmarks.service.faults.clients import Accepted
from benchmarks.service.faults.fleet import FAULTS, Fleet, running

_CLIENTS = 4
_DRAINING_S = 900


def run(postgres: Postgres, folder: Path, jobs: int, trials: int, rounds: int, seed: int) -> Report:
    """Each round has every fault once, in a seeded order. Requests arrive, and the store is pruned, all the while."""
    report, done = Report(), threading.Event()
    with (folder / "log").open("w") as log:
        fleet = Fleet(postgres, folder / "home", log, seed)
        faults = [fault for _ in range(rounds) for fault in fleet.random.sample(FAULTS, len(FAULTS))]
        with running(fleet), ThreadPoolExecutor(1 + _CLIENTS) as pool, contextlib.ExitStack() as stack:
            audit.install(fleet)
            stack.callback(done.set)
            pruning = pool.submit(clients.keep_pruning, fleet, done)
            requests: list[Future[Accepted]] = []
            seen_trials = audit.trials_ever(fleet)
            for turn, fault in enumerate(faults):
                for number in range(len(requests), -(-jobs * (turn + 1) // len(faults))):
                    requests.append(pool.submit(clients.request, fleet, number, trials))
                time.sleep(fleet.random.uniform(0.0, 0.6))
                seen_trials |= audit.trials_ever(fleet)
                with contextlib.suppress(psutil.NoSuchProcess):
                    fault(fleet)
                    report.faults[fault.__name__] += 1
            accepted = [request.result() for request in requests]
            with contextlib.suppress(TimeoutError):  # A job that is still open is reported below.
                wait_for(lambda: not fleet.query("SELECT 1 FROM jobs WHERE finished_at IS NULL"), _DRAINING_S, 0.5)
            done.set()
            pruning.result()
        audit.check(fleet, accepted, seen_trials, report)
    try:
        wait_for(lambda: not fleet.processes(), 20)
    except TimeoutError:
        report.violations.append(f"processes were left behind: {fleet.processes()}")
    return report
