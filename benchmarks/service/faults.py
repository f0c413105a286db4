"""Runs a small fleet on PostgreSQL under faults, then checks that it lost nothing and doubled nothing.

The API and the workers are the real processes; only the tuner is a stand-in. Everything is on loopback.
"""

import argparse
import contextlib
import itertools
import random
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import httpx
import psutil
import psycopg

from benchmarks.harness.postgres import Postgres, free_port
from benchmarks.harness.processes import Command, wait_for

APIS = 2
WORKERS = 3
TIMEOUT_S = 4.0
"""How long a silent worker keeps its jobs."""

# Counted by the database itself, so that a job that ended twice cannot hide it.
_COUNT_ENDINGS = """
CREATE TABLE endings (job_id text);
CREATE FUNCTION note_ending() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN INSERT INTO endings VALUES (NEW.id); RETURN NEW; END $$;
CREATE TRIGGER note_ending AFTER UPDATE ON jobs FOR EACH ROW
WHEN (NEW.finished_at IS DISTINCT FROM OLD.finished_at) EXECUTE FUNCTION note_ending();
"""


@dataclass
class Report:
    faults: Counter[str] = field(default_factory=Counter)
    statuses: Counter[str] = field(default_factory=Counter)
    resumed: int = 0
    trials: int = 0
    violations: list[str] = field(default_factory=list)


