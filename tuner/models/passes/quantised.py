"""The one form that quantised weights and activations have in a Relax module, and how it is read back.

Both are ordinary arithmetic, `(stored - zero) * scale`, so a model is right even where no tuned kernel replaces them.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from tvm.relax import op

from tuner.models.passes.graph import (
    Array,
    Expr,
    Graph,
    array_of,
    axes_of,
    constant,
    dtype_of,
    is_constant,
    name_of,
    scalar_of,
    shape_of,
)

UNSIGNED_OFFSET = 128
"""Taking this from a uint8 value, and from its zero point, gives an int8 value that stands for the same number."""
_TOP_BIT = np.array(-128, np.int8)


class Weights(NamedTuple):
    """Constant weights as `[n, groups, group size]`. They are uint8 from 0 to 15 where four bits suffice, or int8."""

    stored: Expr
    zero: Expr
    scale: Expr
    """These two broadcast to `[n, groups, 1]`."""

    @classmethod
    def of(cls, stored: Array, scale: Array, zero: Array, block: int) -> Self:
        """`stored` is `[n, k]`, and the others broadcast to `[n, ceil(k / block)]`."""
        n, k = stored.shape
        is_signed, group = stored.dtype == np.int8, math.gcd(block, k) if block < k else k
        if k % 2 == 0 and stored.min() >= -8 * is_signed and stored.max() < 16 - 8 * is_signed:
            shift, dtype = 8 * is_signed, "uint8"
        else:
            shift, dtype = -UNSIGNED_OFFSET * (not is_signed), "int8"

        def for_each_group(values: Array) -> Expr:
            blocks = np.arange(k // group) * group // block
            return constant(np.broadcast_to(values, (n, blocks[-1] + 1))[:, blocks, None], "float32")

        shifted = constant((stored.astype(np.int16) + shift).reshape(n, -1, group), dtype)
        return cls(shifted, for_each_group(zero.astype(np.float32) + shift), for_each_group(scale))

    @classmethod
    def read(cls, graph: Graph, expr: Expr) -> Self | None:
        """Return the weights whose transpose, `[k, n]`, is `expr`, or None if it is anything else."""
        flip = graph.call(uncast(graph, expr), "permute_dims")
        if flip is None or axes_of(flip) != [1, 0]:
            return None
        flat = graph.call(uncast(graph, flip.args[0]), "reshape")
        found = None if flat is None else dequantised(graph, flat.args[0])
        if found is None or not is_constant(found[0]) or found[0].ty.ndim != 3:
            return None
        weights = cls(*found)
        return weights if shape_of(weights.stored)[0] == shape_of(expr)[1] else None

    @property
    def is_int4(self) -> bool:
        return dtype_of(self.stored) == "uint8"

    def table(self, values: Expr) -> Array:
        """Return the zeros or the scales as `[n, groups]`."""
        return np.broadcast_to(array_of(values), (*shape_of(self.stored)[:2], 1))[..., 0]

    def spelt_out(self, dtype: str) -> Expr:
        """Return the real weights, `[n, k]`."""
        real = op.multiply(op.subtract(op.astype(self.stored, "float32"), self.zero), self.scale)
        n, groups, group_size = shape_of(self.stored)
        return op.astype(op.reshape(real, (n, groups * group_size)), dtype)


def dequantised(graph: Graph, expr: Expr) -> tuple[Expr, Expr, Expr] | None:
    """If `expr` is `(stored - zero) * scale` with bytes and two constants, return those three."""
    product = graph.call(uncast(graph, expr), "multiply")
    difference = None if product is None else graph.call(product.args[0], "subtract")
    widened = None if difference is None else graph.call(difference.args[0], "astype")
    if difference is None or widened is None or dtype_of(widened.args[0]) not in ("int8", "uint8"):
        return None
    found = widened.args[0], difference.args[1], product.args[1]
    return found if all(map(is_constant, found[1:])) else None


def uncast(graph: Graph, expr: Expr) -> Expr:
    """Return what `expr` was before any casts from one floating-point type to another."""
    while (call := graph.call(expr, "astype")) is not None and "float" in dtype_of(call.args[0]):
        expr = call.args[0]
    return expr


def unsigned(x: Expr) -> Expr:
    """Return int8 values as uint8, with `UNSIGNED_OFFSET` added. That only flips the top bit."""
    return op.astype(op.bitwise_xor(x, constant(_TOP_BIT)), "uint8")


def signed(x: Expr, producer: Callable[[Expr], Expr]) -> Expr:
    """Return bytes as int8, which undoes `unsigned`. `producer` gives the call that computes a variable, or None."""
    if dtype_of(x) == "int8":
        return x
    if is_constant(x):
        return constant(array_of(x).view(np.int8) ^ _TOP_BIT)
    flip: Expr = producer(outer.args[0]) if name_of(outer := producer(x)) == "astype" else None
    if name_of(flip) == "bitwise_xor" and scalar_of(flip.args[1]) == _TOP_BIT and shape_of(flip.args[0]) == shape_of(x):
        return flip.args[0] if dtype_of(flip) == "int8" else op.astype(flip.args[0], "int8")
    return op.bitwise_xor(op.astype(x, "int8"), constant(_TOP_BIT))
