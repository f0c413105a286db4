"""Vector arithmetic that LLVM lowers to SSE, AVX2, AVX-512 or NEON. One lane is a scalar, so tails share the code."""

import math
import operator
from typing import NamedTuple

from tuner.kernels.program import Array, Expr, Program, cast, const, dtype_of
from tuner.kernels.tir import tirx


class VectorUnit(NamedTuple):
    lanes: int
    """The 32-bit lanes of a vector."""
    registers: int


UNITS = {"avx512": VectorUnit(16, 32), "avx2": VectorUnit(8, 16), "neon": VectorUnit(4, 32), "sse": VectorUnit(4, 16)}

_ROUNDER = 1.5 * 2**23
"""Adding it leaves the nearest integer in the low bits of a float32."""
_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375
_EXP_RANGE = (-88.0, 89.0)


def sum_type(dtype: str) -> str:
    return "int32" if dtype in ("int8", "int32") else "float32"


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def lanes_of(value: Expr) -> int:
    return int(dtype_of(value).partition("x")[2] or 1)


def splat(value: Expr, lanes: int, dtype: str = "float32") -> Expr:
    value = const(value, dtype)
    return value if lanes == 1 else tirx.Broadcast(value, lanes)


def span(start: Expr, lanes: int, stride: Expr = 1) -> Expr:
    """The index of `lanes` elements at once."""
    start = cast(start, "int64")
    return start if lanes == 1 else tirx.Ramp(start, const(stride, "int64"), lanes)


def load(array: Array, index: Expr, lanes: int, dtype: str, stride: Expr = 1) -> Expr:
    """Elements of `dtype`, widened to the type of their sums."""
    stored = array[span(index, lanes, stride)]
    if dtype == "bfloat16":
        return _bits(cast(stored, vector_type("uint32", lanes)) << splat(16, lanes, "uint32"), "float32")
    return cast(_bits(stored, "float16") if dtype == "float16" else stored, vector_type(sum_type(dtype), lanes))


def store(p: Program, array: Array, index: Expr, value: Expr, dtype: str) -> None:
    """Round to the nearest `dtype`, ties to even."""
    lanes = lanes_of(value)
    if dtype == "float16":
        value = _bits(cast(value, vector_type(dtype, lanes)), "uint16")
    elif dtype == "bfloat16":
        bits = p.let(_bits(value, "uint32"), "bits")
        one, shift, half, magnitude, infinity = (
            splat(number, lanes, "uint32") for number in (1, 16, 0x7FFF, 0x7FFFFFFF, 0x7F800000)
        )
        rounded = (bits + half + ((bits >> shift) & one)) >> shift
        value = cast(tirx.Select((bits & magnitude) > infinity, half, rounded), vector_type("uint16", lanes))
    array[span(index, lanes)] = value


def prefetch(p: Program, array: Array, index: Expr) -> None:
    """Start fetching an element's cache line. An index past the end does no harm."""
    read, keep_near, data = (const(flag, "int32") for flag in (0, 3, 1))
    p.do(tirx.call_llvm_intrin("void", "llvm.prefetch", array.address(span(index, 1)), read, keep_near, data))


def fold(p: Program, value: Expr, combine: Expr = operator.add) -> Expr:
    """Combine a vector's lanes, by halves."""
    while (lanes := lanes_of(value)) > 1:
        whole = p.let(value, "lanes")
        low, high = (tirx.Shuffle([whole], list(range(at, at + lanes // 2))) for at in (0, lanes // 2))
        value = combine(low, high)
    return p.let(value, "folded")


def exp(p: Program, x: Expr) -> Expr:
    """e^x as 2^n e^r, with |r| ≤ ln(2)/2 and a series for e^r. It is 0 below -87.7, and infinite above 88.3."""
    lanes = lanes_of(x)
    low, high = (splat(limit, lanes) for limit in _EXP_RANGE)
    x = p.let(tirx.min(high, tirx.max(low, x)), "x")  # in this order, a NaN passes through
    shifted = p.let(x * splat(math.log2(math.e), lanes) + splat(_ROUNDER, lanes), "shifted")
    n = p.let(shifted - splat(_ROUNDER, lanes), "n")
    r = p.let(n * splat(-_LN2_LOW, lanes) + (n * splat(-_LN2_HIGH, lanes) + x), "r")
    scale = (_bits(shifted, "uint32") + splat(127, lanes, "uint32")) << splat(23, lanes, "uint32")
    return polynomial(r, [1 / math.factorial(power) for power in range(7, -1, -1)]) * _bits(scale, "float32")


def polynomial(x: Expr, coefficients: list[float]) -> Expr:
    """Evaluate a polynomial, whose coefficients start with that of the highest power."""
    total = splat(coefficients[0], lanes_of(x))
    for coefficient in coefficients[1:]:
        total = total * x + splat(coefficient, lanes_of(x))
    return total


def _bits(value: Expr, dtype: str) -> Expr:
    return tirx.reinterpret(vector_type(dtype, lanes_of(value)), value)
