"""The format of a compiled model's folder: `model.json`, `weights.bin`, and libraries named by their content."""

from dataclasses import astuple
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, PlainSerializer, ValidationError

from warmtune._runtime.device import Device
from warmtune._runtime.signature import Tensor

MANIFEST = "model.json"
WEIGHTS = "weights.bin"

_StoredTensor = Annotated[
    Tensor,
    BeforeValidator(
        lambda given: dict(zip(("name", "shape", "dtype"), given, strict=True)) if isinstance(given, list) else given
    ),
    PlainSerializer(astuple),
]
"""A tensor as `model.json` spells it: a list of its name, shape and type."""


class ModelError(ValueError):
    """A model cannot be read, compiled or loaded. The message names the cause."""


class LinkedSchedule(BaseModel):
    """A schedule that a model was built with."""

    id: str
    workload: dict[str, Any]
    library: str
    """The name of its library's file in the folder."""
    workspace_bytes: int
    packed_bytes: int


class Manifest(BaseModel):
    """The content of `model.json`."""

    format: Literal["warmtune-model-1"] = "warmtune-model-1"
    device: Device
    inputs: list[_StoredTensor]
    outputs: list[str]
    weights: list[_StoredTensor]
    """The large constants, in their order in `weights.bin`. The program takes them after the inputs."""
    program: str
    kernels: dict[str, str]
    """The file name of each tuned library, and the label of its workload."""
    schedules: list[LinkedSchedule] | None = None
    """It is None in a folder from the first release."""
    tuned_flops: int
    untuned_flops: int
    """Both counts of FLOPs cover only matmuls and convolutions."""


def read_manifest(folder: Path) -> Manifest:
    """Read a compiled model's `model.json`, or raise `ModelError`."""
    try:
        return Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except OSError as error:
        raise ModelError(f"{folder} is not a compiled model: {MANIFEST}: {error.strerror}") from error
    except ValidationError as error:
        raise ModelError(f"{folder / MANIFEST} is damaged, or was not written by this version of warmtune") from error


def check_destination(folder: Path) -> None:
    """Raise `ModelError` unless a compiled model may be written here. It may replace only an earlier one."""
    if not folder.absolute().parent.is_dir():
        raise ModelError(f"cannot write {folder}: there is no folder {folder.absolute().parent}")
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    try:
        manifest = read_manifest(folder)
    except ModelError:
        raise ModelError(f"{folder} exists and is not a compiled model; it is left as it is") from None
    if others := {path.name for path in folder.iterdir()} - {MANIFEST, WEIGHTS, manifest.program, *manifest.kernels}:
        raise ModelError(f"{folder} holds {min(others)}, which is no part of a compiled model; it is left as it is")
