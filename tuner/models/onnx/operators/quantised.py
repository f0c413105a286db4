"""Translations of quantisation, and of quantised products in the forms that `layers/quantised.py` looks for."""

import functools
import math
from typing import Any

import numpy as np
from tvm import relax, te, tirx
from tvm.relax import op

from tuner.models.onnx.operators.node import Node, UnsupportedError, take, translation
from tuner.models.onnx.quantised import summed_axis
from tuner.models.passes.graph import Array, Expr, array_of, cast, constant, dtype_of, is_constant, shape_of
from tuner.models.passes.quantised import UNSIGNED_OFFSET, Weights, signed, unsigned


@translation("QuantizeLinear", "DequantizeLinear")
def _quantize(node: Node) -> Expr:
    x, shape = node.inputs[0], node.shape
    if node.attribute("precision", 1) not in (0, 1):
        raise node.refuse("precision")

    if (axis := summed_axis(node.source)) is not None:
        return _weights_of_matmul(node, axis)

    def spread(parameter: Expr) -> Expr:
        """Broadcast a scale or a zero point, which is given for the tensor, for each slice or for each block."""
        parameter, axis = node.emit(cast(parameter, "float32")), node.attribute("axis", 1) % max(len(shape), 1)
        if block := node.attribute("block_size"):
            return take(parameter, constant(np.arange(shape[axis]) // block), axis)
        return op.reshape(parameter, [-1] + [1] * (len(shape) - axis - 1) if shape else [])

    scale, zero = spread(node.inputs[1]), spread(constant(np.zeros(shape_of(node.inputs[1]))))
    if node.input(2) is not None:
        zero = spread(node.inputs[2])
    if node.operator == "DequantizeLinear":
        return op.astype(op.multiply(op.subtract(cast(x, "float32"), zero), scale), node.dtype)
    if (
        node.dtype in ("int8", "uint8")
        and math.prod(shape_of(node.inputs[1])) == 1
        and not node.attribute("block_size")
    ):
        return _to_bytes(node, x, node.emit(op.reshape(scale, ())), node.emit(op.reshape(zero, ())), node.dtype)
    limits = np.iinfo(node.dtype)
    steps = op.add(op.round(op.divide(cast(x, "float32"), scale)), zero)
    return op.astype(op.clip(steps, float(limits.min), float(limits.max)), node.dtype)


def _to_bytes(node: Node, x: Expr, scale: Expr, zero: Expr, dtype: str) -> Expr:
    """Quantise in one kernel, which a formula could not do. It writes int8, since that is what products read."""
    offset = UNSIGNED_OFFSET * (dtype == "uint8")

    def quantise(x: Any, scale: Any, zero: Any) -> Any:
        def element(*at: Any) -> Any:
            steps = tirx.nearbyint(x(*at).astype("float32") / scale()) + (zero() - offset)
            return te.min(te.max(steps, -128.0), 127.0).astype("int32").astype("int8")

        return te.compute(x.shape, element)

    result = node.builder.emit_te(quantise, x, scale, zero)
    return unsigned(result) if offset else result


@translation("DynamicQuantizeLinear")
def _quantize_by_range(node: Node) -> Expr:
    """The standard's own function body would pass over the tensor about ten times. A NaN does not widen the range."""
    x = node.inputs[0]
    rows = node.emit(op.reshape(x, (-1, *(shape_of(x)[-1:] or (1,)))))

    def peaks_of_rows(rows: Any) -> Any:
        at = te.reduce_axis((0, rows.shape[1]))
        return te.compute(
            (2, rows.shape[0]), lambda side, row: te.max(rows[row, at] * (1 - 2 * side.astype("float32")), at)
        )

    def peaks_of_all(peaks: Any) -> Any:
        at = te.reduce_axis((0, peaks.shape[1]))
        return te.compute((2,), lambda side: te.max(te.max(peaks[side, at], 0.0), at))

    def scale_of(peaks: Any) -> Any:
        return te.compute((), lambda: tirx.Select(peaks[0] + peaks[1] > 0, (peaks[0] + peaks[1]) / 255, 1.0))

    def zero_of(peaks: Any, scale: Any) -> Any:
        return te.compute((), lambda: te.min(tirx.nearbyint(peaks[1] / scale()), 255.0))

    peaks = node.builder.emit_te(peaks_of_all, node.builder.emit_te(peaks_of_rows, rows))
    scale = node.builder.emit_te(scale_of, peaks)
    zero = node.builder.emit_te(zero_of, peaks, scale)
    return [_to_bytes(node, x, scale, zero, "uint8"), scale, op.astype(zero, "uint8")]


def _producer(node: Node, x: Expr) -> Expr:
    return node.builder.lookup_binding(x) if isinstance(x, relax.Var) else None


def _weights_of_matmul(node: Node, summed: int) -> Expr:
    stored, scale = (array_of(each) for each in node.inputs[:2])
    zero = np.zeros(scale.shape) if node.input(2) is None else array_of(node.inputs[2])
    stored, scale, zero = (each if summed == 1 else each.T for each in (stored, scale, zero))
    block = node.attribute("block_size") or stored.shape[1]
    if scale.ndim < 2:
        scale, zero = scale.reshape(-1, 1), zero.reshape(-1, 1)
    weights = node.emit(Weights.of(stored, scale, zero, block).spelt_out(node.dtype))
    return weights if summed == 1 else op.permute_dims(weights)


@translation("MatMulNBits")
def _matmul_of_narrow_weights(node: Node) -> Expr:
    n, k, bits, block = (
        node.attribute("N"),
        node.attribute("K"),
        node.attribute("bits", 4),
        node.attribute("block_size"),
    )
    if bits not in (2, 4, 8):
        raise node.refuse("bits")
    if node.attribute("weight_prepacked"):
        raise node.refuse("weight_prepacked")
    if node.input(4) is not None:
        raise UnsupportedError("its input `g_idx` is not supported")
    packed, scale, zero = node.known(1, "B"), node.known(2, "scales"), node.known(3, "zero_points")
    assert packed is not None and scale is not None
    scale = scale.reshape(n, -1)
    if zero is None:
        zero = np.array([[2 ** (bits - 1)]])
    zero = (
        _unpacked(zero, n, bits)[:, : scale.shape[1]] if zero.dtype == np.uint8 else zero.reshape(min(n, zero.size), -1)
    )
    weights = Weights.of(_unpacked(packed, n, bits)[:, :k], scale, zero, block)
    product = op.matmul(node.inputs[0], op.permute_dims(weights.spelt_out(node.dtype)))
    return product if node.input(5) is None else op.add(product, node.inputs[5])


def _unpacked(packed: Array, rows: int, bits: int) -> Array:
    """Give each value a byte. The first lies in the lowest bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray(packed.reshape(rows, -1, 1) >> shifts & 2**bits - 1).reshape(rows, -1)


@translation("MatMulInteger")
def _integer_matmul(node: Node) -> Expr:
    """The operands are multiplied as int8, and their zero points are accounted for afterwards.

    `(a - y) @ (b - z)` is `a @ b - y * sum(b) - (sum(a) - k * y) * z`, where the sums run along k.
    """
    a, b = (node.emit(signed(each, functools.partial(_producer, node))) for each in node.inputs[:2])
    y, z = _signed_zero(node, 0), _signed_zero(node, 1)
    if min(a.ty.ndim, b.ty.ndim) < 2:
        wide = [
            cast(x, "int32") if zero is None else op.subtract(cast(x, "int32"), zero) for x, zero in ((a, y), (b, z))
        ]
        return op.matmul(*wide)
    if y is not None and y.ty.ndim == 1:
        y = op.reshape(y, (-1, 1))
    corrections = [] if y is None else [op.multiply(y, _negated_sum(b, -2))]
    if z is not None:
        rows = _negated_sum(a, -1)
        rows = rows if y is None else op.add(rows, op.multiply(y, constant(np.array(shape_of(a)[-1], np.int32))))
        corrections.append(op.multiply(rows, z))
    product = op.matmul(a, b, out_dtype="int32")
    return op.add(product, functools.reduce(op.add, corrections)) if corrections else product


def _signed_zero(node: Node, operand: int) -> Expr:
    """Return an operand's zero point as it is once the operand is int8, in int32. Return None if that is 0."""
    zero, offset = node.input(2 + operand), UNSIGNED_OFFSET * (dtype_of(node.inputs[operand]) == "uint8")
    if zero is not None and not is_constant(zero):
        return node.emit(op.subtract(cast(zero, "int32"), constant(np.array(offset, np.int32))))
    values = (np.zeros(()) if zero is None else array_of(zero)).astype(np.int32) - offset
    return constant(values, "int32") if values.any() else None


def _negated_sum(x: Expr, axis: int) -> Expr:
    if is_constant(x):
        return constant(-array_of(x).sum(axis, np.int32, keepdims=True))
    return op.negative(op.sum(cast(x, "int32"), axis, keepdims=True))
