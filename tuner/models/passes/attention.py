"""Recognises attention in the operators that exporters spell it with, and makes it one operator.

The operator is Relax's `nn.attention`, whose tensors are `[batch, length, heads, size]`. As in warmtune's own, the keys
may have fewer heads than the queries, and a query that sees no key gives zeros.
"""

import math
from typing import NamedTuple

import numpy as np
from tvm import tirx
from tvm.relax import op

from tuner.models.passes import masks
from tuner.models.passes.graph import (
    Emit,
    Expr,
    Graph,
    both_ways,
    cast,
    constant,
    dtype_of,
    is_constant,
    name_of,
    scalar_of,
    shape_of,
)
from tuner.models.passes.idioms import is_last_axis
from tuner.models.passes.tracing import View, trace, unscaled
from tuner.ops.attention import MAX_HEAD_DIM, SCALES

ATTENTION = ("nn.attention", "nn.attention_bias")
CAUSAL = "LastQuerySeesLastKey"
"""The `causal_mask` that has the meaning of warmtune's `causal` and `window`, which TVM's own values do not."""
_BSHD = [0, 2, 1, 3]


class _Scores(NamedTuple):
    """The operand of a softmax, as `scale * product + sum(addends)`."""

    product: Expr
    scale: float
    addends: tuple[masks.Addend, ...]


