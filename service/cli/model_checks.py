"""The command's check of a compiled model against ONNX Runtime, for each of its shapes."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.console import Console

from tuner.models import ModelError
from tuner.models.check import TOLERANCES, Check, Verdict, least_precise_dtype
from tuner.models.compile.linking import Kernel
from tuner.models.network import Network
from tuner.models.onnx.reference import onnx_runtime_us
from tuner.models.onnx.samples import Arrays, read_samples
from tuner.ops import Workload
from warmtune._runtime.detect import LocalDevice
from warmtune._runtime.model import LoadedProgram


def prepare_checks(networks: list[Network], samples: Path | None) -> list[Check]:
    """Return a check for each shape. The user's samples must fit some shape, and the others get random inputs."""
    found: list[list[Arrays] | None] = []
    misfits = []
    for network in networks:
        try:
            found.append(read_samples(samples, network.file) if samples else None)
        except ModelError as error:
            found.append(None)
            misfits.append(error)
    if len(misfits) == len(networks):
        raise misfits[0]
    try:
        return [Check(network, each) for network, each in zip(networks, found, strict=True)]
    except ModelError as error:
        raise ModelError(f"{error} (--no-check compiles it all the same)") from None


def check_report(
    network: Network,
    check: Check | None,
    program: LoadedProgram,
    kernels: Mapping[Workload, Kernel],
    local: LocalDevice,
    *,
    quiet: bool,
) -> dict[str, Any]:
    """Run one shape's check, if there is one, and return its part of the report."""
    verdict = check.judge(program.run) if check else Verdict()
    culprit = None
    if check and verdict.failed:
        with contextlib.suppress(ModelError), Console(stderr=True, quiet=quiet).status("locating the error"):
            culprit = check.first_difference(verdict.failed.inputs, kernels, local)
    return {
        "onnx_runtime_us": onnx_runtime_us(network.file, local, check.examples[0].inputs) if check else None,
        "errors": verdict.errors,
        "tolerance": check.tolerance if check else TOLERANCES[least_precise_dtype(network)],
        "warnings": verdict.warnings,
        "first_difference": culprit,
        "error": f"{verdict.problem}; the first to differ is {culprit}" if culprit else verdict.problem,
    }
