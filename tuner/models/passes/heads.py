"""Joins attention's query, key and value projections into one matmul, whose output the attention reads in place."""

from typing import NamedTuple

import numpy as np
from tvm import relax

from tuner.models.passes.attention import ATTENTION, split_heads
from tuner.models.passes.graph import Array, Emit, Expr, Graph, array_of, both_ways, constant, is_constant, shape_of


class _Projection(NamedTuple):
    """The parts of `reshape(x @ weights + bias)`, where the reshape splits the columns into heads."""

    x: Expr
    weights: Array
    bias: Array


def join_projections(graph: Graph, var: Expr, emit: Emit) -> Expr:
    call = graph.call(var, *ATTENTION)
    found = [] if call is None else [_projection(graph, operand) for operand in call.args[:3]]
    projections = [each for each in found if each and found[0] and each.x.same_as(found[0].x)]
    if len(projections) < 3:
        return None
    (batch, length, _, size), counts = shape_of(var), [shape_of(operand)[2] for operand in call.args[:3]]
    product = relax.op.matmul(
        projections[0].x, constant(np.concatenate([each.weights for each in projections], axis=1))
    )
    if (bias := np.concatenate([each.bias for each in projections])).any():
        product = relax.op.add(product, constant(bias))
    joint = emit(relax.op.reshape(product, (batch, length, sum(counts), size)))
    return relax.Call(call.op, [*split_heads(joint, counts), *call.args[3:]], call.attrs)


def _projection(graph: Graph, operand: Expr) -> _Projection | None:
    if (reshape := graph.private(operand, "reshape")) is None:
        return None
    columns = shape_of(operand)[2] * shape_of(operand)[3]
    for source, bias in (*both_ways(graph.private(reshape.args[0], "add")), (reshape.args[0], None)):
        product = graph.private(source, "matmul")
        if product is None or not is_constant(product.args[1]) or shape_of(product.args[1])[1:] != (columns,):
            continue
        weights = array_of(product.args[1])
        if bias is None or (is_constant(bias) and shape_of(bias) == (columns,)):
            return _Projection(product.args[0], weights, np.zeros_like(weights[0]) if bias is None else array_of(bias))
    return None
