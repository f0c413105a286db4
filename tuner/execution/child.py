"""Child processes that can be killed at any moment, and that end when their parent does."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from warmtune._runtime.children import python_path

STOPPED_S = 3.0
"""How long a process that is being waited for may stay stopped."""
_POLL_S = 0.05


class StoppedError(OSError):
    """A process that should answer has been stopped, as by SIGSTOP, and has not been continued."""


class Listener:
    """Waits for a process's messages, and notices if the process is stopped.

    Silence alone shows nothing, since the process may be waiting for a lock for any time. So its state is read.
    """

    def __init__(self, connection: Connection, pid: int) -> None:
        self._connection, self._pid = connection, pid
        self._stopped_s = 0.0

    def poll(self, timeout_s: float) -> bool:
        """Return whether a message has come. Raises `StoppedError` once the process has been stopped for too long."""
        if self._connection.poll(timeout_s):
            return True
        # The waits are summed and no clock is read, because this process may have been paused along with the other.
        self._stopped_s = self._stopped_s + timeout_s if _is_stopped(self._pid) else 0.0
        if self._stopped_s > STOPPED_S:
            raise StoppedError(f"process {self._pid} was stopped for over {STOPPED_S:g} s")
        return False

    def receive(self) -> Any:
        while not self.poll(_POLL_S):
            pass
        return self._connection.recv()


def _is_stopped(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in (b"T", b"t")
    except OSError:
        return False


class Child:
    """Runs a module in a process group of its own, joined to this process by `connection`."""

    def __init__(self, module: str, environment: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env={**os.environ, "PYTHONPATH": python_path(), "OPENBLAS_NUM_THREADS": "1", **environment},
            )
        self.pid = self._process.pid
        self.connection = Connection(ours.detach())

    def listener(self) -> Listener:
        return Listener(self.connection, self.pid)

    def kill(self, grace_s: float = 0.0) -> str:
        """End the child and whatever it started, and say how it ended."""
        assert self._process.stdin is not None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_s)
        if self._process.returncode is None:
            kill_group(self.pid)
        self._process.stdin.close()
        code = self._process.wait()
        return f"exit status {code}" if code >= 0 else signal.strsignal(-code) or f"signal {-code}"


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def skip_idle_imports() -> None:
    """Keep TVM and XGBoost from importing these packages, which takes seconds and serves no tuning process."""
    for name in ("torch", "sklearn", "pandas"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def connect_to_parent() -> Connection:
    """Open the connection that `Child` gave this process. A child calls this first."""
    skip_idle_imports()
    return Connection(int(sys.argv[1]))


def end_with_parent() -> None:
    """End this process when its parent ends.

    Standard input closes however that happens, and a thread notices even while a kernel hangs.
    """

    def watch() -> None:
        os.read(0, 1)
        kill_group(os.getpid())

    threading.Thread(target=watch, daemon=True).start()
