"""Translations of convolutions and pools. Each becomes one Relax operator with explicit padding."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tvm.relax import op

from tuner.models.onnx.operators.node import Node, UnsupportedError, like, power, translation
from tuner.models.passes.graph import Expr, cast, reshaped, shape_of


class _Window(NamedTuple):
    """How a window slides. Each field has one entry for each spatial axis."""

    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]
    excess: list[int]
    """How far the windows reach beyond the input, on both sides together."""


def _window(node: Node, kernel: Sequence[int], *, transposed: bool = False) -> _Window:
    rank = len(kernel)
    if rank not in (1, 2, 3):
        raise UnsupportedError(f"kernel_shape={list(kernel)} is not supported: it must have 1, 2 or 3 axes")
    strides, dilations = (np.array(node.attribute(name, [1] * rank)) for name in ("strides", "dilations"))
    sizes = [np.array(shape[2:]) for shape in (shape_of(node.inputs[0]), node.shape)]
    covered, positions = reversed(sizes) if transposed else sizes
    excess = (positions - 1) * strides + (np.array(kernel) - 1) * dilations + 1 - covered
    mode = node.attribute("auto_pad", "NOTSET")
    if mode.startswith("SAME") or node.attribute("output_shape"):
        total = np.maximum(excess + np.array(node.attribute("output_padding", 0)), 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        after = total - before
    else:
        before, after = np.reshape(node.attribute("pads", [0] * 2 * rank), (2, rank))
    return _Window(*(part.tolist() for part in (strides, dilations, before, after, excess)))


def _with_bias(node: Node, result: Expr) -> Expr:
    bias = node.input(2)
    return result if bias is None else op.add(result, reshaped(bias, (1, node.shape[1]) + (1,) * (len(node.shape) - 2)))


@translation("Conv")
def _conv(node: Node) -> Expr:
    x, weights = node.inputs[:2]
    window = _window(node, shape_of(weights)[2:])
    conv = getattr(op.nn, f"conv{len(window.strides)}d")
    padding = window.before + window.after
    return _with_bias(node, conv(x, weights, window.strides, padding, window.dilations, node.attribute("group", 1)))


@translation("ConvTranspose")
def _conv_transpose(node: Node) -> Expr:
    x, weights = node.inputs[:2]
    window = _window(node, shape_of(weights)[2:], transposed=True)
    extra = (np.array(window.before) + window.after - window.excess).tolist()
    conv = getattr(op.nn, f"conv{len(window.strides)}d_transpose")
    padding = window.before + window.after
    groups = node.attribute("group", 1)
    if max(window.dilations) > 1:  # TVM cannot lower a dilated one, so the gaps go into the weights.
        for axis, (taps, gap) in enumerate(zip(shape_of(weights)[2:], window.dilations, strict=True), 2):
            is_tap = (np.arange((taps - 1) * gap + 1) % gap == 0).reshape(-1, *[1] * (x.ty.ndim - axis - 1))
            spread = op.strided_slice(op.repeat(weights, gap, axis), [axis], [0], [len(is_tap)])
            weights = op.multiply(spread, like(is_tap, x))
    return _with_bias(node, conv(x, weights, window.strides, padding, extra, groups=groups))


@translation("MaxPool", "AveragePool", "LpPool")
def _pool(node: Node) -> Expr:
    x, kernel = node.inputs[0], list(node.attribute("kernel_shape"))
    window = _window(node, kernel)
    # With `ceil_mode` the last window may overhang the padding, so the padding is extended to cover it.
    padding = window.before + np.maximum(np.array(window.excess) - window.before, 0).tolist()
    geometry = (kernel, window.strides, padding, window.dilations)
    if node.operator == "MaxPool":
        if node.uses_output(1):
            raise UnsupportedError("its output `Indices` is not supported")
        return getattr(op.nn, f"max_pool{len(kernel)}d")(x, *geometry)
    average = getattr(op.nn, f"avg_pool{len(kernel)}d")
    if node.operator == "LpPool":
        x, p = node.emit(cast(x, "float64" if node.dtype == "float64" else "float32")), node.attribute("p", 2)
        mean = average(power(node.emit(op.abs(x)), p), *geometry, count_include_pad=True)
        return op.astype(op.power(op.multiply(mean, like(math.prod(kernel), x)), like(1 / p, x)), node.dtype)
    overhangs = any(used > given for used, given in zip(padding, window.before + window.after, strict=True))
    if overhangs and node.attribute("count_include_pad") and max(window.dilations) > 1:
        raise UnsupportedError("ceil_mode=1 is not supported together with count_include_pad=1 and dilations")
    counts = []
    for axis, size in enumerate(shape_of(x)[2:]):
        starts = np.arange(node.shape[2 + axis]) * window.strides[axis] - window.before[axis]
        taps = starts[:, None] + np.arange(kernel[axis]) * window.dilations[axis]
        padded = node.attribute("count_include_pad")
        counts.append((taps < size + window.after[axis] if padded else (taps >= 0) & (taps < size)).sum(axis=1))
    correction = math.prod(kernel) / np.maximum(functools.reduce(np.multiply.outer, counts), 1)
    mean = average(x, *geometry, count_include_pad=True)
    return mean if (correction == 1).all() else op.multiply(mean, like(correction[None, None], x))
