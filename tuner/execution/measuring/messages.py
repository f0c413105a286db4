"""What passes between a job and the measuring process."""

import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from tuner.ops import Workload
from warmtune._runtime.signature import Tensor

Launch = Callable[[], object]
Sampler = Callable[[int], Sequence[float]]
"""Takes that many samples of one kernel's latency, in microseconds."""


class Spoiled(float):
    """A sample during which something else had the device. The kernel's latency is lower, by an unknown amount."""


class Case(NamedTuple):
    """One set of random inputs. The process keeps it on the device until it is told to forget it."""

    workload: Workload
    seed: int
    thorough: bool = False


class Kernel(NamedTuple):
    path: Path
    sizes: tuple[int, ...] | None
    """What a generic binary takes after its workspace; None for an exact one."""
    workspace_bytes: int
    packed_bytes: int
    least_us: float = 0.0
    """No true timing is shorter, given the kernel's arithmetic."""
    reshaped: tuple[Tensor, ...] = ()
    """The tensors that it takes in another shape than the workload gives them."""


class Request(NamedTuple):
    case: Case
    kernels: tuple[Kernel, ...]
    """With none, the case is only made ready."""
    limit_s: float
    best_us: float | None = None
    """The best latency so far. Timing ends early for a kernel that is clearly slower."""
    final: bool = False
    """Whether the kernels are finalists, which are timed at length and in turns."""


class Measurement(NamedTuple):
    status: Literal["ok", "wrong", "crash", "timeout"]
    samples_us: tuple[float, ...] = ()
    message: str = ""
    disturbed: bool = False

    @property
    def latency_us(self) -> float | None:
        return statistics.median(self.samples_us) if self.status == "ok" else None


class Reply(NamedTuple):
    measurements: tuple[Measurement, ...]
    """One measurement for each kernel."""
    seconds: float
    finished_s: float
    """When it finished, on the monotonic clock, which processes share."""
    fatal: bool = False
    """Whether the process cannot go on. It is then not known which of the kernels is to blame."""
