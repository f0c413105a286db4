"""Writes a running job's progress from a thread of its own, so that measuring never waits for the database."""

import threading
import time
from collections.abc import Sequence
from typing import Self

import sqlalchemy as sa

from history_db.database import Database
from history_db.jobs import lifecycle
from history_db.jobs.lifecycle import JobRow
from service.worker.retries import retry_transaction
from tuner.records import Trial
from tuner.task import Neighbour

BATCH_S = 0.2
QUIET_S = 1.0
"""How often the job's elapsed time is written while there are no trials to write."""


class Recorder:
    """Provides the tuner's callbacks. Everything that they receive is stored by the time that its `with` ends."""

    def __init__(self, database: Database, job: JobRow) -> None:
        self._database = database
        self._job = job
        self._began: float = time.monotonic() - job.seconds
        self._trials: list[Trial] = []
        self._written = 0
        self._neighbours: Sequence[Neighbour] = ()
        self._latest = job
        self._failure: Exception | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"recorder-{job.id}", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.join()
        self._raise_failure()

    def on_trials(self, batch: Sequence[Trial]) -> None:
        self._raise_failure()
        self._trials.extend(batch)

    def on_neighbours(self, used: Sequence[Neighbour]) -> None:
        self._neighbours = used

    def cancelled(self) -> bool:
        self._raise_failure()
        return bool(self._latest.cancelling)

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _run(self) -> None:
        try:
            while not self._closing.wait(BATCH_S):
                if len(self._trials) > self._written or self._seconds() > self._latest.seconds + QUIET_S:
                    self._flush()
                else:
                    self._latest = retry_transaction(self._database.read, self._look)
            self._flush()
        except Exception as error:
            self._failure = error

    def _seconds(self) -> float:
        return time.monotonic() - self._began

    def _look(self, connection: sa.Connection) -> JobRow:
        return lifecycle.hold(connection, self._job, locked=False)

    def _flush(self) -> None:
        batch = self._trials[self._written :]

        def write(connection: sa.Connection) -> JobRow:
            if not self._latest.seeded:
                lifecycle.record_seeds(connection, self._job, self._neighbours)
            return lifecycle.progress(connection, self._job, self._job.trials + self._written, batch, self._seconds())

        self._latest = retry_transaction(self._database.write, write)
        self._written += len(batch)
