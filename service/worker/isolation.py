"""Who is running on a worker. A job under suspicion runs alone, so that if it kills the worker it takes no other."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class IsolationGate:
    def __init__(self) -> None:
        self.taken = 0
        """By those that run and those that wait."""
        self._running: list[bool] = []
        self._changed = threading.Condition()
        self._door = threading.Lock()

    def close(self) -> None:
        """Let nobody else in."""
        with self._changed:
            self._running.append(True)

    @contextmanager
    def enter(self, *, alone: bool) -> Iterator[None]:
        with self._changed:
            self.taken += 1
        # The door keeps later arrivals behind one that is waiting to be alone.
        with self._door, self._changed:
            self._changed.wait_for(lambda: not self._running or not (alone or any(self._running)))
            self._running.append(alone)
        try:
            yield
        finally:
            with self._changed:
                self.taken -= 1
                self._running.remove(alone)
                self._changed.notify_all()
