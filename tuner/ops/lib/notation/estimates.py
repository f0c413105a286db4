"""The reference for each operation of the notation, in NumPy. It shares no arithmetic with the kernels.

A value is computed in float64 or int64, together with a bound on how far a right float32 kernel may be from it. The
bound follows the conditioning: it grows where terms cancel or a divisor is small, and it covers both branches where a
comparison is too close to call. An infinite bound says that nothing is known, as after the root of a negative number.
"""

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tuner.arrays import Array
from tuner.ops.lib.notation.nodes import COMPARISONS, Node, walk
from tuner.ops.lib.sampling import Answers
from warmtune._runtime.dtypes import DTYPES, numpy_dtype

_ROUNDOFF = DTYPES["float32"].roundoff
_UNDERFLOW = 2.0**-124
_OVERFLOW = 3.4e38
_MARGIN = 2
"""Outputs may be off by this many times their bound."""
_BIASED_TERMS = 4096
"""In a run of equal terms, rounding errors add up instead of cancelling. Runs of this length are allowed for."""


class Estimate(NamedTuple):
    value: Array
    error: Any = 0.0
    """A number, or an array that broadcasts with the value."""


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), np.float64)


def _exp_roundoffs(x: Array) -> Array:
    """The argument of an exponential is rounded when it is scaled, which matters more the larger it is."""
    return np.asarray(12 + 2 * np.minimum(np.abs(x), 100))


_FUNCTIONS: dict[str, tuple[Callable[[Any], Any], Callable[[Any, Any, Any], Any], Callable[[Any, Any], Any]]] = {
    "exp": (np.exp, lambda x, y, e: y * np.expm1(e), lambda x, y: y * _exp_roundoffs(x)),
    "log": (np.log, lambda x, y, e: -np.log1p(-e / x), lambda x, y: 8 * y),
    "sqrt": (np.sqrt, lambda x, y, e: y - np.sqrt(x - e), lambda x, y: 2 * y),
    "rsqrt": (lambda x: 1 / np.sqrt(x), lambda x, y, e: 1 / np.sqrt(x - e) - y, lambda x, y: 6 * y),
    "tanh": (np.tanh, lambda x, y, e: e, lambda x, y: 32 * y),
    "erf": (_erf, lambda x, y, e: 1.13 * e, lambda x, y: 32 * y),
    "sin": (np.sin, lambda x, y, e: e, lambda x, y: 8 * y),
    "cos": (np.cos, lambda x, y, e: e, lambda x, y: 8 * y),
    "sigmoid": (_sigmoid, lambda x, y, e: y * np.expm1(e), lambda x, y: y * _exp_roundoffs(x)),
    "silu": (lambda x: x * _sigmoid(x), lambda x, y, e: 1.1 * e, lambda x, y: y * _exp_roundoffs(x) + x * 1e-28),
    "gelu": (lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2, lambda x, y, e: 1.13 * e, lambda x, y: 8 * x),
}
"""For each: the function y(x), how far an error e in x moves y, and its own error in units of float32's roundoff."""

_INTEGER_OPERATIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "floordiv": np.floor_divide,
    "mod": np.mod,
}


@np.errstate(all="ignore")
def evaluate(root: Node, leaf: Callable[[Node, list[Estimate]], Estimate]) -> Estimate:
    """The estimate of an expression without reductions. `leaf` gives that of an index, an extent or a read."""
    found: dict[Node, Estimate] = {}
    for node in walk([root]):
        args = [found[arg] for arg in node.args]
        found[node] = leaf(node, args) if node.op in ("index", "extent", "read") else _operate(node, args)
    return found[root]


def constant(value: float) -> Estimate:
    """A number as a kernel holds it."""
    return Estimate(np.asarray(np.float32(value), np.float64) if isinstance(value, float) else np.asarray(value))


