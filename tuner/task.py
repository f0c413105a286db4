"""What a job gives the tuner, and what it gets back."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tuner.ops import Workload
from tuner.records import Budget, Config, StopReason, StrategyName, Trial
from warmtune._runtime.device import Device
from warmtune._runtime.signature import ALIGNMENT


@dataclass(frozen=True)
class Neighbour:
    """A past workload near the one being tuned, with its trials there, fastest first."""

    workload: Workload
    device: Device
    distance: float
    trials: tuple[Trial, ...]

    @property
    def key(self) -> tuple[str, str]:
        return self.workload.key, self.device.id


@dataclass(frozen=True)
class Winner:
    """A checked kernel, compiled for exactly one workload."""

    config: Config
    family_version: int
    latency_us: float
    workspace_bytes: int
    packed_bytes: int
    """The size of the packed weights; 0 unless the weights are constant."""
    source: str = field(repr=False)
    library: bytes = field(repr=False)
    alignment: int = ALIGNMENT


@dataclass(frozen=True)
class Task:
    """Everything that a search starts from."""

    workload: Workload
    strategy: StrategyName = "xgboost"
    budget: Budget = field(default_factory=Budget)
    seed: int = 0
    history: bool = True
    """False for a control, which gets no neighbours, no starter history and no cached binaries."""
    neighbours: tuple[Neighbour, ...] = ()
    """The past workloads that may seed it, nearest first."""
    done: tuple[Trial, ...] = ()
    """What an interrupted attempt at this job had measured. It is not measured again, and counts in the budget."""
    incumbent: Winner | None = None
    """The stored winner for this workload, device and toolchain, which is timed again beside the finalists."""
    others: tuple[Winner, ...] = ()
    """The results of earlier searches for it. They take their turns too, so that all their latencies compare."""


@dataclass(frozen=True)
class Result:
    """How a search ended."""

    winner: Winner | None
    """The fastest finalist, or None if no candidate worked. If it is not `improved`, the incumbent stays."""
    improved: bool
    """Whether there is no incumbent, or the winner beat it beyond the noise."""
    stop_reason: StopReason
    seconds: float
    phases_s: Mapping[str, float] = field(default_factory=dict)
    """Where the wall-clock time went: `choosing`, `compiling`, `measuring` and `finalists`."""
    retimed_us: tuple[float | None, ...] = ()
    """The new latency of the task's incumbent, and of each of its others. None where it failed or was disturbed."""
    disturbed: bool = False
    """Whether the winner's own timing was disturbed, so that its latency is too high."""
