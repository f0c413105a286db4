"""The `grouped_matmul` operator."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from tuner.arrays import Array
from tuner.ops.lib.draws import random_size
from tuner.ops.lib.fields import Number
from tuner.ops.lib.linear import Linear, random_linear
from tuner.ops.lib.sampling import Answers, Block, Sampler
from tuner.ops.lib.workload import Features, Input
from tuner.ops.matmul import Matmul
from warmtune._runtime.dtypes import size_in_bytes

MAX_GROUPS = 2**16
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


@dataclass(frozen=True)
class UnevenEnds:
    """Groups that have from a tenth of the mean count of rows to nearly twice it.

    A kernel's time depends on the counts, so they are the same on every draw. Unless the rows are very few, the last
    one is left to no group, so that the check sees whether it is zeroed.
    """

    rows: int
    repeats: ClassVar[bool] = False

    def __call__(self, dtype: str, count: int, rng: np.random.Generator) -> Array:
        return self.ends(count).astype(dtype)

    def ends(self, groups: int) -> Array:
        shares = np.cumsum(0.1 + 1.8 * (np.arange(1, groups + 1) * _GOLDEN_RATIO % 1))
        return np.asarray(np.rint(shares / shares[-1] * (self.rows - (self.rows > 8))))


class GroupedMatmul(Linear):
    """A mixture of experts' product: the rows of `a` from `ends[g - 1]` to `ends[g]` are multiplied by `b[g].T`.

    Later rows of the output are zeros. An end counts as at least the one before it, or 0, and as at most `m`.
    """

    op: Literal["grouped_matmul"]
    groups: Annotated[int, Field(ge=1, le=MAX_GROUPS), Number]

    examples = ({"op": "grouped_matmul", "groups": 8, "m": 512, "n": 1536, "k": 2048, "dtype": "bfloat16"},)

    @property
    def inputs(self) -> tuple[Input, ...]:
        a, b = self.plain.inputs
        ends = Input("ends", (self.groups,), "int32", UnevenEnds(self.m))
        return a, replace(b, shape=(self.groups, self.n, self.k)), ends

    @property
    def label(self) -> str:
        return " ".join((f"grouped_matmul {self.m}×{self.n}×{self.k}", f"g{self.groups}", *self.plain.options))

    @property
    def busy_groups(self) -> int:
        """How many groups have rows while a kernel is tuned."""
        return int(np.count_nonzero(np.diff(UnevenEnds(self.m).ends(self.groups), prepend=0)))

    @property
    def moved_bytes(self) -> int:
        """The weights of a group that has no rows are not read."""
        return self.nbytes - size_in_bytes(self.dtype, (self.groups - self.busy_groups) * self.n * self.k)

    @property
    def _batched(self) -> Matmul:
        """The batch of equal products that takes about as long, and likes the same tiles."""
        return self.plain.model_copy(update={"batch": min(self.groups, self.m), "m": math.ceil(self.m / self.groups)})

    @property
    def coordinates(self) -> tuple[float, ...]:
        return self._batched.coordinates

    @property
    def features(self) -> Features:
        return self._batched.features

    def reference(self, inputs: Mapping[str, Block], sampler: Sampler) -> Sequence[Answers]:
        """The sample includes the rows on both sides of some groups' ends."""
        ends = np.maximum.accumulate(inputs["ends"].values.clip(0, self.m))
        _, rows, columns = self.plain.sample(sampler)
        borders = ends[sampler.pick(self.groups, 8)]
        rows = np.union1d(rows, np.clip([borders - 1, borders], 0, self.m - 1))
        owners, terms = np.searchsorted(ends, rows, side="right"), np.arange(self.k)
        sums = np.zeros((rows.size, columns.size))
        for group in np.unique(owners[owners < self.groups]):
            weights = inputs["b"].runs((group * self.n + columns) * self.k, terms)
            sums[owners == group] = inputs["a"].runs(rows[owners == group] * self.k, terms) @ weights.T
        noise = inputs["a"].rms * inputs["b"].rms * math.sqrt(self.k) * self.plain.relative_noise
        indices, noises = rows[:, None] * self.n + columns, np.repeat(noise * (owners < self.groups), columns.size)
        return [Answers(indices.reshape(-1), sums.reshape(-1), self.dtype, noises)]

    @classmethod
    def random(cls, rng: random.Random) -> Mapping[str, Any]:
        return {"op": "grouped_matmul", "groups": random_size(rng, 80), **random_linear(rng)}


OPERATOR = GroupedMatmul
