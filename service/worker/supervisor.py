"""Keeps one worker process alive for each local device. The workers end when this process does, however it ends."""

import signal
import threading
import time
from collections.abc import Sequence
from typing import Self

from history_db import workers
from history_db.database import UNAVAILABLE, cause
from service.context import Service
from service.logs import log
from service.settings import prepare_home
from service.worker import launch
from service.worker.launch import Process
from warmtune._runtime.detect import LocalDevice

START_S = 60.0
"""How long a new process has to send its first heartbeat."""
MAX_PAUSE_S = 30.0
STOP_S = 10.0


class Supervisor:
    """A context manager that runs the worker processes. Jobs for its devices are accepted once it is entered."""

    def __init__(
        self, service: Service, devices: Sequence[LocalDevice], waiting: dict[LocalDevice, Process] | None = None
    ) -> None:
        """`waiting` has the processes that `launch.head_start` started."""
        self._waiting = {} if waiting is None else waiting
        self._service = service
        self._devices = devices
        self._processes: dict[LocalDevice, Process] = {}
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._ending = threading.Event()
        self.failed_starts = 0
        """The number of processes in a row that died within `START_S` of starting."""

    def __enter__(self) -> Self:
        if self._devices:
            prepare_home(self._service.settings)
        for local in self._devices:
            thread = threading.Thread(target=self._keep_running, args=(local, self._register(local)), daemon=True)
            thread.start()
            self._threads.append(thread)
        return self

    def __exit__(self, *_: object) -> None:
        """Stop now. Running jobs go back to the queue, and later go on from their stored trials."""
        with self._lock:
            self._ending.set()
            for process in self._processes.values():
                _close_input(process)
        deadline = time.monotonic() + STOP_S
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        for process in self._processes.values():
            process.kill()

    def drain(self) -> None:
        """Let the running jobs finish, and take no more."""
        with self._lock:
            self._ending.set()
            for process in self._processes.values():
                process.terminate()

    @property
    def running(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    def _register(self, local: LocalDevice) -> str:
        settings = self._service.settings
        with self._service.database.write() as connection:
            return workers.register(connection, local.device, local.ordinal, settings.slots(local.device.kind), START_S)

    def _keep_running(self, local: LocalDevice, worker_id: str | None) -> None:
        pause_s = 0.1
        while True:
            began = time.monotonic()
            try:
                self._run_process(local, worker_id or self._register(local))
            except (*UNAVAILABLE, OSError) as error:
                if self._ending.is_set():
                    return
                log.warning("cannot restart the worker yet: %s", cause(error), extra={"device": local.device.id})
            worker_id = None
            short_lived = time.monotonic() - began < START_S
            self.failed_starts = self.failed_starts + 1 if short_lived else 0
            pause_s = min(2 * pause_s, MAX_PAUSE_S) if short_lived else 0.1
            if self._ending.wait(pause_s):
                return

    def _run_process(self, local: LocalDevice, worker_id: str) -> None:
        with self._lock:
            process = None if self._ending.is_set() else self._spawn(local, worker_id)
        status = process.wait() if process else 0
        how = None
        if process and status and not (status == -signal.SIGTERM and self._ending.is_set()):
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            log.warning("the worker %s", how, extra={"worker": worker_id, "device": local.device.id})
        if process:
            _close_input(process)
        with self._service.database.write() as connection:
            workers.stop(connection, worker_id, how)

    def _spawn(self, local: LocalDevice, worker_id: str) -> Process:
        process = self._waiting.pop(local, None) or launch.spawn(self._service.settings, local, self._devices)
        self._processes[local] = process
        launch.tell(process, id=worker_id)
        return process


def _close_input(process: Process) -> None:
    assert process.stdin is not None
    process.stdin.close()
