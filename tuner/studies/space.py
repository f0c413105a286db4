"""The search space of a study, and the distance between two studies of one kernel."""

import copy
import itertools
import math
import random
import zlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tuner.arrays import Array
from tuner.records import Config
from tuner.search.space import SearchSpace
from tuner.studies.knobs import ABSENT, FAMILY, MAX_CONFIGS, Knobs, Settings, Value, as_number

VERSION = 1
_SAMPLED = 2048
_PAIRED_KNOBS = 6
_PAIRED_SIZES = 4
"""How many knobs and sizes are combined into features. The number of those grows with the square of both."""
_OTHER_VERSION = 0.25
_OTHER_DEVICE = 1.0
_OTHER_TEXT = 1.0


@dataclass(frozen=True)
class Subject:
    """What a study of some kernel tunes."""

    version: str
    device: str
    shape: Settings

    def distance(self, other: "Subject") -> float:
        """As between workloads, a distance of 1 is one doubling of a size."""
        gaps = [_gap(self.shape.get(name), other.shape.get(name)) for name in self.shape.keys() | other.shape.keys()]
        elsewhere = _OTHER_VERSION * (self.version != other.version) + _OTHER_DEVICE * (self.device != other.device)
        return math.hypot(*gaps) + elsewhere


class KnobSpace(SearchSpace):
    """A user's knobs on one shape. Nothing is known of what they mean, so the features are general ones."""

    def __init__(self, knobs: Knobs, subject: Subject) -> None:
        self.knobs, self.subject, self._listed_only = knobs, subject, bool(knobs.rows)
        self.shape_names = sorted(subject.shape)
        self.size_names = [name for name in self.shape_names if as_number(subject.shape[name])][:_PAIRED_SIZES]
        first = ABSENT if knobs.rows else 0
        self.grids = {FAMILY: {name: tuple(range(first, len(values))) for name, values in knobs.values.items()}}
        numeric = [name for name, values in knobs.values.items() if all((as_number(v) or 0) >= 1 for v in values)]
        largest_first = sorted(numeric, key=lambda name: -(as_number(knobs.values[name][-1]) or 0))
        self.tile_knobs = sorted(largest_first[:_PAIRED_KNOBS])
        """The knobs that may be the sizes of tiles."""

    @property
    def columns(self) -> Hashable:
        """A value that is equal for spaces whose features mean the same."""
        return tuple(self.knobs.values), tuple(self.tile_knobs), tuple(self.shape_names), tuple(self.size_names)

    def on(self, subject: Subject) -> Self:
        """Every setting of the same knobs on another shape, version or device, described by the same features."""
        other = copy.copy(self)
        other.subject, other._listed_only = subject, False
        return other

    def fits(self, family: str, knobs: Mapping[str, int]) -> bool:
        return not self._listed_only or Config.of(family, knobs) in self.knobs.listed

    def version(self, family: str) -> int:
        return VERSION

    def sample(self, seed: int = 0) -> Sequence[Config]:
        if self.knobs.rows:
            return list(self.knobs.listed)
        if self.knobs.size <= MAX_CONFIGS:
            return super().sample(seed)
        rng, grid = random.Random(seed), self.grids[FAMILY]
        draws = ({name: rng.choice(places) for name, places in grid.items()} for _ in range(_SAMPLED))
        return list(dict.fromkeys(Config.of(FAMILY, draw) for draw in draws))

    def features(self, configs: Sequence[Config]) -> Array:
        """The knobs, the shape, the products of knobs, and how tiles of those sizes would cover the shape."""
        names = sorted(self.knobs.values)
        places = np.array([[place for _, place in config.settings] for config in configs]).reshape(-1, len(names))
        logs, from_middle = {}, np.zeros(len(configs))
        for name, column in zip(names, places.T.astype(int), strict=True):
            values = self.knobs.values[name]
            logs[name] = np.array([*map(_coordinate, values), np.nan])[column]
            if name in self.tile_knobs:
                from_middle += ((column + 0.5) / len(values) - 0.5) ** 2
        shape = [self.subject.shape.get(name) for name in self.shape_names]
        constants = [np.full(len(configs), _coordinate(value)) for value in (self.subject.device, *shape)]
        tiles = [logs[name] for name in self.tile_knobs]
        products = [sum(group) for count in (2, 3) for group in itertools.combinations(tiles, count)]
        # The estimate only says that a user's extreme values are less often right than the middle ones.
        columns = [0.2 * from_middle, *logs.values(), *constants, *products, *self._coverings(tiles)]
        return np.stack(columns, axis=1).astype(np.float32)

    def _coverings(self, tiles: Sequence[Array]) -> list[Array]:
        """For any knob as the tile of any size: the padding, and the number of tiles along one size and over two."""
        counts, paddings = {}, []
        sizes = [as_number(self.subject.shape.get(name)) or 0 for name in self.size_names]
        for axis, size in enumerate(sizes):
            for knob, tile in enumerate(tiles):
                exact = max(size, 1) / np.round(2**tile)
                counts[axis, knob] = np.log2(np.ceil(exact))
                paddings.append(np.ceil(exact) / exact)
        pairs = itertools.combinations(counts, 2)
        areas = [counts[one] + counts[other] for one, other in pairs if one[0] != other[0] and one[1] != other[1]]
        return [*counts.values(), *paddings, *areas]


def _coordinate(value: Value) -> float:
    """A number for a value, the same in every study. Sizes count by their logarithm, and text by a checksum."""
    if value is None:
        return math.nan
    if isinstance(value, str):
        return zlib.crc32(value.encode()) / 2**32
    return math.log2(value) if value >= 1 else -math.log2(2 - value)


def _gap(one: Value, other: Value) -> float:
    if as_number(one) is None or as_number(other) is None:
        return _OTHER_TEXT * (one != other)
    return abs(_coordinate(one) - _coordinate(other))
