"""A worker process. SIGTERM drains it. When its standard input closes, it requeues its jobs and exits."""

import contextlib
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from history_db import devices
from history_db.database import UNAVAILABLE
from history_db.jobs import jobs, lifecycle
from service.context import Service
from service.jobs import transitions
from service.jobs.requests import MAX_SECONDS
from service.logs import log
from service.worker.arrivals import JobArrivals
from service.worker.heartbeat import Heartbeat
from service.worker.isolation import IsolationGate
from service.worker.job import Tuning, WorkerContext, run_job
from service.worker.rebuild import keep_rebuilding, keep_restoring
from service.worker.retries import retry_transaction
from warmtune._runtime.detect import LocalDevice

POLL_S = 0.04
"""How often a worker with room may look for a job. That is one small read, which costs far less than DBOS's poll."""
EXIT_TIMEOUT_S = 5.0
QUIET_S = 2.0
"""How long a worker must have had no job before it compiles ahead."""


class Worker:
    """Takes the jobs for one device from the queue, and runs them on one shared tuner."""

    def __init__(
        self,
        service: Service,
        worker_id: str,
        local: LocalDevice,
        start_tuner: Callable[[], Tuning],
        started: Tuning | None = None,
    ) -> None:
        self.draining = False
        self._start_tuner = start_tuner
        self._tuner = started
        self._tuner_lock = threading.Lock()
        self._gate = IsolationGate()
        self._leaving = threading.Lock()
        device_pk = retry_transaction(
            service.database.write, lambda connection: devices.ensure(connection, local.device)
        )
        self._context = WorkerContext(service, worker_id, local.device, device_pk, self.tuner)

    def tuner(self) -> Tuning:
        """Return the tuner, which is started on first use."""
        with self._tuner_lock:
            if self._tuner is None:
                self._tuner = self._start_tuner()
            return self._tuner

    def run(self, *, warm: bool) -> NoReturn:
        """Serve until SIGTERM has drained the worker, or its supervisor has gone."""

        def leave_with_supervisor() -> None:
            while os.read(sys.stdin.fileno(), 1):
                pass
            self.leave()

        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "draining", True))
        threading.Thread(target=leave_with_supervisor, name="supervisor-watch", daemon=True).start()
        self.serve(warm=warm)
        self.leave()

    def serve(self, *, warm: bool) -> None:
        """Take jobs until told to drain, and then finish the running ones."""
        context, service = self._context, self._context.service
        slots = service.settings.slots(context.device.kind)
        service.queue.listen(context.device.id, context.worker_id, slots, {"job": self._job})
        heartbeat = Heartbeat(context, lambda: self._tuner.busy_s if self._tuner else 0.0)
        heartbeat.start()
        threading.Thread(target=self._warm_up, args=(heartbeat, warm), name="warm-up", daemon=True).start()
        arrivals = JobArrivals(service.database, context.device.id, POLL_S)
        while not self.draining:
            if self._gate.taken >= slots:
                time.sleep(POLL_S)
            elif arrivals.wait():
                service.queue.wake(context.device.id)
                time.sleep(POLL_S)
        heartbeat.state = "draining"
        log.info("draining: %d jobs to finish", self._gate.taken, extra={"worker": context.worker_id})
        service.queue.drain(2 * MAX_SECONDS if self._gate.taken else 0)

    def leave(self) -> NoReturn:
        """Requeue the running jobs and exit, without waiting for them. Child processes end when their pipes close."""
        threading.Timer(EXIT_TIMEOUT_S, os._exit, [0]).start()
        with self._leaving:
            self._context.service.stopping.set()
            self._gate.close()
            with contextlib.suppress(*UNAVAILABLE):  # In an outage, the jobs move on when the heartbeat expires.
                transitions.hand_back(self._context.service, self._context.worker_id)
                # Close the tuner only now: a search that still had its lease would store the closing as a failure.
                if self._tuner is not None:
                    self._tuner.__exit__(None, None, None)
            os._exit(0)

    def _warm_up(self, heartbeat: Heartbeat, tuner_too: bool) -> None:
        stopping = self._context.service.stopping
        if tuner_too:
            try:
                self.tuner().wait_ready()
            except Exception as error:  # Each job tries to start the tuner again, and fails with the cause.
                if stopping.is_set():
                    return
                log.error("cannot start the tuner: %s", error, extra={"device": self._context.device.id})
        retry_transaction(self._context.service.database.read, self._context.service.index.refresh)
        gc.freeze()  # Otherwise each full collection walks all the compiler's objects, in the middle of some job.
        if not self.draining:
            heartbeat.state = "running"
        log.info("worker ready", extra={"worker": self._context.worker_id, "device": self._context.device.id})
        threading.Thread(target=keep_restoring, args=(self._context,), name="restore", daemon=True).start()
        if self._context.service.settings.precompile:
            threading.Thread(target=self._precompile, name="precompile", daemon=True).start()
        keep_rebuilding(self._context, self._is_idle)

    def _is_idle(self) -> bool:
        return not (self._gate.taken or self.draining or self._context.service.stopping.is_set())

    def _precompile(self) -> None:
        """Compile ahead in the pauses between jobs, once the tuner has been started, until nothing is left."""

        def is_quiet() -> bool:
            return self._is_idle() and time.monotonic() - self._gate.left_s > QUIET_S

        try:
            while not (self._tuner and is_quiet() and self._tuner.precompile(is_quiet)):
                time.sleep(QUIET_S / 8)
        except Exception as error:  # Jobs compile what they need, and report what is wrong.
            log.debug("cannot compile ahead: %s", error, extra={"worker": self._context.worker_id})

    def _job(self, job_id: str) -> None:
        """Handle a queue entry. If its job has gone, as after a cancel, the entry serves the next waiting job instead.

        So no job waits behind the entries of cancelled ones. Its own entry later serves another job, or none.
        """
        context, read = self._context, self._context.service.database.read
        next_id: str | None = job_id
        try:
            while next_id is not None and not self._try_job(next_id):
                next_id = retry_transaction(read, lambda connection: jobs.first_waiting(connection, context.device.id))
        except Exception:
            # If the worker carried on, nothing would end the job. Exiting requeues it, until `MAX_LOSSES` fails it.
            log.exception("the job's outcome could not be stored", extra={"job": next_id})
            os._exit(1)

    def _try_job(self, job_id: str) -> bool:
        read = self._context.service.database.read
        job = retry_transaction(read, lambda connection: lifecycle.find(connection, id=job_id))
        if job is None or job.status != "queued":
            return False
        with self._gate.enter(alone=job.losses >= transitions.MAX_LOSSES - 1):
            return run_job(self._context, job_id)
