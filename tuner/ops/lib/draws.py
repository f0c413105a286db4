"""How test values are drawn for an operator's inputs, and random sizes for its property tests."""

import math
import random
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from tuner.arrays import Array
from warmtune._runtime.dtypes import DTYPES, numpy_dtype


class Draw(Protocol):
    repeats: ClassVar[bool]
    """Whether a large input may be one short block of values, repeated."""

    def __call__(self, dtype: str, count: int, rng: np.random.Generator) -> Array: ...


@dataclass(frozen=True)
class Uniform:
    """Floats with this standard deviation and mean. Integers take any value of up to 16 bits that their type holds."""

    spread: float = 1.0
    mean: float = 0.0
    repeats: ClassVar[bool] = True

    def __call__(self, dtype: str, count: int, rng: np.random.Generator) -> Array:
        if not DTYPES[dtype].is_float:
            limits = np.iinfo(dtype)
            return rng.integers(max(limits.min, -(2**15)), min(limits.max + 1, 2**15), count).astype(dtype)
        values = (rng.random(count, dtype=np.float32) - 0.5) * math.sqrt(12)
        return (values * self.spread + self.mean).astype(numpy_dtype(dtype))


@dataclass(frozen=True)
class Between:
    """Values from `low` to `high`, such as positive scales, lengths or indices. Integers include both ends."""

    low: float
    high: float
    repeats: ClassVar[bool] = True

    def __call__(self, dtype: str, count: int, rng: np.random.Generator) -> Array:
        if DTYPES[dtype].is_float:
            return rng.uniform(self.low, self.high, count).astype(numpy_dtype(dtype))
        return rng.integers(int(self.low), int(self.high), count, endpoint=True).astype(dtype)


@dataclass(frozen=True)
class Permutation:
    """The numbers below the input's size, each once."""

    repeats: ClassVar[bool] = False

    def __call__(self, dtype: str, count: int, rng: np.random.Generator) -> Array:
        return rng.permutation(count).astype(dtype)


def random_size(rng: random.Random, largest: int, multiple: int = 1) -> int:
    """A size for which each order of magnitude is as likely as the next."""
    return multiple * int(math.exp(rng.uniform(0, math.log(largest / multiple + 1))))
