"""A worker process. SIGTERM drains it. When its standard input closes, it requeues its jobs and exits."""

import contextlib
import gc
import json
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
from service.context import Service, open_service
from service.jobs import transitions
from service.jobs.requests import MAX_SECONDS
from service.logs import configure_logs, log
from service.problems import ProblemError
from service.settings import Settings, load_settings
from service.worker.arrivals import JobArrivals
from service.worker.heartbeat import Heartbeat
from service.worker.isolation import IsolationGate
from service.worker.job import Tuning, WorkerContext, run_job
from service.worker.rebuild import keep_rebuilding, keep_restoring
from service.worker.retries import retry_transaction
from warmtune._runtime.detect import LocalDevice
from warmtune._runtime.device import Device

POLL_S = 0.04
"""How often a worker with room may look for a job. That is one small read, which costs far less than DBOS's poll."""
EXIT_TIMEOUT_S = 5.0

OpenTuner = Callable[[LocalDevice, Settings], Tuning]


class Worker:
    """Takes the jobs for one device from the queue, and runs them on one shared tuner."""

    def __init__(self, service: Service, worker_id: str, local: LocalDevice, open_tuner: OpenTuner) -> None:
        self.draining = False
        self._local = local
        self._open_tuner = open_tuner
        self._tuner: Tuning | None = None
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
                tuner = self._open_tuner(self._local, self._context.service.settings)
                tuner.__enter__()
                self._tuner = tuner
            return self._tuner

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
        keep_rebuilding(self._context, lambda: not (self._gate.taken or self.draining or stopping.is_set()))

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


def main(open_tuner: OpenTuner) -> NoReturn:
    """Serve the device that the supervisor describes on the first line of standard input."""
    assignment = json.loads(sys.stdin.readline() or sys.exit(0))
    try:
        settings = load_settings()
        configure_logs(settings)
        local = LocalDevice(Device(**assignment["device"]), assignment["ordinal"])
        worker = Worker(open_service(settings), assignment["id"], local, open_tuner)
    except ProblemError as problem:
        sys.exit(f"warmtune: {problem.detail}")

    def leave_with_supervisor() -> None:
        while os.read(sys.stdin.fileno(), 1):
            pass
        worker.leave()

    signal.signal(signal.SIGTERM, lambda *_: setattr(worker, "draining", True))
    threading.Thread(target=leave_with_supervisor, name="supervisor-watch", daemon=True).start()
    worker.serve(warm=assignment["warm"])
    worker.leave()
