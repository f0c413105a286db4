"""Translations of reductions and normalisations."""

import math

import numpy as np
from tvm.relax import op

from tuner.models.onnx.operators.node import Node, like, translation
from tuner.models.passes.graph import Expr, array_of, cast, constant, dtype_of, is_constant, reshaped, shape_of

_REDUCERS = {"ReduceMax": op.max, "ReduceMin": op.min, "ReduceProd": op.prod, "ReduceMean": op.mean}
_REDUCERS |= {"GlobalAveragePool": op.mean, "GlobalMaxPool": op.max}
_SUMS = ("ReduceSum", "ReduceSumSquare", "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp")


def _widened(node: Node, x: Expr) -> Expr:
    return node.emit(cast(x, "float32")) if dtype_of(x).endswith("float16") else x


@translation(*_REDUCERS, *_SUMS)
def _reduce(node: Node) -> Expr:
    x, name = node.inputs[0], node.operator
    sizes, given = shape_of(x), node.known(1, "axes")
    axes = list(node.attribute("axes", ()) if given is None else given.ravel().tolist())
    if name.startswith("Global"):
        axes = list(range(2, len(sizes)))
    elif not axes and not node.attribute("noop_with_empty_axes"):
        axes = list(range(len(sizes)))
    axes = sorted({axis % len(sizes) for axis in axes if sizes[axis] != 1})

    def reduce(values: Expr) -> Expr:
        return _REDUCERS.get(name, op.sum)(values, axes, keepdims=True) if axes else values

    if node.dtype == "bool":
        x = node.emit(cast(x, "uint8"))
    elif name in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp"):
        x = _widened(node, x) if "float" in node.dtype else node.emit(cast(x, "float64"))
    if name == "ReduceLogSumExp" and axes:
        peak = node.emit(op.max(x, axes, keepdims=True))
        peak = node.emit(op.where(op.isinf(peak), like(0, x), peak))
        result = op.add(op.log(reduce(op.exp(op.subtract(x, peak)))), peak)
    elif name in ("ReduceSumSquare", "ReduceL2"):
        result = reduce(op.multiply(x, x))
        result = op.sqrt(result) if name == "ReduceL2" else result
    else:
        result = reduce(op.abs(x) if name == "ReduceL1" else x)
        result = op.log(result) if name == "ReduceLogSum" else result
    return reshaped(node.emit(cast(node.emit(result), node.dtype)), node.shape)


@translation("ArgMax", "ArgMin")
def _position_of_extreme(node: Node) -> Expr:
    x = node.inputs[0]
    axis = node.attribute("axis", 0) % x.ty.ndim
    size, last = shape_of(x)[axis], node.attribute("select_last_index")
    if size == 1:
        return constant(np.zeros(node.shape, np.int64))
    found = (op.argmax if node.operator == "ArgMax" else op.argmin)(op.flip(x, axis) if last else x, axis)
    found = op.reshape(op.astype(found, "int64"), node.shape)
    return op.subtract(constant(np.array(size - 1)), found) if last else found


@translation("LpNormalization")
def _lp_normalization(node: Node) -> Expr:
    x, axis = _widened(node, node.inputs[0]), node.attribute("axis", -1)
    if node.attribute("p", 2) == 1:
        norm = node.emit(op.sum(op.abs(x), axis, keepdims=True))
    else:
        norm = node.emit(op.sqrt(op.sum(op.multiply(x, x), axis, keepdims=True)))
    return cast(node.emit(op.where(op.equal(norm, like(0, x)), like(0, x), op.divide(x, norm))), node.dtype)


