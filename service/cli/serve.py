"""`warmtune serve` and `warmtune worker`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from service.cli.options import Json

if TYPE_CHECKING:
    from service.context import Service
    from service.worker.supervisor import Supervisor

Devices = Annotated[
    list[str] | None,
    typer.Option("--device", help="cuda, cuda:N, cpu or an id; it can be repeated. The default is every local device."),
]


def serve(
    host: Annotated[str, typer.Option(help="Beyond loopback, a token must have been created.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    no_worker: Annotated[bool, typer.Option("--no-worker", help="Leave the tuning to other processes.")] = False,
    device: Devices = None,
    as_json: Json = False,
) -> None:
    """Run the API, the dashboard and a worker for each local device."""
    with _open(None if no_worker else device or [], json_logs=as_json) as (service, supervisor, ids):
        from service.http import server

        def ready(url: str) -> None:
            line = f"warmtune is at {url}" + (f", tuning on {', '.join(ids)}" if ids else "")
            print(json.dumps({"url": url, "devices": ids}) if as_json else line, flush=True)

        server.serve(service, host, port, supervisor, ready)


def worker(device: Devices = None, as_json: Json = False) -> None:
    """Join a fleet: take jobs for this host's devices from WARMTUNE_DATABASE_URL."""
    with _open(device or [], json_logs=as_json) as (service, supervisor, ids), supervisor:
        from service.signals import run_until_signalled

        line = f"taking jobs for {', '.join(ids)} from {service.database.name}"
        run_until_signalled(supervisor, lambda: print(json.dumps({"devices": ids}) if as_json else line, flush=True))


@contextmanager
def _open(choices: list[str] | None, *, json_logs: bool) -> Iterator[tuple["Service", "Supervisor", list[str]]]:
    """Give the store, and a supervisor for the chosen devices with their ids. The workers start before all else."""
    from service.logs import configure_logs
    from service.settings import load_settings
    from service.worker.launch import choose_devices, head_start

    settings = load_settings()
    if json_logs:
        settings = settings.model_copy(update={"log_format": "json"})
    configure_logs(settings)
    devices = [] if choices is None else choose_devices(choices)
    with head_start(settings, devices) as waiting:
        from service.context import open_service
        from service.worker.supervisor import Supervisor

        service = open_service(settings)
        yield service, Supervisor(service, devices, waiting), [local.device.id for local in devices]
