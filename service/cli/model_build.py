"""The steps of `warmtune model`: read, tune, compile, check and report. Only workloads and counts leave this host."""

import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import typer
from pydantic import ValidationError
from rich.console import Console

from service.cli.batch import INTERRUPTED
from service.cli.connection import Connection, connect
from service.cli.model_report import measure, print_report
from service.cli.model_schedules import fetch_kernel, recorded_kernels, recorded_schedules
from service.jobs.requests import ModelBudget
from service.problems import ProblemError, invalid
from service.worker.supervisor import choose_devices
from tuner.models import ModelError
from tuner.models.check import TOLERANCES, Check, Verdict, least_precise_dtype
from tuner.models.compile.compiler import compile_network
from tuner.models.compile.linking import Kernel
from tuner.models.network import Network, read_network
from tuner.models.onnx.onnx_file import Shapes
from tuner.models.onnx.reference import onnx_runtime_us
from tuner.models.onnx.samples import read_samples
from tuner.ops import Workload, parse_workload
from warmtune._runtime.bundle import check_destination
from warmtune._runtime.model import CompiledModel

POLL_S = 0.25


class BuildOptions(NamedTuple):
    """The command's options."""

    file: Path
    shapes: Shapes
    dtype: str | None
    out: Path
    budget: dict[str, Any]
    device: str
    check: bool
    samples: Path | None
    as_json: bool
    schedules: Path | None = None


def build(options: BuildOptions, server: str | None, token: str | None) -> None:
    try:
        ModelBudget(**options.budget)
    except ValidationError as error:
        raise invalid(error.errors()) from None
    check_destination(options.out)
    local = choose_devices([options.device])[0]  # The model is compiled here, wherever it is tuned.
    network = read_network(options.file, options.shapes, dtype=options.dtype)
    samples = read_samples(options.samples, network.file) if options.samples else None
    try:
        check = Check(network, samples) if options.check else None
    except ModelError as error:
        raise ModelError(f"{error} (--no-check compiles it all the same)") from None

    with tempfile.TemporaryDirectory() as scratch:
        tuned, kernels = None, {}
        if options.schedules is not None:
            recorded = recorded_schedules(options.schedules, network.workloads, local.device)
            kernels = recorded_kernels(options.schedules, recorded, Path(scratch), server, token)
        elif network.workloads:
            with connect(server, token) as connection:
                tuned = tune(
                    connection, network, connection.offer(local.device.id), options.budget, quiet=options.as_json
                )
                kernels = fetch_kernels(connection, tuned, Path(scratch))
        try:
            compile_network(network, kernels, local, options.out)
        except ModelError as error:
            raise ProblemError(500, str(error)) from None

        model = CompiledModel(options.out, local.ordinal)
        verdict = check.judge(model.run) if check else Verdict()
        problem, culprit = verdict.problem or (tuned and tuned["error"]), None
        if check and verdict.failed:
            with (
                contextlib.suppress(ModelError),
                Console(stderr=True, quiet=options.as_json).status("locating the error"),
            ):
                culprit = check.first_difference(verdict.failed.inputs, kernels, local)
            problem = f"{problem}; the first to differ is {culprit}" if culprit else problem

    report = measure(model, tuned) | {
        "out": str(options.out),
        "onnx_runtime_us": onnx_runtime_us(network.file, local, check.examples[0].inputs) if check else None,
        "errors": verdict.errors,
        "tolerance": TOLERANCES[least_precise_dtype(network)],
        "warnings": verdict.warnings,
        "first_difference": culprit,
    }
    if options.as_json:
        finite = {name: error if error < float("inf") else None for name, error in verdict.errors.items()}
        print(json.dumps(report | {"errors": finite, "error": problem}))
    else:
        print_report(report)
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
    """Tune the network, and return the service's final record of it. Ctrl-C cancels, and keeps the winners so far."""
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
            kernel = fetch_kernel(connection, layer["schedule_id"], folder / f"{position}.so")
            kernels[parse_workload(layer["workload"])] = kernel
    return kernels
