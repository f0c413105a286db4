"""What a study asks, what a trial finds, and the answer."""

import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Settings = Mapping[str, Any]
"""A config, as the value of each knob."""


@dataclass(frozen=True)
class Best:
    """The fastest config that a study found."""

    config: dict[str, Any]
    latency_us: float


@dataclass(frozen=True)
class Outcome:
    """One config's trial. It has a latency only if its status is `ok`."""

    config: Settings
    seconds: float
    latency_us: float | None = None
    status: str = "ok"
    message: str = ""


@dataclass(frozen=True)
class Question:
    """The fields of `POST /v1/studies`."""

    kernel: str
    version: str
    device: str
    shape: Settings
    configs: Sequence[Settings] | None = None
    space: Mapping[str, Sequence[Any]] | None = None
    strategy: str = "xgboost"
    history: bool = True
    max_trials: int = 512

    def __post_init__(self) -> None:
        check_knobs(self.configs, self.space)

    def to_json(self) -> str:
        """Give the request's body, which is also its name in the cache."""
        fields = {name: value for name, value in vars(self).items() if value is not None}
        return json.dumps(fields, sort_keys=True, separators=(",", ":"), allow_nan=False, default=_plain)


def check_knobs(configs: Sequence[Any] | None, space: Mapping[str, Sequence[Any]] | None) -> None:
    if (configs is None) == (space is None):
        raise TypeError("give either `configs` or `space`")
    if not len(space if configs is None else configs):  # type: ignore[arg-type]
        raise ValueError("there are no configs to choose from")
    for name, values in (space or {}).items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise ValueError(f"space[{name!r}] should be a list of at least one value")


def identity(config: Settings) -> Hashable:
    """Give a value that is equal for the same config. As in JSON, 1 is the same as 1.0, and differs from true."""
    return frozenset((name, isinstance(value, bool), value) for name, value in config.items())


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        return value.tolist()
    raise TypeError(f"a study's values should be numbers, text, booleans or None, not {value!r}")
