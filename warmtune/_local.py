"""Reaches the local store when no service is configured, by running the service as a child process."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

import httpx

from warmtune._cache import Cache, default_folder
from warmtune._client import Client
from warmtune._runtime.children import ROOT, python_path
from warmtune._transport import Transport

_ADDRESS = "http://local-store.localhost"
_STOP_S = 15.0


def is_installed() -> bool:
    """Say whether this distribution has the service. The light one does not."""
    return (ROOT / "service" / "child.py").is_file()


class LocalClient(Client):
    """A client of the store in WARMTUNE_HOME. With `devices`, such as `["auto"]`, its service also runs jobs."""

    def __init__(self, devices: Sequence[str] = (), *, patience_s: float = 0.0) -> None:
        self.service = ChildService(devices)
        self._transport = Transport(_ADDRESS, None, patience_s, self.service)
        self._cache = Cache(default_folder(), _ADDRESS)


class ChildService(httpx.BaseTransport):
    """Carries requests to a service that it starts when one is first sent, and again if that has died.

    The child listens on a socket that only this user can reach. It ends when its standard input closes, which happens
    however this process ends.
    """

    def __init__(self, devices: Sequence[str] = ()) -> None:
        self._devices = devices
        self._lock = threading.Lock()
        self.process: subprocess.Popen[bytes] | None = None
        self._parent_pid = 0

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        with self._lock:
            if self.process is None or self._parent_pid != os.getpid() or self.process.poll() is not None:
                try:
                    self._start()
                except OSError as error:
                    raise httpx.ConnectError(f"the service did not start: {error}") from None
        return self._connections.handle_request(request)

    def close(self) -> None:
        with self._lock:
            if self.process is not None and self._parent_pid == os.getpid():
                self._connections.close()
                self.process.communicate(timeout=_STOP_S)
                self.process = None

    def _start(self) -> None:
        if not is_installed():
            raise FileNotFoundError("it is not part of warmtune-client; set WARMTUNE_SERVER, or install warmtune")
        folder = Path(tempfile.mkdtemp(prefix="warmtune-"))
        try:
            # The socket listens before the child exists, so a request simply waits until the child is ready.
            with socket.create_server(str(folder / "socket"), family=socket.AF_UNIX) as listener:
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "service.child", str(listener.fileno()), *self._devices],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[listener.fileno()],
                    start_new_session=True,
                    env={**os.environ, "PYTHONPATH": python_path()},
                )
        except OSError:
            shutil.rmtree(folder)
            raise
        self._parent_pid = os.getpid()
        self._connections = httpx.HTTPTransport(uds=str(folder / "socket"), verify=False)
