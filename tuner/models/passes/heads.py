"""Joins attention's query, key and value projections into one matmul, and one pass that splits out their heads.

This replaces six kernels. On a GPU each of them is so short that launching it takes most of its time.
"""

from typing import Any, NamedTuple

import numpy as np
from tvm import relax

from tuner.models.passes.graph import (
    Emit,
    Expr,
    Graph,
    array_of,
    axes_of,
    both_ways,
    constant,
    is_constant,
    rewrite,
    shape_of,
)

_HEADS_FIRST = [0, 2, 1, 3]
_HEADS_FIRST_TRANSPOSED = [0, 2, 3, 1]


class _Projection(NamedTuple):
    """The parts of `permute(reshape(x @ weights + bias))`, where the reshape gives [batch, tokens, heads, size]."""

    x: Expr
    weights: Expr
    bias: Expr
    shape: tuple[int, ...]
    transposed: bool


def join_projections(module: Any) -> Any:
    joined: dict[Expr, Expr] = {}

    def rule(graph: Graph, var: Expr, emit: Emit) -> Expr:
        if var not in joined and (first := _projection(graph, var)) is not None:
            found = {other: _projection(graph, other) for other in graph.calls}
            group = {other: p for other, p in found.items() if p and p.x.same_as(first.x) and p.shape == first.shape}
            if len(group) > 1:
                heads = emit(_join(list(group.values())))
                for place, (other, projection) in enumerate(group.items()):
                    part = relax.op.reshape(relax.TupleGetItem(heads, place), _by_head(first.shape))
                    joined[other] = relax.op.permute_dims(part, [0, 1, 3, 2]) if projection.transposed else part
        return joined.get(var)

    return rewrite(module, rule)


def _by_head(shape: tuple[int, ...]) -> list[int]:
    return [shape[axis] for axis in _HEADS_FIRST]


def _projection(graph: Graph, var: Expr) -> _Projection | None:
    permutation = graph.call(var, "permute_dims")
    if permutation is None or axes_of(permutation) not in (_HEADS_FIRST, _HEADS_FIRST_TRANSPOSED):
        return None
    if (reshape := graph.private(permutation.args[0], "reshape")) is None:
        return None
    shape, transposed = shape_of(reshape), axes_of(permutation) == _HEADS_FIRST_TRANSPOSED
    columns = shape[2] * shape[3]
    for source, bias in (*both_ways(graph.private(reshape.args[0], "add")), (reshape.args[0], None)):
        product = graph.private(source, "matmul")
        if product is None or not is_constant(product.args[1]) or shape_of(product.args[1])[1:] != (columns,):
            continue
        if bias is None or (is_constant(bias) and shape_of(bias) == (columns,)):
            return _Projection(product.args[0], product.args[1], bias, shape, transposed)
    return None


def _join(projections: list[_Projection]) -> Expr:
    """Compute the projections with one matmul, and return a tuple that holds each one's heads."""
    x, count, shape = projections[0].x, len(projections), projections[0].shape
    weights = np.concatenate([array_of(p.weights) for p in projections], axis=1)
    product = relax.op.matmul(x, constant(weights))
    if any(p.bias is not None for p in projections):
        zeros = np.zeros(shape[2] * shape[3], weights.dtype)
        biases = [zeros if p.bias is None else array_of(p.bias) for p in projections]
        product = relax.op.add(product, constant(np.concatenate(biases)))
    stacked = relax.op.reshape(product, (*shape[:2], count, *shape[2:]))
    return relax.op.split(relax.op.permute_dims(stacked, [2, 0, 3, 1, 4]), count)
