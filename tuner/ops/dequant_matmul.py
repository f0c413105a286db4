"""The `dequant_matmul` operator."""

import math
import random
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, ValidationInfo, field_validator

from tuner.arrays import Array
from tuner.ops.lib.draws import Between, Uniform
from tuner.ops.lib.fields import DTypeName, Size
from tuner.ops.lib.linear import QuantisedLinear, random_epilogue, random_linear
from tuner.ops.lib.sampling import Block
from tuner.ops.lib.workload import Features, Input
from warmtune._runtime.dtypes import DTYPES

DEFAULT_ZEROS = {4: 8, 8: 0}
"""For each width of weights, the stored value that means 0 where there are no zero points."""


class DequantMatmul(QuantisedLinear):
    """`out = epilogue(a @ ((b - zero) * scale).T)`, where `group_size` weights along k share a scale and a zero."""

    op: Literal["dequant_matmul"]
    weights: Annotated[Literal["int4", "int8"], DTypeName] = Field(description="the type of b")
    group_size: Size = Field(description="the weights that share a scale")
    zero_points: bool = Field(default=False, description="each group has its own zero")

    examples = (
        {
            "op": "dequant_matmul",
            "m": 16,
            "n": 4096,
            "k": 4096,
            "weights": "int4",
            "group_size": 128,
            "dtype": "float16",
            "constant_weights": True,
        },
    )

    @field_validator("weights")
    @classmethod
    def _rows_are_whole_bytes(cls, weights: str, info: ValidationInfo) -> str:
        if weights == "int4" and info.data.get("k", 0) % 2:
            raise ValueError(f"int4 weights come two to a byte, so k must be even, not {info.data['k']}")
        return weights

    @field_validator("group_size")
    @classmethod
    def _groups_are_whole(cls, size: int, info: ValidationInfo) -> int:
        if info.data.get("k", 0) % size:
            raise ValueError(f"it must divide k, which is {info.data['k']}")
        return size

    @property
    def bits(self) -> int:
        return 4 if self.weights == "int4" else 8

    @property
    def inputs(self) -> tuple[Input, ...]:
        constant, groups, levels = self.constant_weights, (self.n, self.k // self.group_size), 2**self.bits
        typical = self.k**-0.25 * math.sqrt(12) / levels  # The sums come out near 1, where the activations bend.
        zeros = Between(DEFAULT_ZEROS[self.bits] - levels / 4, DEFAULT_ZEROS[self.bits] + levels / 4)
        return (
            Input("a", (self.m, self.k), self.dtype, Uniform(self.k**-0.25)),
            Input("b", (self.n, self.k * self.bits // 8), "uint8" if self.bits == 4 else "int8", constant=constant),
            Input("scale", groups, self.dtype, Between(0.4 * typical, 1.6 * typical), constant),
            *([Input("zero", groups, self.dtype, zeros, constant)] if self.zero_points else []),
            *self.addends,
        )

    @property
    def label(self) -> str:
        weights = self.weights, f"g{self.group_size}", *("zeros",) * self.zero_points
        return " ".join((f"dequant_matmul {self.m}×{self.n}×{self.k}", *weights, *self.plain.options))

    @property
    def coordinates(self) -> tuple[float, ...]:
        grouping = 0.3 * math.log2(min(self.group_size, 256))
        return *self.plain.coordinates, 1.0 * (self.bits == 8), grouping, 0.2 * self.zero_points

    @property
    def features(self) -> Features:
        return self.plain.features._replace(item_bytes=self.bits / 8)

    def real_operands(self, inputs: Mapping[str, Block], rows: Array, columns: Array) -> tuple[Array, Array]:
        terms = np.arange(self.k)
        if self.bits == 4:
            stored = inputs["b"].runs(columns * (self.k // 2), terms // 2) >> terms % 2 * 4 & 15
        else:
            stored = inputs["b"].runs(columns * self.k, terms)
        groups = columns * (self.k // self.group_size), terms // self.group_size
        zeros = inputs["zero"].runs(*groups) if self.zero_points else DEFAULT_ZEROS[self.bits]
        return inputs["a"].runs(rows * self.k, terms), (stored - zeros) * inputs["scale"].runs(*groups)

    @property
    def relative_noise(self) -> float:
        """For tensor cores, a weight is rounded to `dtype` when its zero is taken off, and again when it is scaled."""
        return self.plain.relative_noise + DTYPES[self.dtype].roundoff

    @classmethod
    def random(cls, rng: random.Random) -> Mapping[str, Any]:
        fields = random_linear(rng)
        sizes = [size for size in (1, 3, 16, 32, 48, 64, 128, 256, fields["k"]) if fields["k"] % size == 0]
        return {
            "op": "dequant_matmul",
            "weights": rng.choice(("int4", "int4", "int8")),
            "group_size": rng.choice(sizes),
            "zero_points": rng.random() < 0.5,
            "epilogue": random_epilogue(rng),
            **fields,
        }


OPERATOR = DequantMatmul
