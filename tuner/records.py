"""Configs, trials and budgets: the values that a search of any space works with."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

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
    """The seconds since the job started."""
    compile_s: float = 0.0
    measure_s: float = 0.0
    message: str = ""
    disturbed: bool = False
    """Whether something else was using the device, even when the candidate was timed again."""

    @property
    def quiet_us(self) -> float | None:
        """The latency, unless it was disturbed. Only this counts as a result; the other is an upper bound."""
        return None if self.disturbed else self.latency_us


@dataclass(frozen=True)
class Budget:
    max_trials: int = 512
    max_seconds: float = 120.0


class PastSearch(Protocol):
    """The trials of an earlier search, which can seed a new one and train its cost model."""

    @property
    def key(self) -> Hashable:
        """What was tuned, and where."""

    @property
    def distance(self) -> float:
        """How far that is from what is being tuned now."""

    @property
    def trials(self) -> tuple[Trial, ...]: ...