class Fleet:
    def __init__(self, postgres: Postgres, home: Path, log: IO[str], seed: int) -> None:
        self.postgres = postgres
        self.url = postgres.new_database()
        self.ports = [free_port() for _ in range(APIS)]
        self.random = random.Random(seed)
        self.commands: list[Command] = []
        self.seen_trials: set[tuple[Any, ...]] = set()
        self._home = home
        self._log = log

    def start(self, place: int) -> Command:
        """The first places are the API's, and the rest the workers'."""
        role = (
            ("serve", "--no-worker", "--port", str(self.ports[place])) if place < APIS else ("worker", "--device=cpu")
        )
        settings = {"home": self._home, "database_url": self.url, "worker_timeout_s": TIMEOUT_S, "jobs_per_cpu": 2}
        return Command(*role, settings=settings, module="benchmarks.harness.stand_in", log=self._log).__enter__()

    def query(self, statement: str) -> list[tuple[Any, ...]]:
        with psycopg.connect(self.url) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def stored_trials(self) -> set[tuple[Any, ...]]:
        return set(self.query("SELECT job_pk, number, config, status, elapsed_s FROM trials"))

    def processes(self) -> list[psutil.Process]:
        """Every process of this fleet, orphans included: each has the fleet's own home in its environment."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("WARMTUNE_HOME") == str(self._home):
                    found.append(process)
        return found

    def busy_worker(self) -> tuple[int, psutil.Process]:
        """A worker process that has a job, if any job is left, and the place of the command that started it."""

        def look() -> list[tuple[int, psutil.Process]]:
            busy = self.query("SELECT pid FROM workers, jobs WHERE worker_id = workers.id AND status = 'running'")
            idle = not self.query("SELECT 1 FROM jobs WHERE finished_at IS NULL LIMIT 1")
            return [
                (place, child)
                for place, command in enumerate(self.commands)
                for child in psutil.Process(command.process.pid).children()
                if (idle or (child.pid,) in busy) and child.children()
            ]

        return self.random.choice(wait_for(look))

    def restart(self, place: int, how: signal.Signals) -> None:
        self.commands[place].process.send_signal(how)
        self.commands[place].process.communicate()
        self.commands[place] = self.start(place)

    def kill_worker(self) -> None:
        self.busy_worker()[1].kill()

    def kill_worker_and_supervisor(self) -> None:
        place, worker = self.busy_worker()
        self.commands[place].process.send_signal(signal.SIGSTOP)  # so that it tells nobody
        worker.kill()
        self.restart(place, signal.SIGKILL)

    def kill_supervisor(self) -> None:
        self.restart(self.busy_worker()[0], signal.SIGKILL)

    def drain_worker(self) -> None:
        self.restart(self.busy_worker()[0], signal.SIGTERM)

    def kill_measuring_process(self) -> None:
        self.busy_worker()[1].children()[0].kill()

    def kill_api(self) -> None:
        self.restart(self.random.randrange(APIS), signal.SIGKILL)

    def pause_worker(self) -> None:
        worker = self.busy_worker()[1]
        worker.suspend()
        time.sleep(1.75 * TIMEOUT_S)
        worker.resume()

    def restart_database(self) -> None:
        self.busy_worker()
        self.postgres.crash()
        time.sleep(1)
        self.postgres.start()


FAULTS: tuple[Callable[[Fleet], None], ...] = (
    Fleet.kill_worker,
    Fleet.kill_worker_and_supervisor,
    Fleet.kill_supervisor,
    Fleet.drain_worker,
    Fleet.kill_measuring_process,
    Fleet.kill_api,
    Fleet.pause_worker,
    Fleet.restart_database,
)


@contextlib.contextmanager
def running(fleet: Fleet) -> Iterator[None]:
    try:
        with ThreadPoolExecutor(APIS + WORKERS) as pool:  # all at once, on an empty database
            for started in [pool.submit(fleet.start, place) for place in range(APIS + WORKERS)]:
                fleet.commands.append(started.result())
        fleet.query(_COUNT_ENDINGS)
        yield
    finally:
        with ThreadPoolExecutor(APIS + WORKERS) as pool:
            list(pool.map(Command.__exit__, fleet.commands))


def submit(fleet: Fleet, number: int, trials: int) -> str:
    """As a careful client does: try each API in turn under one key, until one accepts."""
    body = {"workload": {"op": "matmul", "m": 64, "n": 64, "k": 1 + number}, "budget": {"max_trials": trials}}
    ports = itertools.cycle(fleet.ports[:: 1 if number % 2 else -1])

    def attempt() -> str | None:
        with contextlib.suppress(httpx.TransportError), httpx.Client(trust_env=False, verify=False) as client:
            url = f"http://127.0.0.1:{next(ports)}/v1/jobs"
            response = client.post(url, json=body, headers={"Idempotency-Key": f"job {number}"})
            return None if response.status_code == 503 else str(response.raise_for_status().json()["id"])
        return None

    return wait_for(attempt, every_s=0.2)


def check(fleet: Fleet, accepted: list[str], trials: int, report: Report) -> None:
    jobs = fleet.query("SELECT id, pk, status, trials, attempts, error, schedule_pk FROM jobs")
    endings = Counter(job_id for (job_id,) in fleet.query("SELECT job_id FROM endings"))
    stored = fleet.stored_trials()
    measured: dict[int, list[str]] = {}
    for job_pk, _, config, *_ in sorted(stored):
        measured.setdefault(job_pk, []).append(config)
    expected = [f'{{"family":"stand_in","knobs":{{"number":{number}}}}}' for number in range(trials)]

    if sorted(accepted) != sorted(job[0] for job in jobs):
        report.violations.append(f"{len(accepted)} jobs were accepted, but the store has {len(jobs)}, or others")
    if lost := fleet.seen_trials - stored:
        report.violations.append(f"{len(lost)} trials were stored, and later lost or changed")
    for job_id, pk, status, count, attempts, error, schedule_pk in jobs:
        report.statuses[status] += 1
        report.resumed += attempts > 1
        if endings[job_id] != 1:
            report.violations.append(f"job {job_id} ended {endings[job_id]} times")
        if measured.get(pk, []) != expected[:count] or (status == "succeeded" and (count < trials or not schedule_pk)):
            report.violations.append(f"job {job_id} lacks a trial or its winner, or has a trial twice")
        if status != "succeeded" and "workers died" not in (error or ""):
            report.violations.append(f"job {job_id} is {status}: {error}")
    report.trials = len(stored)


def run(postgres: Postgres, folder: Path, jobs: int, trials: int, rounds: int, seed: int) -> Report:
    """Each round has every fault once, in a seeded order. Jobs arrive all the while."""
    report = Report()
    with (folder / "log").open("w") as log:
        fleet = Fleet(postgres, folder / "home", log, seed)
        faults = [fault for _ in range(rounds) for fault in fleet.random.sample(FAULTS, len(FAULTS))]
        with running(fleet), ThreadPoolExecutor(2) as clients:
            submissions: list[Future[str]] = []
            for turn, fault in enumerate(faults):
                for number in range(len(submissions), -(-jobs * (turn + 1) // len(faults))):
                    submissions.append(clients.submit(submit, fleet, number, trials))
                time.sleep(fleet.random.uniform(0.0, 0.6))
                fleet.seen_trials |= fleet.stored_trials()
                with contextlib.suppress(psutil.NoSuchProcess):
                    fault(fleet)
                    report.faults[fault.__name__] += 1
            accepted = [submission.result() for submission in submissions]
            with contextlib.suppress(TimeoutError):  # a job that is still open is reported below
                wait_for(lambda: not fleet.query("SELECT 1 FROM jobs WHERE finished_at IS NULL"), 300, every_s=0.5)
        check(fleet, accepted, trials, report)
    try:
        wait_for(lambda: not fleet.processes(), 20)
    except TimeoutError:
        report.violations.append(f"processes were left behind: {fleet.processes()}")
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--trials", type=int, default=60, help="of each job")
    parser.add_argument("--rounds", type=int, default=4, help="of every fault")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    folder, began = Path(tempfile.mkdtemp(prefix="warmtune-faults-")), time.monotonic()
    with Postgres(durable=True) as postgres:
        report = run(postgres, folder, **vars(arguments))
    print(f"{report.faults.total()} faults in {time.monotonic() - began:.0f} s: {dict(report.faults)}")
    print(f"jobs: {dict(report.statuses)}, of which {report.resumed} were resumed; {report.trials:,} trials")
    print("\n".join(report.violations) or "each job ended once; no trial was lost or doubled; no process was left")
    print(f"the fleet's log is {folder / 'log'}")
    raise SystemExit(bool(report.violations))


if __name__ == "__main__":
    main()
