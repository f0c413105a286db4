"""What an operator's reference reads and gives: inputs as repeating blocks, and answers for a sample of the outputs.

An input is held as a block that repeats to fill the tensor. Answers for a sample of the outputs then cost milliseconds
at any size, and a device can make its own copy of a large input.
"""

import math
from dataclasses import dataclass

import numpy as np

from tuner.arrays import Array
from warmtune._runtime.dtypes import DTYPES

_SMALLEST_NORMAL = 2.0**-126
_SMALLEST_FLOAT16 = 2.0**-24


class Block:
    """The elements of one input, by their index in the flattened tensor. Floats are widened to float64."""

    def __init__(self, values: Array) -> None:
        self.values = values.reshape(-1).astype(np.int64 if values.dtype.kind in "biu" else np.float64)

    def at(self, indices: Array) -> Array:
        return np.asarray(self.values[indices % self.values.size])

    def runs(self, starts: Array, offsets: Array) -> Array:
        """The elements at each start plus each offset, along a new last axis. It divides far less than `at` would."""
        size = self.values.size
        return np.asarray(np.tile(self.values, 2)[(starts % size)[..., None] + offsets % size])

    @property
    def rms(self) -> float:
        return rms(self.values)


@dataclass(frozen=True)
class Sampler:
    """Picks the outputs that are checked. Without a generator, it picks them all."""

    rng: np.random.Generator | None = None
    thorough: bool = False

    def lines(self, depth: int) -> int:
        """About how many rows and columns of outputs can be afforded, if each output reads `depth` terms."""
        return min(max(2**18 // depth, 8), 96) * (2 if self.thorough else 1)

    def pick(self, size: int, count: int) -> Array:
        """About `count` indices of an axis: both ends, and one from each of equal stretches between them."""
        if self.rng is None or size <= count:
            return np.arange(size)
        between = (np.arange(count - 2) + self.rng.random(count - 2)) * size / max(count - 2, 1)
        return np.union1d(between.astype(np.int64), [0, size - 1])


@dataclass(frozen=True)
class Answers:
    """The right values at some places of one output."""

    indices: Array
    """The places, as indices into the flattened output."""
    values: Array
    dtype: str
    noise: float | Array
    """The root-mean-square error that a right kernel may have before it rounds its output, in all or at each place."""

    def mismatch(self, found: Array) -> str | None:
        """What is wrong with the outputs found at `indices`, or None if they are right."""
        with np.errstate(invalid="ignore", over="ignore"):
            found = found.astype(np.float64)
            excess = np.nan_to_num(np.abs(found - self.values), nan=1e100, posinf=1e100)
        if DTYPES[self.dtype].is_float:
            underflow = _SMALLEST_FLOAT16 if self.dtype == "float16" else _SMALLEST_NORMAL
            excess = np.maximum(excess - DTYPES[self.dtype].roundoff * np.abs(self.values) - underflow, 0)
        noise = np.broadcast_to(self.noise, excess.shape)
        multiples = excess / np.maximum(noise, 1e-50)
        worst = int(np.argmax(multiples))
        if multiples[worst] <= 8 and rms(multiples) <= 1 + 3 / math.sqrt(excess.size):
            return None
        return (
            f"output {self.indices[worst]} is {found[worst]:.7g}, not {self.values[worst]:.7g}; "
            f"{np.count_nonzero(multiples > 1)} of the {excess.size} checked are off by over {noise[worst]:.2g}"
        )


def rms(values: Array) -> float:
    return math.sqrt(np.mean(np.square(values)))
