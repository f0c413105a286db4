"""Moves work to compile time, by folding scales and shifts into weights and by merging reshapes and transposes."""

import math

import numpy as np
from tvm import relax

from tuner.models.passes.graph import (
    CONVOLUTIONS,
    Array,
    Emit,
    Expr,
    Graph,
    array_of,
    axes_of,
    both_ways,
    compacted,
    constant,
    dtype_of,
    is_constant,
    name_of,
    reshaped,
    scalar_of,
    shape_of,
)

RESHAPES = ("reshape", "squeeze", "expand_dims", "flatten")
_ELEMENTWISE = ("add", "multiply", "clip", "nn.relu", "nn.gelu", "nn.silu")


def rearrangements(graph: Graph, var: Expr, _emit: Emit) -> Expr:
    """Merge consecutive reshapes or transposes, apply them to constants, and drop those that move no data."""
    call = graph.calls[var]
    if name_of(call) in RESHAPES:
        source, inner = call.args[0], graph.call(call.args[0], *RESHAPES)
        if inner is not None or is_constant(source) or name_of(call) != "reshape" or shape_of(source) == shape_of(var):
            return reshaped(source if inner is None else inner.args[0], shape_of(var))
    elif name_of(call) == "permute_dims":
        source, axes = call.args[0], axes_of(call)
        moved = [axis for axis in axes if shape_of(source)[axis] > 1]
        if moved == sorted(moved):
            return reshaped(source, shape_of(var))
        if is_constant(source):
            return constant(array_of(source).transpose(axes))
        if (inner := graph.call(source, "permute_dims")) is not None:
            return relax.op.permute_dims(inner.args[0], [axes_of(inner)[axis] for axis in axes])
    elif name_of(call) == "shape_to_tensor" and call.args[0].ty.values is not None:  # TVM would make it on the host.
        return constant(np.array([int(size) for size in call.args[0].ty.values], np.int64))
    elif name_of(call) == "nn.softmax" and int(call.attrs.axis) in (-1, var.ty.ndim - 1):
        # Converting an old operator set puts a reshape before each softmax, which would hide the mask from it.
        inner = graph.private(call.args[0], "reshape")
        if inner is not None and shape_of(inner.args[0])[-1:] == shape_of(var)[-1:]:
            return relax.op.reshape(relax.op.nn.softmax(inner.args[0]), shape_of(var))
    return None


def late_permutations(graph: Graph, var: Expr, _emit: Emit) -> Expr:
    """Move a transpose after the element-wise operator or the reshape that reads it.

    The operator may then join an epilogue, and the transpose may meet its inverse and cancel.
    """
    if (reshape := graph.call(var, "reshape")) is not None:
        permutation = graph.private(reshape.args[0], "permute_dims")
        return None if permutation is None else _reshaped_first(permutation, shape_of(var))
    call = graph.call(var, *_ELEMENTWISE)
    moving = [] if call is None else [arg for arg in call.args if graph.private(arg, "permute_dims") is not None]
    if not moving or shape_of(moving[0]) != shape_of(var):
        return None
    axes, args = axes_of(graph.calls[moving[0]]), []
    for arg in call.args:
        permutation = graph.call(arg, "permute_dims")
        if permutation is not None and axes_of(permutation) == axes:
            args.append(permutation.args[0])
        elif is_constant(arg):
            values = array_of(arg)
            args.append(constant(values[(None,) * (len(axes) - values.ndim)].transpose(np.argsort(axes))))
        elif not dtype_of(arg):  # A clip's bounds are not tensors.
            args.append(arg)
        else:
            return None
    return relax.op.permute_dims(relax.Call(call.op, args, call.attrs), axes)


def _reshaped_first(permutation: Expr, shape: tuple[int, ...]) -> Expr:
    """Return a transpose's result in a new shape, as a transpose of its reshaped source.

    That is possible if the axes that merge lie side by side in the source, as when an image's pixels become tokens.
    """
    source = permutation.args[0]
    try:  # The array is never read or written, so it takes no memory.
        view = np.empty(shape_of(source), np.uint8).transpose(axes_of(permutation)).reshape(shape, copy=False)
    except ValueError:
        return None
    stored = iter(sorted((axis for axis, size in enumerate(shape) if size > 1), key=lambda axis: -view.strides[axis]))
    order = [next(stored) if size > 1 else axis for axis, size in enumerate(shape)]
    return relax.op.permute_dims(relax.op.reshape(source, [shape[axis] for axis in order]), np.argsort(order).tolist())


