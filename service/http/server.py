"""Runs the service: a listening socket, the web server, and the local workers."""

import contextlib
import errno
import gc
import socket
import threading
from collections.abc import Callable

import uvicorn

from history_db import tokens
from history_db.database import UNAVAILABLE
from service.context import Service
from service.http.app import create_app
from service.http.auth import is_loopback
from service.problems import ProblemError, bad_field
from service.signals import run_until_signalled
from service.worker.supervisor import Supervisor


def serve(service: Service, host: str, port: int, supervisor: Supervisor, ready: Callable[[str], None]) -> None:
    """Serve until a signal comes. `ready` is called with the address once the supervisor's jobs will be accepted."""
    with service.database.read() as connection:
        if not is_loopback(host) and not tokens.required(connection):
            message = (
                f"anyone who can reach {host} could run jobs; first run `warmtune token create NAME --scope admin`"
            )
            raise bad_field("--host", message)
    config = uvicorn.Config(
        create_app(service), log_config=None, access_log=False, server_header=False, timeout_graceful_shutdown=2
    )
    server = uvicorn.Server(config)
    gc.freeze()  # Otherwise each full collection walks every imported module, and delays a request.
    with _listen(host, port) as listener, supervisor:
        # On a thread, uvicorn leaves the signals to us, and goes on answering while the workers drain.
        thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
        thread.start()
        threading.Thread(target=_load_index, args=(service,), name="index", daemon=True).start()
        try:
            address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
            run_until_signalled(supervisor, lambda: ready(address))
        finally:
            service.stopping.set()
            server.should_exit = True
            thread.join(5)
            service.misses.flush()


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except (OSError, ValueError, TypeError) as error:
        in_use = getattr(error, "errno", None) == errno.EADDRINUSE
        why = "the port is in use; choose another with --port" if in_use else str(error).partition(" (while")[0]
        raise ProblemError(503, f"cannot listen on {host}:{port}: {why}") from None
    # Accepted sockets inherit TCP_NODELAY. Without it, a body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _load_index(service: Service) -> None:
    with contextlib.suppress(*UNAVAILABLE), service.database.read() as connection:
        service.index.refresh(connection)
