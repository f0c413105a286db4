"""What a translation sees of an ONNX node, and the table of translations."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike
from tvm.relax import op

from tuner.models.onnx.simplify import fixed_shape
from tuner.models.passes.graph import Array, Expr, array_of, constant, dtype_of, is_constant


class UnsupportedError(Exception):
    """A node cannot be translated. The message gives the reason, and the importer adds the node's name."""


class Node:
    """An ONNX node whose inputs are already Relax expressions."""

    def __init__(self, builder: Any, node: ir.Node, inputs: list[Expr]) -> None:
        self.builder, self.source, self.inputs = builder, node, inputs
        self.operator = node.op_type
        self.output_shapes = [fixed_shape(value) or () for value in node.outputs]
        self.shape = self.output_shapes[0]
        self.dtype = (node.outputs[0].dtype or ir.DataType.FLOAT).numpy().name

    def input(self, position: int) -> Expr:
        """Return an optional input, or None if it is left out."""
        return self.inputs[position] if position < len(self.inputs) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.source.attributes[name].value if name in self.source.attributes else default

    def known(self, position: int, name: str) -> Array | None:
        """Return the value of an optional input that has to be a constant."""
        value = self.input(position)
        if value is not None and not is_constant(value):
            raise UnsupportedError(f"its input `{name}` must be a constant")
        return None if value is None else array_of(value)

    def uses_output(self, position: int) -> bool:
        return any(value.uses() or value.is_graph_output() for value in self.source.outputs[position : position + 1])

    def refuse(self, attribute: str) -> UnsupportedError:
        return UnsupportedError(f"{attribute}={self.attribute(attribute)} is not supported")

    def emit(self, expr: Expr) -> Expr:
        """Bind an expression to a variable, which gives it a shape and a dtype."""
        return expr if is_constant(expr) else self.builder.emit(expr)


def like(value: ArrayLike, expr: Expr) -> Expr:
    """Return a constant with the dtype of `expr`."""
    return constant(np.asarray(value), dtype_of(expr))


def take(x: Expr, indices: Expr, axis: int) -> Expr:
    """Look up indices that are in range. TVM's default mode would print a warning that they might not be."""
    return op.take(x, indices, axis, mode="clip")


def power(x: Expr, exponent: float) -> Expr:
    """Raise to a constant power, by multiplication if it is a small whole number."""
    if exponent in range(1, 9):
        return functools.reduce(op.multiply, [x] * int(exponent))
    return op.power(x, like(exponent, x))


Translation = Callable[[Node], Expr]
"""A function that returns a node's output, or a list of its outputs."""
TRANSLATIONS: dict[str, Translation] = {}


def translation(*operators: str) -> Callable[[Translation], Translation]:
    """Register the decorated function as the translation of these operators."""

    def register(function: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(operators, function))
        return function

    return register
