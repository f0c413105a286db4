"""Lets a job run alone on its worker, so that one which keeps killing workers takes no other job down with it."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class IsolationGate:
    """A first-come lock that ordinary jobs share, and that a job which must run alone holds exclusively."""

    def __init__(self) -> None:
        self.taken = 0
        """The number of jobs that are running or waiting to enter."""
        self.left_s = time.monotonic()
        """When the last job left, on the monotonic clock."""
        self._running: list[bool] = []
        self._changed = threading.Condition()
        self._entry_lock = threading.Lock()

    def close(self) -> None:
        """Let no more jobs enter."""
        with self._changed:
            self._running.append(True)

    @contextmanager
    def enter(self, *, alone: bool) -> Iterator[None]:
        with self._changed:
            self.taken += 1
        # The entry lock keeps later jobs behind one that is waiting to run alone.
        with self._entry_lock, self._changed:
            self._changed.wait_for(lambda: not self._running or not (alone or any(self._running)))
            self._running.append(alone)
        try:
            yield
        finally:
            with self._changed:
                self.left_s = time.monotonic()
                self.taken -= 1
                self._running.remove(alone)
                self._changed.notify_all()
