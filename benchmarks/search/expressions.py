"""Workloads as TVM's tensor expressions, which is how a user would give them to stock MetaSchedule."""

import operator
from collections.abc import Callable
from typing import Any

import tvm
from tvm import te

from tuner.ops import Workload
from tuner.ops.conv2d import Conv2d
from tuner.ops.formula.equations import Definition
from tuner.ops.formula.ranges import Ranges
from tuner.ops.formula.stages import inlined
from tuner.ops.formula.workload import Formula
from tuner.ops.lib.notation.nodes import Node, is_reduction
from tuner.ops.matmul import Matmul

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg")},
    **{name: getattr(te, name) for name in ("abs", "exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sigmoid")},
    "div": operator.truediv,
    "maximum": tvm.tirx.max,
    "minimum": tvm.tirx.min,
    "float": lambda whole: whole.astype("float32"),
}


def function(workload: Workload) -> Any:
    """Return a TIR function that takes the workload's tensors."""
    given = {tensor.name: te.placeholder(tensor.shape, tensor.dtype, tensor.name) for tensor in workload.inputs}
    if isinstance(workload, Formula):
        return te.create_prim_func([*given.values(), *_FormulaTensors(workload, given).outputs])
    assert isinstance(workload, Matmul | Conv2d)
    return te.create_prim_func([*given.values(), _product(workload, given)])


def _product(w: Matmul | Conv2d, given: dict[str, Any]) -> Any:
    """Return `a @ b.T` or an NHWC convolution at stride 1, followed by its bias, residual and relu."""
    a, b, zero, shape = given["a"], given["b"], tvm.tirx.const(0, w.dtype), w.outputs[0].shape
    if isinstance(w, Matmul):
        k = te.reduce_axis((0, w.k), "k")
        sums = te.compute(shape, lambda i, j: te.sum(a[i, k] * b[j, k], axis=k), "sums")
    else:
        top, left, bottom, right = w.padding
        padded = tvm.topi.nn.pad(a, (0, top, left, 0), (0, bottom, right, 0)) if any(w.padding) else a
        r, s, c = (
            te.reduce_axis((0, size), name) for size, name in zip((*w.kernel, w.in_channels), "rsc", strict=True)
        )
        sums = te.compute(
            shape, lambda n, y, x, o: te.sum(padded[n, y + r, x + s, c] * b[o, r, s, c], axis=[r, s, c]), "sums"
        )

    def finish(*at: Any) -> Any:
        value = sums[at]
        for step in w.epilogue:
            value = te.max(value, zero) if step == "relu" else value + given[step][at[-1] if step == "bias" else at]
        return value

    return te.compute(shape, finish, "out") if w.epilogue else sums


class _FormulaTensors:
    """The tensors of a float32 formula that has no comparison and no gather."""

    def __init__(self, formula: Formula, given: dict[str, Any]) -> None:
        self._equations, self._tensors = formula.equations, dict(given)
        for name, definition in inlined(self._equations).items():
            self._tensors[name] = self._compute(definition)
        self.outputs = [self._tensors[output.name] for output in formula.outputs]

    def _compute(self, definition: Definition) -> Any:
        (indices, value), extents = definition, self._equations.extents

        def element(*at: Any) -> Any:
            bound = dict(zip(indices, at, strict=True))
            if not is_reduction(value):
                return self._expression(value, bound)
            axes = {name: te.reduce_axis((0, extents[name]), name) for name in value.detail}
            return getattr(te, value.op)(self._expression(value.args[0], bound | axes), axis=list(axes.values()))

        return te.compute([extents[name] for name in indices], element, f"t{len(self._tensors)}")

    def _expression(self, node: Node, bound: dict[str, Any]) -> Any:
        if node.op == "number":
            return tvm.tirx.const(node.detail, "float32" if node.kind == "float" else "int32")
        if node.op == "index":
            return bound[node.detail]
        if node.op == "extent":
            return tvm.tirx.const(self._equations.extents[node.detail], "int32")
        args = [self._expression(arg, bound) for arg in node.args]
        return self._element(node, args) if node.op == "read" else _OPERATIONS[node.op](*args)

    def _element(self, read: Node, subscripts: list[Any]) -> Any:
        """Read a tensor. Only the bounds that a subscript can pass are checked."""
        tensor, ranges, checks = self._tensors[read.detail], Ranges(self._equations.extents), []
        for node, subscript, size in zip(read.args, subscripts, tensor.shape, strict=True):
            low, high = ranges[node]
            checks += [subscript >= 0] * (low < 0) + [subscript < size] * (high >= int(size))
        fill = tvm.tirx.const(self._equations.fill.get(read.detail, 0), "float32")
        element = tensor[tuple(subscripts)]
        return te.if_then_else(te.all(*checks), element, fill) if checks else element
