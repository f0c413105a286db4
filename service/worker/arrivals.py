"""Tells an idle worker when a job is waiting for its device."""

import threading
import time

from history_db import notifications
from history_db.database import Database
from history_db.jobs import jobs
from service.worker.retries import retry_db


class JobArrivals:
    """On PostgreSQL it reads the store only after a notification. On SQLite it reads the store at every call."""

    def __init__(self, database: Database, device_id: str, poll_s: float) -> None:
        self._database = database
        self._device_id = device_id
        self._poll_s = poll_s
        self._listening = database.engine.dialect.name == "postgresql"
        self._notified = threading.Event()
        if self._listening:
            threading.Thread(target=retry_db, args=(self._listen,), name="job-listener", daemon=True).start()

    def wait(self) -> bool:
        """Wait briefly, and return whether a job is waiting."""
        if self._listening and not self._notified.wait(self._poll_s):
            return False
        self._notified.clear()
        waiting = retry_db(lambda: self._database.glance(lambda reader: jobs.any_waiting(reader, self._device_id)))
        if waiting:
            self._notified.set()  # Keep looking until every waiting job has been taken.
        elif not self._listening:
            time.sleep(self._poll_s)
        return waiting

    def _listen(self) -> None:
        for _ in notifications.listen_for_jobs(self._database, self._device_id):
            self._notified.set()
