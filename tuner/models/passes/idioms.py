"""Recognises the operators that exporters spell out: GELU, SiLU and the norms."""

import math

import numpy as np
from tvm import relax

from tuner.models.passes.graph import (
    Emit,
    Expr,
    Graph,
    array_of,
    both_ways,
    cast,
    constant,
    dtype_of,
    is_constant,
    scalar_of,
    shape_of,
)


def activations(graph: Graph, var: Expr, _emit: Emit) -> Expr:
    """Replace a spelt-out SiLU or GELU with the operator."""
    if graph.call(var, "multiply", "divide") is None or "float" not in dtype_of(var):
        return None
    scale, factors = _factors(graph, var, top=True)
    for x, gate in (factors, factors[::-1]) if len(factors) == 2 else ():
        if shape_of(x) != shape_of(var):
            continue
        sigmoid = graph.call(gate, "sigmoid")
        if scale == 1 and sigmoid is not None and sigmoid.args[0].same_as(x):
            return relax.op.nn.silu(x)
        for one, term in both_ways(graph.call(gate, "add")):
            if scale == 0.5 and scalar_of(one) == 1 and (erf := graph.call(term, "erf")) is not None:
                slope, inner = _factors(graph, erf.args[0])
                if len(inner) == 1 and inner[0].same_as(x) and math.isclose(slope, math.sqrt(0.5), rel_tol=5e-4):
                    return relax.op.nn.gelu(x)
    return None


def _factors(graph: Graph, expr: Expr, *, top: bool = False) -> tuple[float, list[Expr]]:
    """Split a chain of multiplications into one constant and the list of its other factors."""
    if (number := scalar_of(expr)) is not None:
        return number, []
    find = graph.call if top else graph.private
    if (product := find(expr, "multiply")) is not None:
        (left, some), (right, others) = (_factors(graph, operand) for operand in product.args)
        return left * right, some + others
    if (quotient := find(expr, "divide")) is not None and (divisor := scalar_of(quotient.args[1])):
        scale, factors = _factors(graph, quotient.args[0])
        return scale / divisor, factors
    return 1.0, [expr]


def norms(graph: Graph, var: Expr, _emit: Emit) -> Expr:
    """Replace a spelt-out RMS norm or layer norm with the operator.

    A layer norm is found in two steps, because it is the RMS norm of centred rows plus a bias.
    """
    for unit, gamma in both_ways(graph.call(var, "multiply")):
        if shape_of(gamma) == shape_of(unit)[-1:] and (found := _over_rms(graph, unit)) is not None:
            return relax.op.nn.rms_norm(found[0], gamma, -1, found[1])
    for scaled, beta in both_ways(graph.call(var, "add")):
        norm = graph.call(scaled, "nn.rms_norm")
        if norm is None or not shape_of(beta) == shape_of(norm.args[1]) == shape_of(var)[-1:]:
            continue
        centred = graph.call(norm.args[0], "subtract")
        if centred is not None and is_last_axis(norm, norm.attrs.axes):
            x = _row_mean_of(graph, centred.args[1])
            if x is not None and x.same_as(centred.args[0]):
                return relax.op.nn.layer_norm(x, norm.args[1], beta, -1, norm.attrs.epsilon)
    return None


def unscaled_norms(graph: Graph, var: Expr, _emit: Emit) -> Expr:
    """Replace an RMS norm that has no scale, which `norms` leaves, with the operator and a scale of ones."""
    found = _over_rms(graph, var)
    if found is None or shape_of(found[0]) != shape_of(var):
        return None
    return relax.op.nn.rms_norm(found[0], constant(np.ones(shape_of(var)[-1]), dtype_of(var)), -1, found[1])


def group_norms(graph: Graph, var: Expr, emit: Emit) -> Expr:
    """Replace an instance norm of reshaped groups with a group norm, which can have its channels last."""
    if (reshape := graph.call(var, "reshape")) is None:
        return None
    norm = graph.private(_uncast(graph, reshape.args[0]), "nn.group_norm")
    if norm is None or not all(map(is_constant, norm.args[1:])):
        return None
    rows = graph.call(_uncast(graph, norm.args[0]), "reshape")
    if rows is None or shape_of(rows.args[0]) != shape_of(var):
        return None
    (batch, groups, *_), shape = shape_of(rows), shape_of(var)
    if len(shape) < 3 or shape[0] != batch or shape[1] % groups or int(norm.attrs.num_groups) != groups:
        return None
    gamma, beta = (constant(array_of(each).repeat(shape[1] // groups)) for each in norm.args[1:])
    x, axes = cast(rows.args[0], dtype_of(gamma)), [*range(2, len(shape))]
    return cast(emit(relax.op.nn.group_norm(x, gamma, beta, groups, 1, axes, norm.attrs.epsilon)), dtype_of(var))


def _uncast(graph: Graph, expr: Expr) -> Expr:
    """Return the floating-point value that the expression is a cast of, or else the expression itself."""
    call = graph.private(expr, "astype")
    is_between_floats = call is not None and all("float" in dtype_of(each) for each in (expr, call.args[0]))
    return call.args[0] if is_between_floats else expr


def is_last_axis(call: Expr, axes: Expr) -> bool:
    return axes is not None and [int(axis) for axis in axes] in ([-1], [call.args[0].ty.ndim - 1])


def _over_rms(graph: Graph, expr: Expr) -> tuple[Expr, float] | None:
    """Return x and eps if the expression is x / sqrt(mean(x²) + eps), and None otherwise."""
    candidates = []
    if (quotient := graph.call(expr, "divide")) is not None:
        candidates.append((quotient.args[0], graph.call(quotient.args[1], "sqrt")))
    for x, factor in both_ways(graph.call(expr, "multiply")):
        inverse = graph.call(factor, "divide")
        is_inverse = inverse is not None and scalar_of(inverse.args[0]) == 1
        candidates.append((x, graph.call(inverse.args[1], "sqrt") if is_inverse else graph.call(factor, "rsqrt")))
    for x, root in candidates:
        for mean, small in both_ways(None if root is None else graph.call(root.args[0], "add")):
            square, eps = graph.call(_row_mean_of(graph, mean), "power", "multiply"), scalar_of(small)
            if square is None or eps is None or not square.args[0].same_as(x):
                continue
            if scalar_of(square.args[1]) == 2 if square.op.name == "relax.power" else square.args[1].same_as(x):
                return x, eps
    return None


def _row_mean_of(graph: Graph, expr: Expr) -> Expr:
    mean = graph.call(expr, "mean")
    return mean.args[0] if mean is not None and mean.attrs.keepdims and is_last_axis(mean, mean.attrs.axis) else None
