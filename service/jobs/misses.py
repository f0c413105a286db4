"""Counts the lookups that found no winner. They are stored in the background, so that no lookup waits for a write."""

import contextlib
import threading
from collections import Counter

from history_db.database import UNAVAILABLE, Database
from history_db.winners import wanted
from history_db.winners.wanted import Miss
from tuner.ops import Workload

FLUSH_S = 5.0
MAX_HELD = 2000
"""Between two writes, misses of this many distinct workloads are counted. Those of further ones are not."""
MAX_KEY_LENGTH = 4096


class MissCounter:
    """One process's misses since it last stored them. Threads may share it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._counting, self._flushing = threading.Lock(), threading.Lock()
        self._held: Counter[Miss] = Counter()
        self._timer: threading.Timer | None = None

    def count(self, workload: Workload, device_id: str) -> None:
        miss = Miss(workload.key, workload.op, device_id)
        with self._counting:
            if len(miss.key) > MAX_KEY_LENGTH or (len(self._held) >= MAX_HELD and miss not in self._held):
                return
            self._held[miss] += 1
            if self._timer is None:
                self._timer = threading.Timer(FLUSH_S, self.flush)
                self._timer.daemon = True
                self._timer.start()

    def flush(self) -> None:
        """Store the misses now. If the database is down or full they are dropped, since they are only a hint."""
        with self._flushing:
            with self._counting:
                held, self._held = self._held, Counter()
                if self._timer is not None:
                    self._timer.cancel()
                    self._timer = None
            if held:
                with contextlib.suppress(*UNAVAILABLE), self._database.write() as connection:
                    wanted.add(connection, held)
