"""The format of a compiled model's folder: `model.json`, `weights.bin`, and libraries named by their content."""

from dataclasses import astuple
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, PlainSerializer, ValidationError, model_validator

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


def registered_name(digest: str) -> str:
    """The name by which a program calls the library that has this digest."""
    return f"warmtune.{digest}"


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


class Packed(BaseModel, frozen=True):
    """Weights that a kernel's `prepare` packs when the model is loaded."""

    library: str
    """The name under which the kernel's library is registered."""
    weights: tuple[int, ...]
    nbytes: int


class Program(BaseModel):
    """The model, compiled for one shape of each input."""

    inputs: list[_StoredTensor]
    library: str
    arguments: list[int | Packed]
    """What it takes after the inputs. A number is a place in the manifest's `weights`."""
    tuned_flops: int
    untuned_flops: int
    """Both counts of FLOPs cover only matmuls, convolutions and attention."""


class Manifest(BaseModel):
    """The content of `model.json`."""

    format: Literal["warmtune-model-2"] = "warmtune-model-2"
    device: Device
    outputs: list[str]
    weights: list[_StoredTensor]
    """The large constants, in their order in `weights.bin`."""
    programs: list[Program] = Field(min_length=1)
    kernels: dict[str, str]
    """The file name of each tuned library, and the label of its workload."""
    schedules: list[LinkedSchedule] | None = None
    """It is None in a folder from the first release."""

    @model_validator(mode="before")
    @classmethod
    def _from_first_format(cls, fields: Any) -> Any:
        """The first format has one program, which takes every weight as it is stored."""
        if not isinstance(fields, dict) or fields.get("format") != "warmtune-model-1":
            return fields
        count = len(weights) if isinstance(weights := fields.get("weights"), list) else 0
        program = fields | {"library": fields.get("program"), "arguments": list(range(count))}
        return fields | {"format": "warmtune-model-2", "programs": [program]}

    @model_validator(mode="after")
    def _names_only_its_own_parts(self) -> Self:
        registered = {registered_name(library.removesuffix(".so")) for library in self.kernels}
        for argument in (argument for program in self.programs for argument in program.arguments):
            if isinstance(argument, Packed) and argument.library not in registered:
                raise ValueError("a program's weights are packed by a library that is not listed")
            places = argument.weights if isinstance(argument, Packed) else (argument,)
            if not all(0 <= place < len(self.weights) for place in places):
                raise ValueError("a program takes a weight that is not listed")
        return self

    @property
    def libraries(self) -> list[str]:
        """The names of all the folder's files of machine code."""
        return [*(program.library for program in self.programs), *self.kernels]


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
    if others := {path.name for path in folder.iterdir()} - {MANIFEST, WEIGHTS, *manifest.libraries}:
        raise ModelError(f"{folder} holds {min(others)}, which is no part of a compiled model; it is left as it is")
