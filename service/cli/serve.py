"""`warmtune serve` and `warmtune worker`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from service.cli.options import Json

if TYPE_CHECKING:
    from service.context import Service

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
    from service.http import server
    from service.worker.supervisor import choose_devices

    service = _open(as_json)
    devices = [] if no_worker else choose_devices(device or [])
    ids = [local.device.id for local in devices]

    def ready(url: str) -> None:
        line = f"warmtune is at {url}" + (f", tuning on {', '.join(ids)}" if ids else "")
        print(json.dumps({"url": url, "devices": ids}) if as_json else line, flush=True)

    server.serve(service, host, port, devices, ready)


def worker(device: Devices = None, as_json: Json = False) -> None:
    """Join a fleet: take jobs for this host's devices from WARMTUNE_DATABASE_URL."""
    from service.signals import run_until_signalled
    from service.worker.supervisor import Supervisor, choose_devices

    service = _open(as_json)
    devices = choose_devices(device or [])
    ids = [local.device.id for local in devices]
    line = f"taking jobs for {', '.join(ids)} from {service.database.name}"
    with Supervisor(service, devices) as supervisor:
        run_until_signalled(supervisor, lambda: print(json.dumps({"devices": ids}) if as_json else line, flush=True))


def _open(json_logs: bool) -> "Service":
    from service.context import open_service
    from service.logs import configure_logs
    from service.settings import load_settings

    settings = load_settings()
    if json_logs:
        settings = settings.model_copy(update={"log_format": "json"})
    configure_logs(settings)
    return open_service(settings)
