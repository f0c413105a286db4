"""What passes between the compile pool and its processes."""

from pathlib import Path
from typing import Literal, NamedTuple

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


class Build(NamedTuple):
    status: Literal["ok", "compile_error", "compile_timeout"]
    seconds: float
    message: str = ""
