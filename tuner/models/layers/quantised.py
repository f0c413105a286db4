"""Finds the matmuls with constant, quantised weights: `scaled_matmul` if the other operand is quantised too."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from tvm.relax import op

from tuner.models.layers.candidate import Candidate, Operand, given
from tuner.models.layers.epilogues import epilogues
from tuner.models.passes.graph import (
    Expr,
    Graph,
    array_of,
    both_ways,
    constant,
    dtype_of,
    is_constant,
    scalar_of,
    shape_of,
)
from tuner.models.passes.quantised import UNSIGNED_OFFSET, Weights, dequantised, signed
from tuner.ops.dequant_matmul import DEFAULT_ZEROS

_SCALED = {"op": "scaled_matmul", "operands": "int8", "scaling": "row"}


class _Product(NamedTuple):
    """A kernel's work before the epilogue that the graph gives it."""

    fields: dict[str, Any]
    operands: tuple[Operand, ...]
    covered: tuple[Expr, ...]
    correction: tuple[str, Operand] | None = None
    """What the zero points add to the scaled product, as a `bias` or a `residual` in float32."""


def candidates(graph: Graph, var: Expr, taken: set[Expr]) -> Iterator[Candidate]:
    """Yield the ways to compute a quantised product, the most fused first."""
    call = graph.call(var, "matmul")
    if call is None or call.args[1].ty.ndim != 2:
        return
    (k, n), weights = shape_of(call.args[1]), Weights.read(graph, call.args[1])
    sizes = {"m": math.prod(shape_of(var)) // n, "n": n, "k": k, "constant_weights": True}
    if weights is None:
        product = _of_integers(graph, var)
    else:
        product = _of_dequantised_pair(graph, var, weights, sizes["m"]) or _of_narrow_weights(graph, var, weights)
    if product is None or taken.intersection(product.covered):
        return
    dtype = dtype_of(product.covered[-1])
    for steps, addends, covered in reversed(list(epilogues(graph, product.covered[-1], -1, taken))):
        if product.correction:
            name, correction = product.correction
            if name in steps[1:]:
                continue
            steps, addends = (
                (name, *steps[name in steps :]),
                addends | {name: _sum(correction, addends.get(name), dtype)},
            )
        extra = tuple(addends[step] for step in ("bias", "residual") if step in addends)
        fields = product.fields | sizes | {"dtype": dtype, "epilogue": steps}
        yield Candidate(fields, product.operands + extra, product.covered + covered[1:])


def _sum(correction: Operand, addend: Operand | None, dtype: str) -> Operand:
    if addend is None:
        return lambda: op.astype(correction(), dtype)
    return lambda: op.astype(op.add(correction(), op.astype(addend(), "float32")), dtype)


def _of_integers(graph: Graph, var: Expr) -> _Product | None:
    """Match `float(a @ b + correction) * scale`, which is how `MatMulInteger` is used."""
    (a, b), shape, covered, correction = graph.calls[var].args, shape_of(var), [var], None
    if not (is_constant(b) and dtype_of(a) == dtype_of(b) == "int8"):
        return None
    if (addition := graph.call(graph.next(var), "add")) is not None:
        correction = next(other for own, other in both_ways(addition) if own.same_as(var))
        covered.append(graph.next(var))
    covered.append(real := graph.next(covered[-1]))
    if graph.call(real, "astype") is None or dtype_of(real) != "float32":
        return None
    covered.append(scaled := graph.next(real))
    scale = next((other for own, other in both_ways(graph.call(scaled, "multiply")) if own.same_as(real)), None)
    if scale is None or shape_of(scaled) != shape or (factors := _row_and_column_factors(graph, scale)) is None:
        return None
    rows, columns = factors
    operands = (
        given(a),
        lambda: constant(array_of(b).T),
        lambda: op.broadcast_to(rows, (*shape[:-1], 1)),
        lambda: constant(np.broadcast_to(array_of(columns).reshape(-1), shape[-1:])),
    )
    if correction is None:
        return _Product(_SCALED, operands, tuple(covered))
    is_bias = _is_same_for_all_rows(correction) and _is_same_for_all_rows(scale)
    whole = (*[1] * (len(shape) - 1), shape[-1]) if is_bias else shape
    addend = given(op.broadcast_to(op.multiply(op.astype(correction, "float32"), scale), whole))
    return _Product(_SCALED, operands, tuple(covered), ("bias" if is_bias else "residual", addend))


def _row_and_column_factors(graph: Graph, scale: Expr) -> tuple[Expr, Expr] | None:
    """Split a scale into a factor for each row and a constant factor for each column."""
    one = constant(np.ones((), np.float32))
    for rows, columns in (*both_ways(graph.call(scale, "multiply")), (one, scale), (scale, one)):
        if shape_of(rows)[-1:] in ((), (1,)) and is_constant(columns) and _is_same_for_all_rows(columns):
            return rows, columns
    return None


def _is_same_for_all_rows(expr: Expr) -> bool:
    return math.prod(shape_of(expr)[:-1]) == 1


def _of_dequantised_pair(graph: Graph, var: Expr, weights: Weights, m: int) -> _Product | None:
    """Match an activation with one scale and zero point, times weights with a scale for each column and no zeros."""
    found, groups = dequantised(graph, graph.calls[var].args[0]), shape_of(weights.stored)[1]
    if found is None or groups > 1 or weights.is_int4 or array_of(weights.zero).any():
        return None
    a, zero, scale = found[0], scalar_of(found[1]), scalar_of(found[2])
    if zero is None or scale is None:
        return None
    zero -= UNSIGNED_OFFSET * (dtype_of(a) == "uint8")
    column_scales = weights.table(weights.scale)[:, 0]
    operands = (
        lambda: signed(a, graph.calls.get),
        given(weights.stored),
        lambda: constant(np.full(m, scale, np.float32)),
        lambda: constant(column_scales),
    )

    def correction() -> Expr:
        return constant(-zero * scale * column_scales * array_of(weights.stored).sum((1, 2)), "float32")

    return _Product(_SCALED, operands, (var,), ("bias", correction) if zero else None)


def _of_narrow_weights(graph: Graph, var: Expr, weights: Weights) -> _Product:
    (n, _, group_size), dtype = shape_of(weights.stored), dtype_of(var)
    bits = 4 if weights.is_int4 else 8
    has_zeros = bool((array_of(weights.zero) != DEFAULT_ZEROS[bits]).any())

    def packed() -> Expr:
        stored = array_of(weights.stored).reshape(n, -1)
        return constant(stored[:, 0::2] | stored[:, 1::2] << 4 if bits == 4 else stored)

    def table(values: Expr) -> Operand:
        return lambda: constant(weights.table(values), dtype)

    fields = {"op": "dequant_matmul", "weights": f"int{bits}", "group_size": group_size, "zero_points": has_zeros}
    operands = (given(graph.calls[var].args[0]), packed, table(weights.scale), *[table(weights.zero)] * has_zeros)
    return _Product(fields, operands, (var,))
