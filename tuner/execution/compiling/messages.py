"""What passes between the compile pool and its processes."""

from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from tuner.ops import Workload
from tuner.records import Config
from warmtune._runtime.device import Device


class Setup(NamedTuple):
    device: Device
    scratch: Path
    locks: Path


class Order(NamedTuple):
    workload: Workload
    config: Config
    generic: bool
    path: Path


class OwnOrder(Protocol):
    """An order that brings its own way of compiling, as the parts of a range's library do."""

    @property
    def path(self) -> Path: ...

    def write(self, device: Device, draft: Path) -> str:
        """Write the result to `draft`, and give its source."""


class Build(NamedTuple):
    status: Literal["ok", "compile_error", "compile_timeout"]
    seconds: float
    message: str = ""
