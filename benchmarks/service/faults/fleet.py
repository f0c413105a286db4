"""A fleet of API processes and workers on one PostgreSQL server, and the faults that it is put through."""

import contextlib
import random
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import psutil
import psycopg

from benchmarks.harness.postgres import Postgres, free_port
from benchmarks.harness.processes import Command, wait_for

APIS = 2
WORKERS = 3
TIMEOUT_S = 4.0
"""How long a silent worker keeps its jobs."""


class Fleet:
    def __init__(self, postgres: Postgres, home: Path, log: IO[str], seed: int) -> None:
        self.postgres = postgres
        self.url = postgres.new_database()
        self.ports = [free_port() for _ in range(APIS)]
        self.random = random.Random(seed)
        self.commands: list[Command] = []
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
        yield
    finally:
        with ThreadPoolExecutor(APIS + WORKERS) as pool:
            list(pool.map(Command.__exit__, fleet.commands))
