"""Keeps one worker process alive for each local device. The workers end when this process does, however it ends."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Self

from history_db import workers
from history_db.database import UNAVAILABLE, cause
from service.context import Service
from service.logs import log
from service.problems import bad_field
from service.settings import prepare_home
from warmtune._runtime.detect import LocalDevice, gpu_problem, local_devices

START_S = 60.0
"""How long a new process has to send its first heartbeat."""
MAX_PAUSE_S = 30.0
STOP_S = 10.0
NVIDIA_DRIVER = Path("/dev/nvidiactl")


def choose_devices(choices: Sequence[str]) -> list[LocalDevice]:
    """Return the local devices named by `auto`, `cuda`, `cuda:N`, `cpu` or an id, or all of them if none is named."""
    present, problem, chosen = local_devices(), gpu_problem(), []
    if problem and NVIDIA_DRIVER.exists() and set(choices) <= {"auto"}:
        log.warning("a GPU is left unused: %s", problem)
    for choice in map(str.lower, choices):
        wanted = present[0].device.id if choice == "auto" else choice
        fitting = [local for local in present if wanted in _names(local)]
        if not fitting:
            ids = ", ".join(dict.fromkeys(local.device.id for local in present))
            hint = f" ({problem})" if problem and choice.startswith("cuda") else ""
            raise bad_field("device", f"this host has no {choice!r}{hint}; it has: {ids}")
        chosen += fitting
    return [local for local in present if local in chosen or not choices]


def _names(local: LocalDevice) -> tuple[str, ...]:
    return local.device.id, local.device.kind, f"{local.device.kind}:{local.ordinal}"


class Supervisor:
    """A context manager that runs the worker processes. Jobs for its devices are accepted once it is entered."""

    module = "service.worker"

    def __init__(self, service: Service, devices: Sequence[LocalDevice]) -> None:
        self._service = service
        self._devices = devices
        self._processes: dict[LocalDevice, subprocess.Popen[bytes]] = {}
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

    def _spawn(self, local: LocalDevice, worker_id: str) -> subprocess.Popen[bytes]:
        environment = os.environ | self._service.settings.environment()
        if not Path(__file__).is_relative_to(sys.prefix):  # run from a checkout, which may not be installed
            root = str(Path(__file__).parents[2])
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [root, environment.get("PYTHONPATH")]))
        # -P ignores a package named `service` in the working folder. A new session keeps Ctrl-C from the worker.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", self.module],
            stdin=subprocess.PIPE,
            stdout=sys.__stderr__,
            env=environment,
            bufsize=0,
            start_new_session=True,
        )
        self._processes[local] = process
        # On a GPU host the CPU is seldom asked for, so its compilers start with its first job.
        warm = local.device.kind == self._devices[0].device.kind
        assignment = {"id": worker_id, "device": asdict(local.device), "ordinal": local.ordinal, "warm": warm}
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(assignment).encode() + b"\n")
        return process


def _close_input(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin is not None
    process.stdin.close()
