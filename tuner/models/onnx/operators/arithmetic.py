"""Translations of element-wise operators."""

import functools
from typing import Any

import numpy as np
from tvm import te, tirx
from tvm.relax import op

from tuner.models.onnx.operators.node import Node, UnsupportedError, like, power, translation
from tuner.models.passes.graph import Expr, array_of, cast, constant, dtype_of, is_constant, scalar_of, shape_of


@translation("Identity", "Dropout")
def _identity(node: Node) -> Expr:
    if (training := node.known(2, "training_mode")) is not None and training:
        raise UnsupportedError("training_mode=True is not supported")
    return [node.inputs[0], constant(np.ones(node.shape, bool))] if node.uses_output(1) else node.inputs[0]


@translation("Cast", "CastLike")
def _cast(node: Node) -> Expr:
    x = node.inputs[0]
    if node.dtype == "bool" != dtype_of(x):
        return op.logical_not(op.equal(x, like(0, x)))  # NaN is true.
    if "bfloat16" in (dtype_of(x), node.dtype) and dtype_of(x) != node.dtype:
        x = node.emit(cast(x, "float32"))
    return cast(x, node.dtype)


@translation("Max", "Min", "Sum", "Mean")
def _combine(node: Node) -> Expr:
    combined = functools.reduce({"Max": op.maximum, "Min": op.minimum}.get(node.operator, op.add), node.inputs)
    return op.divide(combined, like(len(node.inputs), node.inputs[0])) if node.operator == "Mean" else combined


@translation("Clip")
def _clip(node: Node) -> Expr:
    x, low, high = (node.input(position) for position in range(3))
    if low is not None and high is not None and "float" in node.dtype and (scalar_of(low), scalar_of(high)) == (0, 6):
        return op.clip(x, 0.0, 6.0)  # An epilogue can absorb this form.
    x = x if low is None else op.maximum(x, low)
    return x if high is None else op.minimum(x, high)


@translation("Div", "Mod")
def _divide(node: Node) -> Expr:
    """Integer division by zero gives zero. It is guarded, as is division by -1, because both can stop the process."""
    x, divisor = node.inputs
    divide = op.divide if node.operator == "Div" else op.mod if node.attribute("fmod") else op.floor_mod
    if "float" in node.dtype:
        return op.divide(x, divisor) if node.operator == "Div" else _float_remainder(node, x, divisor)
    if is_constant(divisor) and (array_of(divisor) > 0).all():
        return divide(x, divisor)
    special = op.equal(divisor, like(0, x))
    if node.dtype.startswith("int"):
        special = op.logical_or(special, op.equal(divisor, like(-1, x)))
    result = divide(x, op.where(special, like(1, x), divisor))
    return op.where(special, op.multiply(x, divisor), result) if node.operator == "Div" else result


def _float_remainder(node: Node, x: Expr, divisor: Expr) -> Expr:
    wide = "float64" if node.dtype == "float64" else "float32"
    x, divisor = (node.emit(op.broadcast_to(cast(operand, wide), node.shape)) for operand in (x, divisor))
    function = "fmod" if wide == "float64" else "fmodf"

    def remainders(a: Any, b: Any) -> Any:
        return te.compute(a.shape, lambda *i: tirx.call_pure_extern(wide, function, a(*i), b(*i)))

    rest = node.builder.emit_te(remainders, x, divisor)
    if not node.attribute("fmod"):  # The result takes the divisor's sign.
        opposite = op.less(op.multiply(op.sign(rest), op.sign(divisor)), like(0, x))
        rest = node.emit(op.where(opposite, op.add(rest, divisor), rest))
    return cast(rest, node.dtype)


@translation("Pow")
def _power(node: Node) -> Expr:
    x, exponent = node.inputs
    if (number := scalar_of(exponent) or 0) in range(1, 9) and shape_of(x) == node.shape:
        return power(x, number)
    if "float" in node.dtype:
        wide = "float64" if node.dtype == "float64" else "float32"
        return cast(node.emit(op.power(cast(x, wide), cast(exponent, wide))), node.dtype)
    if "float" in dtype_of(exponent):
        return op.astype(op.power(cast(x, "float64"), cast(exponent, "float64")), node.dtype)
    # Square and multiply, which stays exact. A base other than 0, 1 or -1 overflows beyond six bits of exponent.
    result = like(1, x)
    for bit in range(6):
        is_set = op.not_equal(op.bitwise_and(exponent, like(1 << bit, exponent)), like(0, exponent))
        result, x = node.emit(op.where(is_set, op.multiply(result, x), result)), node.emit(op.multiply(x, x))
    base = node.inputs[0]
    fraction = op.logical_and(op.less(exponent, like(0, exponent)), op.greater(op.abs(base), like(1, base)))
    vanishes = op.logical_and(op.greater(exponent, like(0, exponent)), op.equal(base, like(0, base)))
    return op.where(op.logical_or(fraction, vanishes), like(0, base), result)


@translation("IsInf")
def _is_infinite(node: Node) -> Expr:
    x = node.inputs[0]
    signs = [sign for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if node.attribute(name, 1)]
    tests = [op.equal(x, like(sign * np.inf, x)) for sign in signs]
    return functools.reduce(op.logical_or, tests) if tests else constant(np.zeros(node.shape, bool))


@translation("BitShift")
def _shift(node: Node) -> Expr:
    """A shift that is negative, or as wide as the dtype, moves every bit out."""
    x, count = node.inputs
    last = like(np.iinfo(node.dtype).bits - 1, x)
    inside = op.logical_and(op.greater_equal(count, like(0, x)), op.less_equal(count, last))
    count = op.where(inside, count, last)
    if node.attribute("direction") == "LEFT":
        return op.where(inside, op.left_shift(x, count), like(0, x))
    shifted = op.right_shift(x, count)
    return shifted if node.dtype.startswith("int") else op.where(inside, shifted, like(0, x))


@translation("PRelu", "LeakyRelu")
def _leaky_relu(node: Node) -> Expr:
    x = node.inputs[0]
    slope = node.inputs[1] if node.operator == "PRelu" else like(node.attribute("alpha", 0.01), x)
    return op.where(op.less(x, like(0, x)), op.multiply(x, slope), x)


@translation("Softplus")
def _softplus(node: Node) -> Expr:
    """With e = exp(-|x|), it is max(x, 0) + log(1 + e). A series gives the logarithm where 1 + e would lose e."""
    x = node.inputs[0]
    one, e = like(1, x), op.exp(op.negative(op.abs(x)))
    series = op.multiply(e, op.subtract(one, op.multiply(e, op.subtract(like(0.5, x), op.divide(e, like(3, x))))))
    return op.add(op.nn.relu(x), op.where(op.less(e, like(0.02, x)), series, op.log(op.add(one, e))))


@translation("HardSigmoid", "HardSwish")
def _hard_sigmoid(node: Node) -> Expr:
    x, is_swish = node.inputs[0], node.operator == "HardSwish"
    slope, shift = node.attribute("alpha", 1 / 6 if is_swish else 0.2), node.attribute("beta", 0.5)
    gate = op.clip(op.add(op.multiply(x, like(slope, x)), like(shift, x)), 0.0, 1.0)
    return op.multiply(x, gate) if is_swish else gate
