"""Has a service tune a model's workloads, and fetches the winners. Only workloads and counts leave this host."""

import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typer
from rich.console import Console

from service.cli.batch import INTERRUPTED
from service.cli.connection import Connection
from service.cli.model_schedules import fetch_kernel
from service.problems import ProblemError
from tuner.models.compile.linking import Kernel
from tuner.ops import Workload, parse_workload

POLL_S = 0.25


def submit(
    connection: Connection, file: Path, workloads: Mapping[Workload, int], device: str, budget: dict[str, Any]
) -> Any:
    layers = [{"workload": w.model_dump(mode="json"), "count": count} for w, count in workloads.items()]
    name = "".join(filter(str.isprintable, file.stem))[:200] or "model"
    return connection.call(
        "POST", "/v1/models", json={"name": name, "layers": layers, "device": device, "budget": budget}
    )


def wait(connection: Connection, model: Any, *, quiet: bool) -> Any:
    """Wait for a submitted model, and return its final record. Ctrl-C cancels, and keeps the winners so far."""
    try:
        with Console(stderr=True, quiet=quiet).status("queued") as status:
            while model["status"] in ("queued", "running"):
                connection.need_worker()
                time.sleep(POLL_S)
                model = connection.call("GET", f"/v1/models/{model['id']}")
                done = sum(layer["schedule_id"] is not None for layer in model["layers"])
                spent = f"{model['trials']} trials, {model['seconds']:.0f} of {model['budget']['max_seconds']:g} s"
                status.update(f"{model['status']}: {done} of {len(model['layers'])} workloads have a kernel; {spent}")
    except KeyboardInterrupt:
        print("warmtune: interrupted; cancelling, and keeping the winners so far", file=sys.stderr)
        connection.call("POST", f"/v1/models/{model['id']}/cancel")
        raise typer.Exit(INTERRUPTED) from None
    if model["status"] == "cancelled":
        raise ProblemError(409, f"model {model['id']} was cancelled")
    return model


def fetch_kernels(connection: Connection, model: Any, folder: Path) -> dict[Workload, Kernel]:
    kernels = {}
    for position, layer in enumerate(model["layers"]):
        if layer["schedule_id"] is not None:
            kernel = fetch_kernel(connection, layer["schedule_id"], folder / f"{position}.so")
            kernels[parse_workload(layer["workload"])] = kernel
    return kernels