def _operate(node: Node, args: list[Estimate]) -> Estimate:
    op = node.op
    if op == "number":
        return constant(node.detail)
    if op == "where":
        return choose(*args)
    if op in COMPARISONS:
        a, b = args
        error = a.error + b.error
        close = (error > 0) & (_gap(a.value, b.value) <= error) | np.isinf(error)
        return Estimate(np.asarray(getattr(operator, op)(a.value, b.value), np.int64), close * 1.0)
    if op in ("maximum", "minimum"):
        return _extreme(getattr(np, op), *args)
    if op in ("neg", "abs"):
        return Estimate(getattr(operator, op)(args[0].value), args[0].error)
    if op == "floor":
        x, error = args[0]
        return _bounded(np.floor(x), _gap(np.floor(x - error), np.floor(x + error)))
    if op == "float":
        return _rounded(args[0].value.astype(np.float64), args[0].error)
    if op in _FUNCTIONS:
        (function, moved, own), (x, error) = _FUNCTIONS[op], args[0]
        y = function(x)
        return _bounded(y, moved(x, y, error) + _ROUNDOFF * np.abs(own(x, y)) + _UNDERFLOW + error * 0)
    return _integer_arithmetic(op, *args) if node.kind == "int" else float_arithmetic(op, *args)


def _integer_arithmetic(op: str, a: Estimate, b: Estimate) -> Estimate:
    """Integers are exact, unless they come from a comparison that is too close to call."""
    error = a.error + b.error
    return Estimate(
        _INTEGER_OPERATIONS[op](a.value, b.value), error if op in ("add", "sub") else _unknown_if(error > 0)
    )


@np.errstate(all="ignore")
def float_arithmetic(op: str, a: Estimate, b: Estimate) -> Estimate:
    if op in ("add", "sub"):
        return _rounded(getattr(operator, op)(a.value, b.value), a.error + b.error)
    if op == "mul":
        return _rounded(a.value * b.value, np.abs(a.value) * b.error + (np.abs(b.value) + b.error) * a.error)
    if op == "div":
        return _rounded(*_quotient(a, b))
    if op in ("floordiv", "mod"):
        return _whole_division(op, a, b)
    value = np.power(a.value, b.value)
    corners = [np.power(a.value + i * a.error, b.value + j * b.error) for i in (-1, 1) for j in (-1, 1)]
    moved = np.maximum.reduce([np.abs(corner - value) for corner in corners])
    near_zero = (a.error > 0) & (a.error >= np.abs(a.value))
    return _bounded(value, moved + 16 * _ROUNDOFF * np.abs(value) + _UNDERFLOW + _unknown_if(near_zero))


def _quotient(a: Estimate, b: Estimate) -> Estimate:
    """The quotient before it is rounded, and how far the operands' errors can move it."""
    value = a.value / b.value
    return Estimate(value, (a.error + np.abs(value) * b.error) / np.maximum(np.abs(b.value) - b.error, 0))


def _whole_division(op: str, a: Estimate, b: Estimate) -> Estimate:
    """`//` or `%` of floats. Both jump wherever the operands' errors could carry the quotient past a whole number."""
    (quotient, doubt), whole = _quotient(a, b), np.floor_divide(a.value, b.value)
    jumps = _gap(np.floor(quotient - doubt), np.floor(quotient + doubt))
    if op == "floordiv":
        return _bounded(whole, jumps + np.floor(8 * _ROUNDOFF * np.abs(whole)))
    moved = a.error + (np.abs(whole) + jumps) * b.error + np.where(jumps, np.abs(b.value), 0)
    return _rounded(np.mod(a.value, b.value), moved)


def choose(condition: Estimate, yes: Estimate, no: Estimate) -> Estimate:
    value, error = (np.where(condition.value, *pair) for pair in zip(yes, no, strict=True))
    if not np.any(condition.error):
        return Estimate(value, error)
    return _bounded(value, np.where(condition.error, _gap(yes.value, no.value) + yes.error + no.error, error))


def _extreme(pick: Any, a: Estimate, b: Estimate) -> Estimate:
    value = pick(a.value, b.value)
    if not (np.any(a.error) or np.any(b.error)):
        return _bounded(value, 0.0)
    low, high = (pick(a.value + sign * a.error, b.value + sign * b.error) for sign in (-1, 1))
    return _bounded(value, np.maximum(_gap(low, value), _gap(high, value)) + _unknown_if(np.isinf(a.error + b.error)))


