"""Sends a worker's heartbeats, and takes over the jobs of workers whose heartbeats have stopped."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable

from history_db import workers
from history_db.database import cause
from history_db.workers import WorkerStatus
from service.jobs import transitions
from service.logs import log
from service.worker.job import WorkerContext

BUSY_WINDOW_S = 60.0
PRUNE_EVERY_S = 3600.0


class Heartbeat:
    """A background thread that reports this worker's state and load to the store."""

    def __init__(self, context: WorkerContext, busy_s: Callable[[], float]) -> None:
        self.state: WorkerStatus = "starting"
        self._context = context
        self._busy_s = busy_s
        self._timeout_s = context.service.settings.worker_timeout_s
        self._period_s = min(2.0, self._timeout_s / 6)
        self._samples = deque([(time.monotonic(), 0.0)])
        self._reap_after = self._prune_after = 0.0

    def start(self) -> None:
        threading.Thread(target=self._run, name="heartbeat", daemon=True).start()

    def _run(self) -> None:
        failing = False
        while True:
            try:
                self._beat()
                if self.state != "draining" and time.monotonic() >= self._reap_after:
                    self._reap()
                failing = False
            except Exception as error:  # If this thread died, the worker would lose every job that it took.
                if not failing:
                    log.warning("heartbeat failed: %s", cause(error), extra={"worker": self._context.worker_id})
                failing = True
            time.sleep(self._period_s)

    def _beat(self) -> None:
        context, now, busy_s = self._context, time.monotonic(), self._busy_s()
        then, busy_then_s = self._samples[0]
        share = min(1.0, (busy_s - busy_then_s) / max(now - then, self._period_s))
        with context.service.database.write() as connection:
            fields = {"state": self.state, "pid": os.getpid(), "busy_s": busy_s, "busy_share": share}
            workers.beat(connection, context.worker_id, self._timeout_s, **fields)
        if context.service.settings.heartbeat_file:
            context.service.settings.heartbeat_file.touch()
        if time.monotonic() - self._samples[-1][0] > self._timeout_s / 2:
            # Whatever delayed this heartbeat may have delayed the others too, so wait before taking their jobs.
            self._reap_after = time.monotonic() + self._timeout_s
        self._samples.append((time.monotonic(), busy_s))
        while len(self._samples) > 1 and self._samples[0][0] < now - BUSY_WINDOW_S:
            self._samples.popleft()

    def _reap(self) -> None:
        """Requeue the jobs and queue entries of dead workers, and now and then prune the queue."""
        service = self._context.service
        transitions.take_over(service)
        holders = service.queue.holders(self._context.device.id)
        with service.database.read() as connection:
            dead = holders - workers.alive(connection)
        if dead:
            service.queue.take_back(dead)
        if time.monotonic() >= self._prune_after:
            self._prune_after = time.monotonic() + PRUNE_EVERY_S
            service.queue.prune()
