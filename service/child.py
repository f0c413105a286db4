"""The service as a client's child process: `python -m service.child SOCKET_FD [DEVICE...]`.

It checks no tokens, since only the user who started it can reach its socket, and that user can write the store.
"""

import os
import socket
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

import uvicorn

from service.context import open_service
from service.http.app import create_app
from service.logs import configure_logs
from service.problems import ProblemError
from service.settings import load_settings
from service.worker.launch import choose_devices
from service.worker.supervisor import Supervisor
from tuner.execution.child import skip_idle_imports


def serve_parent(listener: socket.socket, devices: Sequence[str]) -> None:
    """Serve until standard input closes."""
    settings = load_settings().unobtrusive()
    configure_logs(settings)
    service = open_service(settings)
    config = uvicorn.Config(create_app(service, guarded=False), log_config=None, access_log=False)
    with Supervisor(service, choose_devices(devices) if devices else []):
        threading.Thread(target=uvicorn.Server(config).run, args=([listener],), name="http", daemon=True).start()
        sys.stdin.buffer.read()


def main() -> None:
    skip_idle_imports()
    listener = socket.socket(fileno=int(sys.argv[1]))
    address = Path(listener.getsockname())
    try:
        serve_parent(listener, sys.argv[2:])
    except ProblemError as problem:
        sys.exit(f"warmtune: {problem.detail}")
    finally:
        address.unlink()
        address.parent.rmdir()
    os._exit(0)  # A request that is still being served has nobody to answer.


if __name__ == "__main__":
    main()