def broadcast_constants(graph: Graph, var: Expr, _emit: Emit) -> Expr:
    """Shrink a constant operand that is the same along an axis, as when a lookup was folded for every sample."""
    call = graph.call(var, "add", "multiply")
    for x, other in both_ways(call):
        if is_constant(other) and shape_of(x) == shape_of(var):
            values = compacted(array_of(other))
            if 1 < values.size < math.prod(shape_of(other)):
                return relax.Call(call.op, [x, constant(values)])
    return None


def affine(graph: Graph, var: Expr, _emit: Emit) -> Expr:
    """Fold a multiplication by a constant into the weights before it, and merge additions of constants.

    This turns a batch norm into a convolution's weights and bias, and attention's scale into part of a projection.
    """
    if "float" not in dtype_of(var):
        return None
    quotient = graph.call(var, "divide")
    if (
        quotient is not None
        and (divisor := scalar_of(quotient.args[1]))
        and shape_of(quotient.args[0]) == shape_of(var)
    ):
        return _scaled(graph, quotient.args[0], np.array(1 / divisor, np.float32))
    for x, other in both_ways(graph.call(var, "multiply", "add")):
        if not is_constant(other) or shape_of(x) != shape_of(var):
            continue
        if (norm := graph.private(x, "nn.group_norm")) is not None:
            return _into_group_norm(norm, graph.calls[var], array_of(other))
        if name_of(graph.calls[var]) == "multiply":
            return _scaled(graph, x, array_of(other).astype(np.float32))
        for inner, first in both_ways(graph.private(x, "add")):
            if is_constant(first) and _shape(first) == _shape(other):
                return relax.op.add(inner, constant(array_of(first) + array_of(other), dtype_of(var)))
    return None


def _into_group_norm(norm: Expr, call: Expr, values: Array) -> Expr:
    """Return a group norm that includes the multiplication or addition after it, if that is one for each channel."""
    (x, gamma, beta), axis = norm.args, int(norm.attrs.channel_axis)
    sizes = (1,) * (x.ty.ndim - values.ndim) + values.shape
    if not (is_constant(gamma) and is_constant(beta)) or sizes[axis] != values.size:
        return None
    if name_of(call) == "multiply":
        gamma, beta = (constant(array_of(each) * values.reshape(-1)) for each in (gamma, beta))
    else:
        beta = constant(array_of(beta) + values.reshape(-1))
    return relax.Call(norm.op, [x, gamma, beta], norm.attrs)


def _shape(expr: Expr) -> tuple[int, ...]:
    """Return the shape without its leading ones, which broadcasting supplies."""
    shape = shape_of(expr)
    return shape[next((axis for axis, size in enumerate(shape) if size > 1), len(shape)) :]


def _scaled(graph: Graph, x: Expr, factor: Array) -> Expr:
    """Return `x * factor` with the factor folded into the weights that produce `x`, or None if that is impossible."""
    call = graph.private(x, "add", *CONVOLUTIONS, "matmul", "reshape", "permute_dims")
    if call is None or not np.isfinite(factor).all():
        return None
    name, rank, args = name_of(call), x.ty.ndim, list(call.args)
    varying = [axis for axis, size in enumerate(factor.shape, rank - factor.ndim) if size > 1]

    def times(weights: Expr, by: Array) -> Expr:
        return constant(array_of(weights).astype(np.float32) * by, dtype_of(weights))

    if name == "add":
        for inner, shift in both_ways(call):
            if is_constant(shift) and shape_of(inner) == shape_of(x):
                scaled = _scaled(graph, inner, factor)
                return None if scaled is None else relax.op.add(scaled, times(shift, factor))
        return None
    if name in CONVOLUTIONS:
        if not is_constant(args[1]) or varying not in ([], [1]) or call.attrs.data_layout[1] != "C":
            return None
        args[1] = times(args[1], _for_each_filter(call, factor))
    elif name == "matmul" and is_constant(args[1]) and args[1].ty.ndim > 1 and varying in ([], [rank - 1]):
        args[1] = times(args[1], factor.reshape(-1))
    elif varying or (scaled := _scaled(graph, args[0], factor.reshape(()))) is None:
        return None
    else:
        args[0] = scaled
    return relax.Call(call.op, args, call.attrs)


def _for_each_filter(convolution: Expr, factor: Array) -> Array:
    """Arrange a factor for each output channel so that it multiplies a channels-first convolution's weights."""
    first, second, *taps = shape_of(convolution.args[1])
    if factor.size == 1 or not name_of(convolution).endswith("transpose"):
        return factor.reshape(-1, 1, *[1] * len(taps))
    groups = int(convolution.attrs.groups)  # Its weights have a row for each input, and a group's outputs across.
    return factor.reshape(groups, second, *[1] * len(taps)).repeat(first // groups, axis=0)