@translation("BatchNormalization")
def _batch_norm(node: Node) -> Expr:
    """Write it as a multiplication and an addition, which fold into the layer before."""
    if node.attribute("training_mode"):
        raise node.refuse("training_mode")
    x, epsilon = node.inputs[0], node.attribute("epsilon", 1e-5)
    shape = (1, -1) + (1,) * (x.ty.ndim - 2)
    if all(map(is_constant, node.inputs[1:5])):
        gamma, beta, mean, variance = (array_of(part).astype(np.float64).reshape(shape) for part in node.inputs[1:5])
        scale = gamma / np.sqrt(variance + epsilon)
        return op.add(op.multiply(x, like(scale, x)), like(beta - mean * scale, x))
    gamma, beta, mean, variance = (op.reshape(cast(part, node.dtype), shape) for part in node.inputs[1:5])
    unit = op.divide(op.subtract(x, mean), op.sqrt(op.add(variance, like(epsilon, x))))
    return op.add(op.multiply(unit, gamma), beta)


def _standardise(node: Node, rows: Expr, scale: Expr = None, bias: Expr = None) -> Expr:
    """Apply a layer norm, or an RMS norm, to the last axis, which is the form that tuned kernels serve."""
    size, epsilon = shape_of(rows)[-1], node.attribute("epsilon", 1e-5)
    scale = like(np.ones(size), rows) if scale is None else reshaped(scale, (size,))
    if node.operator == "RMSNormalization":
        return op.nn.rms_norm(rows, scale, -1, epsilon)
    bias = like(np.zeros(size), rows) if bias is None else reshaped(bias, (size,))
    return op.nn.layer_norm(rows, scale, bias, -1, epsilon)


@translation("LayerNormalization", "RMSNormalization")
def _layer_norm(node: Node) -> Expr:
    x, scale, bias = node.emit(cast(node.inputs[0], node.dtype)), node.inputs[1], node.input(2)
    axis = node.attribute("axis", -1) % x.ty.ndim
    outer, inner = node.shape[:axis], node.shape[axis:]
    rows = node.emit(reshaped(x, (*outer, math.prod(inner))))
    if all(part is None or shape_of(part) == inner for part in (scale, bias)):
        result = reshaped(node.emit(_standardise(node, rows, scale, bias)), node.shape)
    else:
        result = op.multiply(op.reshape(_standardise(node, rows), node.shape), scale)
        result = result if bias is None else op.add(result, bias)
    if not node.uses_output(1) and not node.uses_output(2):
        return result
    wide, kept = node.emit(cast(rows, "float32")), outer + (1,) * len(inner)
    mean = node.emit(op.mean(wide, -1, keepdims=True))
    centred = node.emit(op.subtract(wide, mean))
    variance = op.mean(op.multiply(centred, centred), -1)
    inverse = op.rsqrt(op.add(variance, like(node.attribute("epsilon", 1e-5), wide)))
    return [result, op.reshape(mean, kept), op.reshape(inverse, kept)]


@translation("InstanceNormalization", "GroupNormalization")
def _group_norm(node: Node) -> Expr:
    """The standard's function body subtracts two squares, which loses the variance when the mean is large."""
    x, scale, bias = (_widened(node, each) for each in node.inputs)  # Relax's operator does not take bfloat16.
    x, channels = node.emit(reshaped(x, node.shape + (1,) * (3 - len(node.shape)))), node.shape[1]
    scale, bias = (  # Before operator set 21 they were given for each group.
        part if shape_of(part) == (channels,) else op.repeat(part, channels // shape_of(part)[0])
        for part in (scale, bias)
    )
    groups, epsilon = node.attribute("num_groups", channels), node.attribute("epsilon", 1e-5)
    result = node.emit(op.nn.group_norm(x, scale, bias, groups, 1, [*range(2, x.ty.ndim)], epsilon))
    return reshaped(node.emit(cast(result, node.dtype)), node.shape)


@translation("MeanVarianceNormalization")
def _mean_variance_norm(node: Node) -> Expr:
    x, axes = _widened(node, node.inputs[0]), list(node.attribute("axes", (0, 2, 3))) or None
    centred = node.emit(op.subtract(x, op.mean(x, axes, keepdims=True)))
    deviation = op.sqrt(op.mean(op.multiply(centred, centred), axes, keepdims=True))
    return cast(node.emit(op.divide(centred, op.add(deviation, like(node.attribute("epsilon", 1e-9), x)))), node.dtype)