def reduce(node: Node, pieces: Iterable[Estimate], count: int, stride: float = 1) -> Estimate:
    """A reduction of `count` terms, which come in pieces along the last axis. Each stands for `stride` of them."""
    with np.errstate(all="ignore"):
        if node.op != "sum":
            pick = np.maximum if node.op == "max" else np.minimum
            value, error = zip(
                *((pick.reduce(v, -1), np.broadcast_to(e, v.shape).max(-1)) for v, e in pieces), strict=True
            )
            return _bounded(pick.reduce(value), np.maximum.reduce(error))
        totals = [[each.sum(-1) for each in (v, np.broadcast_to(e, v.shape), abs(v), v * v)] for v, e in pieces]
        total, error, sizes, squares = (np.sum(column, 0) for column in zip(*totals, strict=True))
        if node.kind == "int":
            return Estimate(total, error)
        total, walked = total * stride, math.sqrt(count)
        drift = (min(count, _BIASED_TERMS) / 4 + walked) * np.abs(total)
        summing = _ROUNDOFF * (min(count - 1, 8) * sizes + 2 * walked * np.sqrt(squares) + drift)
        return _bounded(total, error + np.where(np.isinf(total), 0, summing))


def _gap(a: Array, b: Array) -> Array:
    """The distance between two values, which is 0 between equal infinities."""
    return np.where(a == b, 0.0, np.abs(np.subtract(a, b, dtype=np.float64)))


def _unknown_if(condition: Any) -> Array:
    return np.where(condition, np.inf, 0.0)


def _rounded(value: Array, error: Any) -> Estimate:
    """A result that is correctly rounded, so that an exact one which float32 can hold stays exact."""
    nearest = np.abs(value - value.astype(np.float32))
    rounding = np.minimum(_ROUNDOFF * np.abs(value) + _UNDERFLOW, nearest + error)
    return _bounded(value, error + np.fmax(rounding, 0))


def _bounded(value: Array, error: Any) -> Estimate:
    """Nothing is known of a NaN, or of a finite value that float32 may not hold. An exact infinity stays exact."""
    if np.max(np.abs(value)) + np.max(error) < _OVERFLOW:
        return Estimate(value, error)
    known = (np.abs(value) + error < _OVERFLOW) | (np.isinf(value) & (error < _OVERFLOW))
    return Estimate(value, np.where(known, error, np.inf))


def stored(values: Array, dtype: str) -> Array:
    """Values as an output of this type holds them. A float loses its fraction and saturates; an integer wraps."""
    with np.errstate(all="ignore"):
        if DTYPES[dtype].is_float:
            return values.astype(np.float32).astype(numpy_dtype(dtype)).astype(np.float64)
        if dtype != "bool" and values.dtype.kind == "f":
            limits = np.iinfo(dtype)
            return np.where(values >= limits.max, limits.max, np.nan_to_num(values).clip(limits.min).astype(dtype))
        return values.astype(dtype).astype(np.int64)


@dataclass(frozen=True)
class BoundedAnswers(Answers):
    """Answers that each have a bound of their own."""

    errors: Array

    def mismatch(self, found: Array) -> str | None:
        with np.errstate(all="ignore"):
            found = found.astype(np.float64 if DTYPES[self.dtype].is_float else np.int64)
            right, slack = stored(self.values, self.dtype), _MARGIN * self.errors
            low, high = (stored(self.values + sign * slack, self.dtype) for sign in (-1, 1))
            close = slack >= np.abs(self.values) if self.dtype == "bool" else (low <= found) & (found <= high)
            wrong = ~((found == right) | (close & (slack > 0)) | np.isinf(slack))
        if not wrong.any():
            return None
        first = int(np.argmax(wrong))
        return (
            f"output {self.indices[first]} is {found[first]:.7g}, not {self.values[first]:.7g} ± {slack[first]:.2g}; "
            f"{np.count_nonzero(wrong)} of the {wrong.size} checked are off"
        )


def answers(indices: Array, estimate: Estimate, dtype: str) -> BoundedAnswers:
    values, errors = (np.broadcast_to(each, indices.shape).reshape(-1) for each in estimate)
    return BoundedAnswers(indices.reshape(-1), values, dtype, 0.0, errors)
