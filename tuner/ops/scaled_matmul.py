"""The `scaled_matmul` operator."""

import math
import random
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from tuner.arrays import Array
from tuner.ops.lib.draws import Between, Uniform
from tuner.ops.lib.fields import LowerCase, canonical_dtype
from tuner.ops.lib.linear import QuantisedLinear, random_epilogue, random_linear
from tuner.ops.lib.sampling import Block
from tuner.ops.lib.workload import Arithmetic, Features, Input
from warmtune._runtime.dtypes import DTYPES, FP8

SCALE_BLOCK = 128
"""With `block` scaling, this many terms of a sum share a scale, and so do this many rows of the weights."""

_SPREAD = 74.0
"""The standard deviation of the test operands, which is that of all int8 values."""
_FP8_SUM_NOISE = 6e-4
"""Hopper's tensor cores keep about 14 bits while they sum FP8 products. This allows for runs of 128 terms."""

Scaling = Literal["tensor", "row", "block"]


def _operand_type(value: Any) -> Any:
    return "float8_e4m3" if (name := canonical_dtype(value)) == FP8 else name


class ScaledMatmul(QuantisedLinear):
    """`out = epilogue((a * a_scale) @ (b * b_scale).T)`, for operands of eight bits."""

    op: Literal["scaled_matmul"]
    operands: Annotated[Literal["float8_e4m3", "int8"], BeforeValidator(_operand_type)] = Field(
        description="the type of a and b"
    )
    scaling: Annotated[Scaling, LowerCase] = Field(description="what one scale covers")

    examples = (
        {
            "op": "scaled_matmul",
            "m": 16,
            "n": 4096,
            "k": 4096,
            "operands": "float8_e4m3",
            "scaling": "row",
            "dtype": "bfloat16",
        },
    )

    @property
    def operand_dtype(self) -> str:
        return "int8" if self.operands == "int8" else FP8

    @property
    def blocks(self) -> int:
        """How many blocks of scales a sum crosses, with `block` scaling."""
        return math.ceil(self.k / SCALE_BLOCK)

    @property
    def inputs(self) -> tuple[Input, ...]:
        shapes = {
            "tensor": ((1,), (1,)),
            "row": ((self.m,), (self.n,)),
            "block": ((self.m, self.blocks), (math.ceil(self.n / SCALE_BLOCK), self.blocks)),
        }[self.scaling]
        typical = self.k**-0.25 / _SPREAD  # The sums come out near 1, where the activations bend.
        values, scales = Uniform(_SPREAD), Between(0.4 * typical, 1.6 * typical)
        return (
            Input("a", (self.m, self.k), self.operand_dtype, values),
            Input("b", (self.n, self.k), self.operand_dtype, values, self.constant_weights),
            Input("a_scale", shapes[0], "float32", scales),
            Input("b_scale", shapes[1], "float32", scales, self.constant_weights),
            *self.addends,
        )

    @property
    def label(self) -> str:
        return " ".join((f"scaled_matmul {self.m}×{self.n}×{self.k}", self.operands, self.scaling, *self.plain.options))

    @property
    def arithmetic(self) -> Arithmetic:
        return "8-bit"

    @property
    def coordinates(self) -> tuple[float, ...]:
        bytewise = self.plain.model_copy(update={"dtype": "int8"})
        kind = 2.0 * (self.operands == "int8"), 1.0 * (self.scaling == "block"), 0.1 * (self.scaling == "tensor")
        return *bytewise.coordinates, *kind, 0.5 * (self.dtype == "float32")

    @property
    def features(self) -> Features:
        return self.plain.features._replace(item_bytes=1)

    def real_operands(self, inputs: Mapping[str, Block], rows: Array, columns: Array) -> tuple[Array, Array]:
        terms = np.arange(self.k)

        def scaled(name: str, lines: Array, lines_in_block: int) -> Array:
            places = lines[:, None] if self.scaling == "row" else np.zeros(1, np.int64)
            if self.scaling == "block":
                places = lines[:, None] // lines_in_block * self.blocks + terms // SCALE_BLOCK
            return np.asarray(inputs[name].runs(lines * self.k, terms) * inputs[f"{name}_scale"].at(places))

        return scaled("a", rows, 1), scaled("b", columns, SCALE_BLOCK)

    @property
    def relative_noise(self) -> float:
        return DTYPES["float32"].roundoff * (math.sqrt(self.k) + 16) + _FP8_SUM_NOISE * (self.operands != "int8")

    @classmethod
    def random(cls, rng: random.Random) -> Mapping[str, Any]:
        return {
            "op": "scaled_matmul",
            "operands": rng.choice(("float8_e4m3", "int8")),
            "scaling": rng.choice(("tensor", "row", "block")),
            "epilogue": random_epilogue(rng),
            **random_linear(rng),
        }


OPERATOR = ScaledMatmul
