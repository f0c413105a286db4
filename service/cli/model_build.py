"""The steps of `warmtune model`: read, tune, compile, check and report.

TVM is imported only once the local worker has been started, so that both warm up side by side.
"""

import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import typer
from pydantic import ValidationError
from pydantic_core import to_json

from service.cli.connection import connect
from service.jobs.requests import ModelBudget
from service.problems import ProblemError, invalid
from service.worker.launch import choose_devices
from tuner.models import ModelError
from warmtune._runtime.bundle import check_destination
from warmtune._runtime.detect import LocalDevice
from warmtune._runtime.libraries import load_runtime

if TYPE_CHECKING:
    from tuner.models.check import Check
    from tuner.models.compile.linking import Kernel
    from tuner.models.network import Network
    from tuner.ops import Workload


class BuildOptions(NamedTuple):
    """The command's options."""

    file: Path
    shapes: list[dict[str, tuple[int, ...]]]
    dtype: str | None
    out: Path
    budget: dict[str, Any]
    device: str
    check: bool
    samples: Path | None
    as_json: bool
    schedules: Path | None = None


class _Stopwatch:
    """The seconds that each step has taken, in order."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._since = time.monotonic()

    def done(self, step: str) -> None:
        now = time.monotonic()
        self.seconds[step], self._since = round(now - self._since, 2), now


def build(options: BuildOptions, server: str | None, token: str | None) -> None:
    try:
        ModelBudget(**options.budget)
    except ValidationError as error:
        raise invalid(error.errors()) from None
    check_destination(options.out)
    clock = _Stopwatch()
    local = choose_devices([options.device])[0]  # The model is compiled here, wherever it is tuned.
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as until_tuned:
        if options.schedules is None:
            connection = until_tuned.enter_context(connect(server, token))
            device = connection.offer(local.device.id)
            connection.need_worker()
        load_runtime()
        from service.cli import model_schedules, model_tuning
        from service.cli.model_checks import prepare_checks
        from tuner.models.network import read_network

        clock.done("starting")
        networks = [read_network(options.file, shapes, dtype=options.dtype) for shapes in options.shapes]
        with ThreadPoolExecutor(1) as reference:  # Rewriting takes one core, so ONNX Runtime has the others.
            prepared = reference.submit(prepare_checks, networks, options.samples) if options.check else None
            workloads = sum((network.workloads for network in networks), Counter["Workload"]())
            clock.done("reading")
        checks = prepared.result() if prepared else [None] * len(networks)
        clock.done("reference")
        tuned, kernels = None, {}
        if options.schedules is not None:
            recorded = model_schedules.recorded_schedules(options.schedules, workloads, local.device)
            kernels = model_schedules.recorded_kernels(options.schedules, recorded, Path(scratch), server, token)
        elif workloads:
            submitted = model_tuning.submit(connection, options.file, workloads, device, options.budget)
            tuned = model_tuning.wait(connection, submitted, quiet=options.as_json)
            kernels = model_tuning.fetch_kernels(connection, tuned, Path(scratch))
        until_tuned.close()
        clock.done("tuning")
        first, *others = _compile_and_check(networks, checks, kernels, local, options, clock)

    clock.done("checking")
    problem = next(filter(None, (each["error"] for each in (first, *others))), tuned and tuned["error"])
    report = {
        "id": tuned and tuned["id"],
        "device": local.device.id,
        "trials": tuned["trials"] if tuned else 0,
        "seconds": tuned["seconds"] if tuned else 0.0,
        "seconds_by_step": clock.seconds,
        "out": str(options.out),
        **first,
        "other_shapes": others,
        "error": problem,
    }
    _print(report, as_json=options.as_json)
    if problem:
        print(f"warmtune: {problem}", file=sys.stderr)
        raise typer.Exit(1)


def _compile_and_check(
    networks: "list[Network]",
    checks: "Sequence[Check | None]",
    kernels: "dict[Workload, Kernel]",
    local: LocalDevice,
    options: BuildOptions,
    clock: _Stopwatch,
) -> list[dict[str, Any]]:
    """Write the folder, and return the part of the report for each of its shapes."""
    from service.cli.model_checks import check_report
    from service.cli.model_report import measure
    from tuner.models.compile.compiler import compile_network
    from warmtune._runtime.model import CompiledModel

    with ThreadPoolExecutor(1) as reference:  # Compiling takes one core, so ONNX Runtime has the others.
        for check in filter(None, checks):
            reference.submit(check.prepare)
        try:
            compile_network(networks[0], kernels, local, options.out, *networks[1:])
        except ModelError as error:
            raise ProblemError(500, str(error)) from None
    programs = CompiledModel(options.out, local.ordinal).programs
    clock.done("compiling")
    return [
        check_report(network, check, program, kernels, local, quiet=options.as_json) | measure(program)
        for network, check, program in zip(networks, checks, programs, strict=True)
    ]


def _print(report: dict[str, Any], *, as_json: bool) -> None:
    from service.cli.model_report import print_report

    if as_json:
        print(to_json(report, inf_nan_mode="null").decode())
    else:
        print_report(report)
