"""Runs requests in the measuring process, in order, and replaces the process when a kernel takes it down."""

import contextlib
import logging
import os
import threading
import time
from collections import deque
from concurrent.futures import Future, InvalidStateError
from pathlib import Path
from typing import Any, Literal

from tuner.execution.child import Child, StoppedError
from tuner.execution.measuring.messages import Case, Measurement, Reply, Request
from warmtune._runtime.detect import LocalDevice

logger = logging.getLogger(__name__)

_POLL_S = 0.05
_UNWANTED_S = 0.5
"""How long a cancelled request may keep the device before its process is killed."""


class Measurer:
    """The client of the measuring process.

    It sends requests as they come, so that the device never waits for this process's interpreter.
    """

    def __init__(self, local: LocalDevice, locks: Path) -> None:
        self._local, self._locks = local, locks
        self.busy_s = 0.0
        self._child = self._spawn()
        self._spare: Child | None = None
        self._changed = threading.Condition()
        self._sent: deque[tuple[Request, Future[Reply]]] = deque()
        self._closed, self._why_closed = False, "the measuring process is closed"
        self._started: Future[None] = Future()
        self._thread = threading.Thread(target=self._collect, daemon=True)
        self._thread.start()

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def closed(self) -> bool:
        """Whether it has been closed, or its process could not be started."""
        return self._closed

    def wait_ready(self) -> None:
        self._started.result()

    def submit(self, request: Request) -> Future[Reply]:
        """Queue a request. Cancelling the future withdraws it."""
        future: Future[Reply] = Future()
        with self._changed:
            if self._closed:
                raise RuntimeError(self._why_closed)
            self._sent.append((request, future))
            self._send(request)
            self._changed.notify()
        return future

    def forget(self, case: Case) -> None:
        with self._changed:
            self._send(case)

    def close(self) -> None:
        self._closed = True
        self._child.kill()
        with self._changed:
            self._changed.notify()
        self._thread.join()

    def _spawn(self) -> Child:
        # TVM's threads are not pinned, so that they stay within whichever cores this process may use.
        threads = {"TVM_NUM_THREADS": str(self._local.device.cores if self._local.device.kind == "cpu" else 1)}
        child = Child(
            "tuner.execution.measuring.server", {**threads, "TVM_BIND_THREADS": os.environ.get("TVM_BIND_THREADS", "0")}
        )
        with contextlib.suppress(OSError):  # If it has died already, the wait for its greeting says so.
            child.connection.send((self._local, self._locks))
        return child

    def _send(self, message: Request | Case) -> None:
        with contextlib.suppress(OSError):  # the collector notices a dead process, and sends its requests again
            self._child.connection.send(message)

    def _collect(self) -> None:
        try:
            self._greet()
            self._started.set_result(None)
            while head := self._head():
                reply = self._receive(*head)
                if self._closed:
                    break
                if reply is not None:
                    self.busy_s += reply.seconds
                    self._sent.popleft()
                    with contextlib.suppress(InvalidStateError):
                        head[1].set_result(reply)
                if reply is None or reply.fatal:
                    self._replace()
        except RuntimeError as error:
            self._why_closed = str(error)
        finally:
            self._closed = True
            for child in filter(None, (self._child, self._spare)):
                child.kill()
            with self._changed:
                self._child.connection.close()
                waiting: list[Future[Any]] = [self._started, *(future for _, future in self._sent)]
                for future in waiting:
                    with contextlib.suppress(InvalidStateError):
                        future.set_exception(RuntimeError(self._why_closed))

    def _head(self) -> tuple[Request, Future[Reply]] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._sent or self._closed)
            return None if self._closed else self._sent[0]

    def _greet(self) -> None:
        try:
            problem = self._child.listener().receive()
        except (EOFError, OSError):
            problem = self._child.kill(grace_s=1)
        if problem:
            raise RuntimeError(f"the measuring process did not start: {problem}")
        if self._local.device.kind == "cuda":  # a CUDA context takes a second to make
            self._spare = self._spawn()

    def _receive(self, request: Request, future: Future[Reply]) -> Reply | None:
        """Wait for the reply. It gives None, which blames no kernel, if the process is stopped or died while idle."""
        listener = self._child.listener()
        began = None  # the wait for the device's lock does not count

        def failed(status: Literal["crash", "timeout"], message: str) -> Reply:
            now = time.monotonic()
            return Reply((Measurement(status, (), message),) * len(request.kernels), now - (began or now), now, True)

        try:
            while not self._closed:
                if listener.poll(_POLL_S):
                    if isinstance(reply := self._child.connection.recv(), Reply):
                        return reply
                    began = time.monotonic()
                elif began and time.monotonic() - began > (_UNWANTED_S if future.cancelled() else request.limit_s):
                    return failed("timeout", f"the kernel ran for over {request.limit_s:.3g} s")
        except StoppedError as error:
            logger.warning("replacing the measuring process: %s", error)
        except (EOFError, OSError):
            if began:
                return failed("crash", f"the measuring process died: {self._child.kill(grace_s=1)}")
        return None

    def _replace(self) -> None:
        self._child.kill()
        had_spare = self._spare is not None
        with self._changed:
            self._child.connection.close()
            self._child, self._spare = self._spare or self._spawn(), None
            self._sent = deque(sent for sent in self._sent if not sent[1].cancelled())
            for request, _ in self._sent:
                self._send(request)
        try:
            self._greet()
        except RuntimeError:
            if not had_spare or self._closed:
                raise
            self._replace()  # a GPU in exclusive mode, or a full one, refuses the spare while another process lives
