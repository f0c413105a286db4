"""What `warmtune model` does: read, tune, compile, check and report. Only workloads and counts leave this host."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import typer
from pydantic import ValidationError
from rich.console import Console
from rich.table import Column, Table

from service.cli.batch import INTERRUPTED
from service.cli.connection import Connection, connect
from service.http.api.models import ModelBudget
from service.problems import ProblemError, invalid
from service.worker.supervisor import choose_devices
from tuner.models import ModelError
from tuner.models.compile.compiler import compile_network
from tuner.models.compile.linking import Kernel
from tuner.models.compile.profile import latency_us, profile
from tuner.models.network import Network, read_network
from tuner.models.onnx import check
from tuner.models.onnx.onnx_file import Shapes
from tuner.ops import Workload, parse_workload
from warmtune._runtime.bundle import check_destination
from warmtune._runtime.model import CompiledModel

POLL_S = 0.25


class Order(NamedTuple):
    file: Path
    shapes: Shapes
    float16: bool
    out: Path
    budget: dict[str, Any]
    device: str
    check: bool
    as_json: bool


def build(order: Order, server: str | None, token: str | None) -> None:
    try:
        ModelBudget(**order.budget)
    except ValidationError as error:
        raise invalid(error.errors()) from None
    check_destination(order.out)
    local = choose_devices([order.device])[0]  # the model is compiled and checked here, wherever it is tuned
    network = read_network(order.file, order.shapes, float16=order.float16)
    try:
        example = check.run_onnx_runtime(network.file) if order.check else None
    except ModelError as error:
        raise ModelError(f"{error} (--no-check compiles it all the same)") from None

    with tempfile.TemporaryDirectory() as scratch:
        tuned, kernels = None, {}
        if network.workloads:
            with connect(server, token) as connection:
                tuned = tune(connection, network, connection.offer(local.device.id), order.budget, quiet=order.as_json)
                kernels = fetch_kernels(connection, tuned, Path(scratch))
        try:
            compile_network(network, kernels, local, order.out)
        except ModelError as error:
            raise ProblemError(500, str(error)) from None

    model = CompiledModel(order.out, local.ordinal)
    halves = order.float16 or any("float16" in workload.dtype for workload in network.workloads)
    halves = halves or any("float16" in tensor.dtype for tensor in network.file.inputs)
    tolerance = check.HALF_TOLERANCE if halves else check.FLOAT32_TOLERANCE
    errors = example.errors(model.run(dict(example.inputs))) if example else {}
    report = _report(model, tuned) | {"out": str(order.out), "errors": errors, "tolerance": tolerance}
    problem = tuned and tuned["error"]
    if wrong := [name for name, error in errors.items() if not error <= tolerance]:
        problem = f"{wrong[0]} differs from ONNX Runtime's by {errors[wrong[0]]:.2g}, over the limit of {tolerance:g}"
    if order.as_json:
        finite = {name: error if error < float("inf") else None for name, error in errors.items()}
        print(json.dumps(report | {"errors": finite, "error": problem}))
    else:
        _print(report)
    if problem:
        print(f"warmtune: {problem}", file=sys.stderr)
        raise typer.Exit(1)


def submit(connection: Connection, network: Network, device: str, budget: dict[str, Any]) -> Any:
    layers = [{"workload": w.model_dump(mode="json"), "count": count} for w, count in network.workloads.items()]
    name = "".join(filter(str.isprintable, network.file.path.stem))[:200] or "model"
    return connection.call(
        "POST", "/v1/models", json={"name": name, "layers": layers, "device": device, "budget": budget}
    )


def tune(connection: Connection, network: Network, device: str, budget: dict[str, Any], *, quiet: bool) -> Any:
    """The ended model. Ctrl-C cancels it; the winners so far stay in the store."""
    model = submit(connection, network, device, budget)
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
            route, library = f"/v1/schedules/{layer['schedule_id']}", folder / f"{position}.so"
            library.write_bytes(connection.send("GET", f"{route}/library").content)
            schedule = connection.call("GET", route)
            kernel = Kernel(library, schedule["workspace_bytes"], schedule["packed_bytes"])
            kernels[parse_workload(layer["workload"])] = kernel
    return kernels


def _report(model: CompiledModel, tuned: Any) -> dict[str, Any]:
    manifest, rows = model.manifest, profile(model)
    total_us, flops = sum(row.total_us for row in rows), manifest.tuned_flops + manifest.untuned_flops
    return {
        "id": tuned and tuned["id"],
        "device": manifest.device.id,
        "trials": tuned["trials"] if tuned else 0,
        "seconds": tuned["seconds"] if tuned else 0.0,
        "latency_us": latency_us(model),
        "tuned_flops_share": manifest.tuned_flops / flops if flops else None,
        "layers": [
            {
                "label": row.label,
                "count": row.layers,
                "latency_us": row.total_us / row.layers,
                "share": row.total_us / total_us,
                "tuned": row.tuned,
            }
            for row in rows
        ],
    }


def _print(report: dict[str, Any]) -> None:
    numbers = (Column(name, justify="right") for name in ("count", "µs each", "share"))
    table = Table(Column("layer", overflow="fold"), *numbers, "tuned", box=None, pad_edge=False)
    for row in report["layers"]:
        figures = (str(row["count"]), f"{row['latency_us']:,.1f}", f"{row['share']:.1%}")
        table.add_row(row["label"], *figures, "yes" if row["tuned"] else "no")
    Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 160).print(table)
    print(f"\n{report['out']}: {report['latency_us']:,.1f} µs on {report['device']}")
    if report["tuned_flops_share"] is not None:
        spent = f"{report['trials']} trials in {report['seconds']:.1f} s"
        print(f"{report['tuned_flops_share']:.1%} of the FLOPs of matmuls and convolutions are tuned ({spent})")
    for name, error in report["errors"].items():
        print(f"{name}: relative error {error:.2g} against ONNX Runtime (limit {report['tolerance']:g})")
