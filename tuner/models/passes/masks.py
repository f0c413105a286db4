"""Reduces what a model adds to attention's scores to the least that a kernel has to read."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tvm import relax
from tvm.relax import op

from tuner.models.passes.graph import (
    Array,
    Emit,
    Expr,
    Graph,
    array_of,
    cast,
    compacted,
    constant,
    is_constant,
    name_of,
    reshaped,
    scalar_of,
    shape_of,
)

_HIDING = -1e4
"""An addend this low hides its key, in a row where another key is not hidden. Older models use this very number."""
_ABSORBING = -1e8
"""A score may be replaced by a number this low in every place of a row, and the attention is still fused."""
_DEEPENING = 2.0**64
_LOWEST = float(np.finfo(np.float32).min)
_ELEMENTWISE = ("add", "subtract", "multiply", "where", "astype", "equal", "logical_and", "logical_or", "logical_not")


class Addend(NamedTuple):
    values: Expr
    shape: tuple[int, ...]
    """The shape of the scores at the point where it is added."""
    highest_fill: float = -np.inf
    """The highest number in it that stands for replacing a score, rather than for adding to it."""


class Fill(NamedTuple):
    """A `where` that replaces some scores with a very low number."""

    call: Expr
    side: int
    """The place of the scores among its arguments."""
    value: float

    @property
    def scores(self) -> Expr:
        return self.call.args[self.side]


class Mask(NamedTuple):
    values: Expr = None
    """A float32 tensor `[batch or 1, heads or 1, q_len or 1, kv_len]`, or None."""
    causal: bool = False
    window: int | None = None


def fills_in(call: Expr) -> Iterator[Fill]:
    for side in (1, 2) if name_of(call) == "where" else ():
        condition, value = call.args[0], scalar_of(call.args[3 - side])
        if value is None:
            continue
        keeps_a_key = is_constant(condition) and np.atleast_1d(array_of(condition) == (side == 1)).any(axis=-1).all()
        if value <= (_HIDING if keeps_a_key else _ABSORBING):
            yield Fill(call, side, value)


def with_fill(earlier: tuple[Addend, ...], fill: Fill, emit: Emit) -> tuple[Addend, ...] | None:
    """Return addends that do what the earlier ones and then the fill do. A finite fill replaces those too."""
    condition, shape = fill.call.args[0], shape_of(fill.call)
    replaced, others = (earlier, ()) if fill.value > -np.inf else ((), earlier)
    if any(each.shape != shape for each in replaced):
        return None
    kept = [cast(each.values, "float32") for each in replaced] or [_number(0)]
    if all(map(is_constant, (condition, *kept))):
        is_kept = array_of(condition) == (fill.side == 1)
        values = constant(np.where(is_kept, sum(map(array_of, kept)), fill.value), "float32")
    else:
        choices = [functools.reduce(op.add, kept), _number(fill.value)]
        values = emit(op.where(condition, *(choices if fill.side == 1 else choices[::-1])))
    return (*others, Addend(values, shape, max([fill.value, *(each.highest_fill for each in replaced)])))


def can_be_added(addends: Sequence[Addend]) -> bool:
    """A fill such as -1e4 keeps a trace of the score when it is added. That shows if a varying mask hides the rest."""
    is_mild = any(each.highest_fill > _ABSORBING for each in addends)
    return not is_mild or all(is_constant(each.values) for each in addends)


def combine(graph: Graph, addends: Sequence[Addend], shape: tuple[int, int, int, int], emit: Emit) -> Mask:
    """Sum the addends for scores of the shape `[batch, heads, q_len, kv_len]`. A constant triangle becomes `causal`."""
    fixed = sum(
        (_fixed(each, shape) for each in addends if is_constant(each.values)), np.zeros((1, 1, 1, 1), np.float32)
    )
    parts = [emit(_varying(graph, each, shape, emit)) for each in addends if not is_constant(each.values)]
    # A varying mask may hide every key that the triangle leaves, and then how low the triangle is would matter.
    window = _window(fixed <= (-np.inf if parts else _HIDING), fixed, *shape[2:])
    if window is not None:
        # What the triangle hides may now be anything, and the last query's row is the likeliest to let it shrink.
        filler = fixed[:, :, -1:] if window == shape[3] else np.float32(0)
        fixed = compacted(np.where(causal_band(*shape[2:], window), fixed, filler))
    if fixed.any():
        parts.append(constant(fixed))
    if not parts:
        return Mask(None, window is not None, window)
    values = functools.reduce(op.add, parts)
    if any(each.highest_fill > -np.inf for each in addends):
        values = _deepened(values, emit)
    if is_constant(values):
        values = constant(np.broadcast_to(array_of(values), (*fixed.shape[:3], shape[3])))
    elif all(shape_of(part)[3] == 1 for part in parts):
        values = op.add(values, constant(np.zeros((1, 1, 1, shape[3])), "float32"))
    return Mask(values, window is not None, window)


def _deepened(mask: Expr, emit: Emit) -> Expr:
    """Lower the very low entries, in their order, until adding one rounds any score away, as replacing it would."""
    if is_constant(mask):
        lowered = np.maximum(array_of(mask).astype(np.float64) * _DEEPENING, _LOWEST)
        return constant(np.minimum(array_of(mask), np.where(array_of(mask) <= _ABSORBING, lowered, np.inf)), "float32")
    mask = emit(mask)
    lowered = op.maximum(op.multiply(mask, _number(_DEEPENING)), _number(_LOWEST))
    return op.where(op.less_equal(mask, _number(_ABSORBING)), op.minimum(mask, lowered), mask)


def _number(value: float) -> Expr:
    return constant(np.array(value), "float32")


def causal_band(q_len: int, kv_len: int, window: int) -> Array:
    """Return which keys each query sees, when the last query sees the last key."""
    up_to_itself, too_old = (np.tri(q_len, kv_len, kv_len - q_len - back, bool) for back in (0, window))
    return np.where(too_old, False, up_to_itself)


def _window(hidden: Array, fixed: Array, q_len: int, kv_len: int) -> int | None:
    """Return how many keys a query sees if the hidden ones are those outside a causal band, and None otherwise."""
    if hidden.shape[2:] != (q_len, kv_len) or q_len > kv_len or not hidden.any():
        return None
    window = int(np.count_nonzero(~hidden[0, 0, -1]))
    stands_out = np.where(hidden, -np.inf, fixed).max(axis=-1).min() > _HIDING / 2
    return window if stands_out and (hidden != causal_band(q_len, kv_len, window)).all() else None


def _is_aligned(addend: Addend, shape: tuple[int, ...]) -> bool:
    """Return whether the scores had this shape, apart from leading ones, at the point where the addend was added."""
    return (1,) * (4 - len(addend.shape)) + addend.shape == shape


def _fixed(addend: Addend, shape: tuple[int, ...]) -> Array:
    values = array_of(addend.values).astype(np.float32)
    aligned = values[(None,) * (4 - values.ndim)] if _is_aligned(addend, shape) else None
    return compacted(np.broadcast_to(values, addend.shape).reshape(shape) if aligned is None else aligned)


def _varying(graph: Graph, addend: Addend, shape: tuple[int, ...], emit: Emit) -> Expr:
    values = emit(cast(emit(_unbroadcast(graph, addend.values)), "float32"))
    if _is_aligned(addend, shape):
        return reshaped(values, (1,) * (4 - values.ty.ndim) + shape_of(values))
    return op.reshape(op.broadcast_to(values, addend.shape), shape)


def _unbroadcast(graph: Graph, expr: Expr) -> Expr:
    """Return an expression that broadcasts to this one, computed without the copies that only broadcasting made."""
    if is_constant(expr):
        return constant(compacted(array_of(expr)))
    if (call := graph.call(expr, "broadcast_to")) is not None:
        return _unbroadcast(graph, call.args[0])
    if (call := graph.call(expr, *_ELEMENTWISE)) is not None:
        return relax.Call(call.op, [_unbroadcast(graph, arg) for arg in call.args], call.attrs)
    return expr
