"""The values that pass between the search, the history and the service."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from tuner.workload import Workload
from warmtune._runtime.device import Device

StrategyName = Literal["xgboost", "genetic"]
Status = Literal["ok", "compile_error", "compile_timeout", "wrong", "crash", "timeout"]
Origin = Literal["seed", "model", "genetic", "local", "random"]
StopReason = Literal["max_trials", "max_seconds", "converged", "exhausted", "cancelled"]


@dataclass(frozen=True, order=True)
class Config:
    """A kernel family and a setting of its knobs, sorted by name."""

    family: str
    settings: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, family: str, knobs: Mapping[str, int]) -> Self:
        return cls(family, tuple(sorted(knobs.items())))

    @property
    def knobs(self) -> dict[str, int]:
        return dict(self.settings)

    def to_json(self) -> dict[str, Any]:
        return {"family": self.family, "knobs": self.knobs}


@dataclass(frozen=True)
class Trial:
    """One candidate, checked and timed. `latency_us` is set only when `status` is ok."""

    config: Config
    family_version: int
    origin: Origin
    status: Status
    latency_us: float | None
    elapsed_s: float
    """Since the job started."""
    compile_s: float = 0.0
    measure_s: float = 0.0
    message: str = ""
    disturbed: bool = False
    """Something else was using the device, even when the candidate was timed again."""


@dataclass(frozen=True)
class Budget:
    max_trials: int = 512
    max_seconds: float = 120.0


@dataclass(frozen=True)
class Neighbour:
    """A past workload near the one being tuned, with its trials there, fastest first."""

    workload: Workload
    device: Device
    distance: float
    trials: tuple[Trial, ...]


@dataclass(frozen=True)
class Winner:
    """A checked kernel, compiled for exactly one workload."""

    config: Config
    family_version: int
    latency_us: float
    workspace_bytes: int
    packed_bytes: int
    """0 unless the weights are constant."""
    source: str = field(repr=False)
    library: bytes = field(repr=False)


@dataclass(frozen=True)
class Task:
    """Everything that a search starts from."""

    workload: Workload
    strategy: StrategyName = "xgboost"
    budget: Budget = Budget()
    seed: int = 0
    history: bool = True
    """False for a control: no neighbours, no starter history and no cached binaries."""
    neighbours: tuple[Neighbour, ...] = ()
    """Nearest first."""
    done: tuple[Trial, ...] = ()
    """What an interrupted attempt at this job had measured. It is not measured again, and counts in the budget."""
    incumbent: Winner | None = None
    """The stored winner for this workload, device and toolchain, which is timed again beside the finalists."""


@dataclass(frozen=True)
class Result:
    winner: Winner | None
    """The fastest finalist, or None if no candidate worked. If it is not `improved`, the incumbent stays."""
    improved: bool
    """There is no incumbent, or the winner beat it beyond the noise."""
    stop_reason: StopReason
    seconds: float
    phases_s: Mapping[str, float] = field(default_factory=dict)
    """Where the wall-clock time went: `choosing`, `compiling`, `measuring` and `finalists`."""
