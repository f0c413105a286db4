"""Checks that run before TVM's converter for an operator. Each refuses what TVM gets wrong, or makes an input safe."""

import math
from collections.abc import Callable

from tuner.models.onnx.operators.indexing import wrapped
from tuner.models.onnx.operators.node import Node, UnsupportedError
from tuner.models.passes.graph import shape_of


def _max_unpool(node: Node) -> None:
    node.inputs[1] = node.emit(wrapped(node.inputs[1], math.prod(node.shape)))


def _roi_align(node: Node) -> None:
    if node.attribute("mode", "avg") != "avg":
        raise node.refuse("mode")
    node.inputs[2] = node.emit(wrapped(node.inputs[2], shape_of(node.inputs[0])[0]))


def _top_k(node: Node) -> None:
    if node.dtype not in ("float16", "float32", "float64", "int32", "int64"):
        raise UnsupportedError(f"it is not supported for {node.dtype}")


GUARDS: dict[str, Callable[[Node], None]] = {"MaxUnpool": _max_unpool, "RoiAlign": _roi_align, "TopK": _top_k}
