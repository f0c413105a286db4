"""Checks that a store can still be written. A store on a full disk answers reads as usual."""

import shutil
import threading
import time
from pathlib import Path

from history_db import tokens
from history_db.database import Database, StoreError, new_id
from history_db.jobs import idempotency

MIN_FREE_BYTES = 2**20
WRITE_EVERY_S = 2.0
_PROBE_BYTES = 2**15
"""The probe is about as large as a schedule, so that it cannot fit in the slack of a page."""


class HealthCheck:
    """Anybody may ask for the service's health, so a write that succeeded is not repeated for `WRITE_EVERY_S`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._write_after = 0.0

    def run(self) -> None:
        """Raise `StoreError`, or one of the `UNAVAILABLE` errors, unless the store can be read and written."""
        with self._database.read() as connection:
            tokens.required(connection)
        is_file = self._database.engine.dialect.name == "sqlite"
        if is_file and shutil.disk_usage(Path(self._database.name).parent).free < MIN_FREE_BYTES:
            raise StoreError("the disk is full")
        with self._lock:
            if time.monotonic() >= self._write_after:
                self._write_probe()
                self._write_after = time.monotonic() + WRITE_EVERY_S

    def _write_probe(self) -> None:
        owner = f"health {new_id()}"
        with self._database.write() as connection:
            idempotency.remember(connection, owner, key="", digest="0" * _PROBE_BYTES, job_id="")
            idempotency.forget(connection, owner)
