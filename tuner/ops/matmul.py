"""The `matmul` operator."""

import random
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
from pydantic import Field

from tuner.arrays import Array
from tuner.ops.lib.draws import random_size
from tuner.ops.lib.fields import Size
from tuner.ops.lib.product import Access, Gemm, Operands, Product, has_formula, random_options
from tuner.ops.lib.sampling import Block

_TERMS_AT_ONCE = 2**16


class Matmul(Product):
    """`out = epilogue(a @ b)`, for each matrix of the batch."""

    op: Literal["matmul"]
    m: Size
    n: Size
    k: Size
    batch: Size = 1
    transpose_a: bool = Field(default=False, description="a is stored k×m")
    transpose_b: bool = Field(default=False, description="b is stored n×k, as in a linear layer")

    longest_sum = 2**26  # Beyond this, the reference would take longer than a kernel is allowed to.
    examples = ({"op": "matmul", "m": 512, "n": 3072, "k": 768},)

    @property
    def gemm(self) -> Gemm:
        return Gemm(self.batch, self.m, self.n, self.k)

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        lead = (self.batch,) if self.batch > 1 else ()
        a = (self.k, self.m) if self.transpose_a else (self.m, self.k)
        b = (self.n, self.k) if self.transpose_b else (self.k, self.n)
        return lead + a, lead + b, (*lead, self.m, self.n)

    @property
    def channels(self) -> int:
        return self.n

    @property
    def access(self) -> Access:
        return Access(not self.transpose_a, self.transpose_b, tuple(shape[-1] for shape in self.shapes))

    @property
    def label(self) -> str:
        lead = f"{self.batch}× " if self.batch > 1 else ""
        layout = "NT"[self.transpose_a] + "NT"[self.transpose_b]
        return " ".join((f"matmul {lead}{self.m}×{self.n}×{self.k}", layout, *self.options))

    @property
    def in_first_release(self) -> bool:
        return not has_formula(self.epilogue)

    def operands(self, a: Block, b: Block, matrices: Array, rows: Array, columns: Array) -> Operands:
        return self._operands(a, b, matrices, rows, columns, np.arange(self.k))

    def operands_in_parts(self, a: Block, b: Block, matrices: Array, rows: Array, columns: Array) -> Iterator[Operands]:
        for start in range(0, self.k, _TERMS_AT_ONCE):
            yield self._operands(a, b, matrices, rows, columns, np.arange(start, min(start + _TERMS_AT_ONCE, self.k)))

    def _operands(self, a: Block, b: Block, matrices: Array, rows: Array, columns: Array, terms: Array) -> Operands:
        a_row, a_term = (1, self.m) if self.transpose_a else (self.k, 1)
        b_column, b_term = (self.k, 1) if self.transpose_b else (1, self.n)
        return Operands(
            a.runs(matrices * self.m * self.k + rows * a_row, terms * a_term),
            b.runs(matrices * self.n * self.k + columns * b_column, terms * b_term),
            ((matrices * self.m + rows) * self.n)[..., None] + columns,
            columns,
        )

    @classmethod
    def random(cls, rng: random.Random) -> Mapping[str, Any]:
        multiple = rng.choice((1, 2, 8, 16, 64))
        return {
            "op": "matmul",
            "m": random_size(rng, 2048, rng.choice((1, multiple))),
            "n": random_size(rng, 2048, multiple),
            "transpose_a": rng.random() < 0.3,
            "transpose_b": rng.random() < 0.6,
            "batch": rng.choice((1, 1, 1, 2, 5)),
            "k": random_size(rng, 8192, multiple),
            **random_options(rng),
        }


OPERATOR = Matmul
