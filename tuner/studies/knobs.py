"""A user's knobs and their values, in one form for all the ways of writing the same space."""

import functools
import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from tuner.records import Config

Value = bool | int | float | str | None
Settings = Mapping[str, Value]
"""A config as its user writes it."""

FAMILY = "study"
ABSENT = -1
"""The place of a knob that a listed config leaves out."""
MAX_CONFIGS = 5000
MAX_KNOBS = 32
MAX_VALUES = 4096
MAX_TEXT = 8000
"""These two limit the values of all knobs together: their number, and the characters of those that are text."""


@dataclass(frozen=True)
class Knobs:
    """The configs of a study. To the search, a knob's setting is the place of its value in `values`."""

    values: dict[str, list[Value]]
    """The values of each knob. Names and values are sorted."""
    rows: list[list[int]] | None = None
    """The places of each listed config's values, or None if every combination is a config."""

    def __post_init__(self) -> None:
        everything = [value for values in self.values.values() for value in values]
        _at_most(len(self.values), MAX_KNOBS, "knobs")
        _at_most(len(everything), MAX_VALUES, "values of all knobs together")
        _at_most(sum(len(value) for value in everything if isinstance(value, str)), MAX_TEXT, "characters of text")
        _at_most(len(self.rows or ()), MAX_CONFIGS, "configs")
        if not everything or not all(self.values.values()) or self.rows == []:
            raise ValueError("there must be a knob, and each knob must have a value")
        if list(self.values.items()) != [(name, _distinct(self.values[name])) for name in sorted(self.values)]:
            raise ValueError("the knobs and their values must be sorted and distinct")
        counts = [len(values) for values in self.values.values()]
        for row in self.rows or ():
            if len(row) != len(counts) or not all(ABSENT <= at < count for at, count in zip(row, counts, strict=True)):
                raise ValueError("a row must give a place among the values of each knob")

    @classmethod
    def of_space(cls, space: Mapping[str, Sequence[Value]]) -> Self:
        return cls({name: _distinct(space[name]) for name in sorted(space)})

    @classmethod
    def of_configs(cls, configs: Sequence[Settings]) -> Self:
        space: dict[str, list[Value]] = {}
        for settings in configs:
            for name, value in settings.items():
                space.setdefault(name, []).append(value)
        grid = cls.of_space(space)
        rows = {tuple(grid._place(name, settings) for name in grid.values) for settings in configs}
        return cls(grid.values, [list(row) for row in sorted(rows)])

    @property
    def size(self) -> int:
        return len(self.rows) if self.rows else math.prod(map(len, self.values.values()))

    @functools.cached_property
    def digest(self) -> str:
        keys = {name: list(map(value_key, values)) for name, values in self.values.items()}
        return hashlib.sha256(json.dumps([keys, self.rows]).encode()).hexdigest()

    @functools.cached_property
    def listed(self) -> dict[Config, None]:
        """The listed configs, in order. It is empty if every combination is a config."""
        return dict.fromkeys(Config.of(FAMILY, dict(zip(self.values, row, strict=True))) for row in self.rows or ())

    def settings(self, config: Config) -> dict[str, Value]:
        return {name: self.values[name][place] for name, place in config.settings if place != ABSENT}

    def find(self, settings: Settings) -> Config | None:
        """The config that has exactly these settings, if there is one."""
        config, is_exact = self.closest(settings)
        is_member = config in self.listed if self.rows else ABSENT not in config.knobs.values()
        return config if is_exact and is_member else None

    def closest(self, settings: Settings) -> tuple[Config, bool]:
        """Each knob's value that is closest to settings from any space, and whether all of them are the same."""
        places, is_exact = [], settings.keys() <= self.values.keys()
        for name in self._places:
            try:
                places.append((name, self._place(name, settings)))
            except KeyError:
                places.append((name, _closest_place(self.values[name], settings[name])))
                is_exact = False
        return Config(FAMILY, tuple(places)), is_exact

    def _place(self, name: str, settings: Settings) -> int:
        return self._places[name][value_key(settings[name])] if name in settings else ABSENT

    @functools.cached_property
    def _places(self) -> dict[str, dict[tuple[int, float | str], int]]:
        return {name: {value_key(value): at for at, value in enumerate(self.values[name])} for name in self.values}


def as_number(value: Value) -> float | None:
    """The value if it is a number. A boolean is not one."""
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def value_key(value: Value) -> tuple[int, float | str]:
    """A key that sorts values of all types. It makes 1 equal to 1.0, as JSON does, and different from true."""
    if value is None:
        return 0, 0
    if isinstance(value, bool):
        return 1, value
    if isinstance(value, str):
        return 3, value
    return 2, int(value) if value == int(value) else value


def _distinct(values: Sequence[Value]) -> list[Value]:
    return sorted({value_key(value): value for value in values}.values(), key=value_key)


def _closest_place(values: Sequence[Value], wanted: Value) -> int:
    if (target := as_number(wanted)) is None:
        return 0
    numbers = {place: number for place, value in enumerate(values) if (number := as_number(value)) is not None}
    return min(numbers, key=lambda place: abs(math.asinh(numbers[place]) - math.asinh(target)), default=0)


def _at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"there are {count:,} {what}, and the limit is {limit:,}")