def fuse_attention(graph: Graph, var: Expr, emit: Emit) -> Expr:
    """Replace `softmax(q @ k * scale + masks) @ v` with the operator."""
    second = graph.call(var, "matmul")
    if second is None or dtype_of(var) not in ("float32", "float16", "bfloat16"):
        return None
    softmax, guarded_mask = _softmax_of(graph, second.args[0])
    scores = None if softmax is None else _scores_of(graph, softmax.args[0], emit)
    if scores is None or min(arg.ty.ndim for arg in (*scores.product.args, *second.args)) < 2:
        return None
    if not masks.can_be_added(scores.addends):
        return None
    *lead, q_len, kv_len = shape_of(softmax)
    size = shape_of(var)[-1]
    if (
        size != shape_of(scores.product.args[0])[-1]
        or size > MAX_HEAD_DIM
        or math.prod(lead) != math.prod(shape_of(var)[:-2])
    ):
        return None
    if guarded_mask is not None and [each.values.same_as(guarded_mask) for each in scores.addends] != [True]:
        return None
    if scores.product.ty.ndim == 4:  # A mask may have needed more axes than the queries have.
        lead = list(shape_of(scores.product)[:2])
    batch = lead[0] if len(lead) > 1 else 1
    heads = (batch, math.prod(lead) // batch)
    operands = [
        _Operand(graph, scores.product, 0, heads, _BSHD),
        _Operand(graph, scores.product, 1, heads, [0, 3, 1, 2]),
        _Operand(graph, second, 1, heads, _BSHD),
    ]
    group = math.gcd(operands[1].repeats(), operands[2].repeats())
    for operand in operands[1:]:
        operand.drop_repeats(group)
    (q, q_scale), (k, k_scale), (v, v_scale) = _joint(operands, emit) or (operand.tensor() for operand in operands)
    if not SCALES[0] <= (scale := scores.scale * q_scale * k_scale) <= SCALES[1]:
        return None
    mask = masks.combine(graph, scores.addends, (*heads, q_len, kv_len), emit)
    q, k, v = (cast(emit(each), dtype_of(var)) for each in (q, k, v))
    window = None if mask.window is None else tirx.IntImm("int32", mask.window)
    fused = op.nn.attention(
        q, k, v, mask.values, tirx.FloatImm("float32", scale), CAUSAL if mask.causal else None, window
    )
    result = op.reshape(op.permute_dims(fused, _BSHD), shape_of(var))
    return result if v_scale == 1 else op.multiply(result, constant(np.array(v_scale), dtype_of(var)))


def _same_rows(graph: Graph, expr: Expr) -> Expr:
    """Return what the expression is a cast or a reshape of, if it is one that leaves the last two axes alone."""
    call = graph.private(expr, "reshape", "astype")
    if call is None or "float" not in dtype_of(call.args[0]) or shape_of(call.args[0])[-2:] != shape_of(expr)[-2:]:
        return None
    return call.args[0]


def _softmax_of(graph: Graph, weights: Expr) -> tuple[Expr, Expr]:
    """Return the softmax that gives the weights, behind any guard that zeroes the rows which see no key.

    One kind of guard tests the softmax for NaN. The other tests a mask for rows of -inf, and that mask is returned too.
    """
    while (inner := _same_rows(graph, weights)) is not None:
        weights = inner
    softmax, guarded_mask = graph.private(weights, "nn.softmax"), None
    if (guard := graph.private(weights, "where")) is not None and scalar_of(guard.args[1]) == 0:
        condition, _, weights = guard.args
        if (test := graph.private(condition, "isnan")) is not None and test.args[0].same_as(weights):
            softmax = graph.call(weights, "nn.softmax") if graph.uses(weights) == 2 else None
        elif (test := graph.call(condition, "equal")) is not None and scalar_of(test.args[1]) == -np.inf:
            peak = graph.call(test.args[0], "max")
            if peak is not None and peak.attrs.keepdims and is_last_axis(peak, peak.attrs.axis):
                softmax, guarded_mask = graph.private(weights, "nn.softmax"), peak.args[0]
    usable = softmax is not None and softmax.ty.ndim > 1 and is_last_axis(softmax, [softmax.attrs.axis])
    return (softmax, guarded_mask) if usable else (None, None)


def _scores_of(graph: Graph, expr: Expr, emit: Emit) -> _Scores | None:
    if graph.uses(expr) != 1 or (call := graph.calls.get(expr)) is None:
        return None
    if name_of(call) == "matmul":
        return _Scores(call, 1.0, ())
    if (inner := _same_rows(graph, expr)) is not None:
        return _scores_of(graph, inner, emit)
    if (scaled := unscaled(graph, expr)) is not None:
        found = _scores_of(graph, scaled[0], emit)
        return None if found is None or found.addends else found._replace(scale=found.scale * scaled[1])
    for scores, values in both_ways(graph.call(expr, "add")):
        if shape_of(scores) == shape_of(expr) and (found := _scores_of(graph, scores, emit)) is not None:
            return found._replace(addends=(*found.addends, masks.Addend(values, shape_of(expr))))
    for fill in masks.fills_in(call):
        if shape_of(fill.scores) == shape_of(expr) and (found := _scores_of(graph, fill.scores, emit)) is not None:
            addends = masks.with_fill(found.addends, fill, emit)
            return None if addends is None else found._replace(addends=addends)
    return None


class _Operand:
    """The queries, keys or values, rearranged as `[batch, length, heads, size]`."""

    def __init__(self, graph: Graph, product: Expr, side: int, heads: tuple[int, int], axes: list[int]) -> None:
        self._given, self._axes, self._group = product.args[side], axes, 1
        matrix = shape_of(self._given)[-2:]
        self._whole, self._by_head = (*shape_of(product)[:-2], *matrix), (*heads, *matrix)
        self.view = trace(graph, self._given).moved(
            lambda places: np.broadcast_to(places, self._whole).reshape(self._by_head).transpose(axes)
        )

    def repeats(self) -> int:
        """Return how many neighbouring heads are copies of one."""
        places = self.view.places
        count = int(np.count_nonzero(places[0, 0, :, 0] == places[0, 0, 0, 0]))
        return count if np.array_equal(places, np.repeat(places[:, :, ::count], count, axis=2)) else 1

    def drop_repeats(self, count: int) -> None:
        self._group, self.view = count, self.view.moved(lambda places: places[:, :, ::count])

    def tensor(self) -> tuple[Expr, float]:
        """Return the tensor, and the scale that was left out of it."""
        if (direct := self.view.as_permutation()) is not None:
            return direct, self.view.scale
        moved = op.permute_dims(op.reshape(op.broadcast_to(self._given, self._whole), self._by_head), self._axes)
        return op.strided_slice(moved, [2], [0], [self._by_head[1]], [self._group]), 1.0


def _joint(operands: list[_Operand], emit: Emit) -> list[tuple[Expr, float]] | None:
    """If q, k and v are the heads of one tensor, return them as its slices, which a kernel can read in place."""
    views = [operand.view for operand in operands]
    if not all(
        view.source.same_as(views[0].source) and view.places.shape[1] == views[0].places.shape[1] for view in views
    ):
        return None
    whole = View(views[0].source, np.concatenate([view.places for view in views], axis=2)).as_permutation()
    if whole is None or is_constant(views[0].source):
        return None
    parts = split_heads(emit(whole), [view.places.shape[2] for view in views])
    return [(part, view.scale) for part, view in zip(parts, views, strict=True)]


def split_heads(joint: Expr, counts: list[int]) -> list[Expr]:
    ends = np.cumsum(counts).tolist()
    return [op.strided_slice(joint, [2], [end - count], [end]) for end, count in zip(ends, counts, strict=True)]


def spell_out_attention(graph: Graph, var: Expr, emit: Emit) -> Expr:
    """Write an attention that has no tuned kernel as plain arithmetic again, in float32."""
    call = graph.call(var, *ATTENTION)
    if call is None:
        return None
    (_, q_len, heads, _), (_, kv_len, kv_heads, _) = shape_of(call.args[0]), shape_of(call.args[1])
    q, k, v, *given = (cast(arg, "float32") for arg in call.args)
    k, v = (op.repeat(each, heads // kv_heads, 2) for each in (k, v))
    scores = op.matmul(op.permute_dims(q, _BSHD), op.permute_dims(k, [0, 2, 3, 1]))
    scores = op.multiply(scores, constant(np.array(call.attrs.scale.value), "float32"))
    if call.attrs.causal_mask:
        window = kv_len if call.attrs.window_size is None else int(call.attrs.window_size)
        given.append(constant(np.where(masks.causal_band(q_len, kv_len, window), 0, -np.inf), "float32"))
    for mask in given:
        scores = op.add(scores, mask)
    scores, zero = emit(scores), constant(np.array(0), "float32")
    sees_nothing = op.min(
        op.astype(op.equal(scores, constant(np.array(-np.inf), "float32")), "float32"), -1, keepdims=True
    )
    weights = op.where(op.greater(sees_nothing, zero), zero, op.nn.softmax(scores))
    return cast(emit(op.permute_dims(op.matmul(weights, op.permute_dims(v, _BSHD)), _BSHD)), dtype_of(var))
