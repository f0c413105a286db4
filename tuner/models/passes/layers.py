"""Finds the workloads in a Relax module, with their epilogues, and replaces them with calls to tuned kernels."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError
from tvm import relax

from tuner.models.passes.graph import (
    Emit,
    Expr,
    Graph,
    array_of,
    axes_of,
    both_ways,
    constant,
    dtype_of,
    is_constant,
    is_open,
    name_of,
    reshaped,
    rewrite,
    shape_of,
)
from tuner.models.passes.idioms import is_last_axis
from tuner.ops import Workload, parse_workload
from tuner.ops.lib.product import MAX_EPILOGUE_STEPS

_ACTIVATIONS = {"nn.relu": "relu", "nn.relu6": "relu6", "nn.gelu": "gelu", "nn.silu": "silu"}
_LAYOUTS = {("NCHW", "OIHW", "NCHW"), ("NHWC", "OHWI", "NHWC")}

Operand = Callable[[], Expr]
"""A function that makes a kernel's argument on demand, since transposing weights for every candidate is too slow."""


class Layer(NamedTuple):
    workload: Workload
    operands: tuple[Operand, ...]
    """The kernel's inputs, in the order in which its `main` takes them."""
    covered: tuple[Expr, ...]
    """The variables that the kernel computes. The last one is its output."""


def find_layers(module: Any, accept: Callable[[Workload], bool] = lambda _: True) -> list[Layer]:
    """Find the operators that can be tuned, and give each the most fused workload that `accept` allows."""
    layers = []
    taken: set[Expr] = set()
    functions = filter(is_open, module.functions.values())
    for block in (block for function in functions for block in function.body.blocks):
        graph = Graph(block)
        for var in graph.calls if isinstance(block, relax.DataflowBlock) else ():
            for fields, operands, covered in _candidates(graph, var, taken):
                try:
                    workload = parse_workload(fields)
                except ValidationError:  # No kernel takes this dtype or size.
                    continue
                if workload.outputs[0].dtype == dtype_of(var) and accept(workload):
                    layers.append(Layer(workload, operands, covered))
                    taken.update(covered)
                    break
    return layers


def replace_layers(module: Any, layers: list[Layer], call: Callable[[Workload, list[Expr]], Expr]) -> Any:
    """Replace each layer with the expression that `call` builds from its workload and its inputs."""
    by_output = {layer.covered[-1]: layer for layer in layers}

    def rule(_graph: Graph, var: Expr, emit: Emit) -> Expr:
        if (layer := by_output.get(var)) is None:
            return None
        inputs = []
        for operand, tensor in zip(layer.operands, layer.workload.tensors, strict=False):
            value = operand()
            inputs.append(reshaped(value if is_constant(value) else emit(value), tensor.shape))
        return reshaped(emit(call(layer.workload, inputs)), shape_of(var))

    return rewrite(module, rule)


def _given(expr: Expr) -> Operand:
    return lambda: expr


_Candidate = tuple[dict[str, Any], tuple[Operand, ...], tuple[Expr, ...]]


def _candidates(graph: Graph, var: Expr, taken: set[Expr]) -> Iterator[_Candidate]:
    call = graph.calls[var]
    name = name_of(call)
    if name in ("nn.softmax", "nn.layer_norm", "nn.rms_norm"):
        shape, is_softmax = shape_of(var), name == "nn.softmax"
        affine = name != "nn.layer_norm" or (call.attrs.center and call.attrs.scale)
        alike = all(dtype_of(arg) == dtype_of(var) for arg in call.args)
        if affine and alike and is_last_axis(call, [call.attrs.axis] if is_softmax else call.attrs.axes):
            fields = {"op": name.removeprefix("nn."), "rows": math.prod(shape[:-1]), "cols": shape[-1]}
            eps = {} if is_softmax else {"eps": float(f"{call.attrs.epsilon:.6g}")}  # ONNX rounds it to float32.
            yield fields | eps | {"dtype": dtype_of(var)}, tuple(map(_given, call.args)), (var,)
    elif name in ("matmul", "nn.conv2d") and dtype_of(call.args[0]) == dtype_of(call.args[1]):
        forms = list(_matmul(graph, call) if name == "matmul" else _conv(call))
        channel_axis = 1 if name == "nn.conv2d" and call.attrs.data_layout == "NCHW" else -1
        for steps, addends, covered in reversed(list(_epilogues(graph, var, channel_axis, taken)) if forms else []):
            extra = tuple(addends[step] for step in ("bias", "residual") if step in addends)
            for fixed in (True, False) if is_constant(call.args[1]) else (False,):
                for fields, operands in forms:
                    common = {"dtype": dtype_of(call.args[0]), "epilogue": steps, "constant_weights": fixed}
                    yield fields | common, operands + extra, covered


def _conv(call: Expr) -> Iterator[tuple[dict[str, Any], tuple[Operand, ...]]]:
    attrs = call.attrs
    if (attrs.data_layout, attrs.kernel_layout, attrs.out_layout) in _LAYOUTS:
        data = dict(zip(attrs.data_layout, shape_of(call.args[0]), strict=True))
        weights = dict(zip(attrs.kernel_layout, shape_of(call.args[1]), strict=True))
        fields = {
            "op": "conv2d",
            "batch": data["N"],
            "height": data["H"],
            "width": data["W"],
            "in_channels": data["C"],
            "out_channels": weights["O"],
            "kernel": [weights["H"], weights["W"]],
            "stride": [int(step) for step in attrs.strides],
            "padding": [int(margin) for margin in attrs.padding],
            "dilation": [int(gap) for gap in attrs.dilation],
            "groups": int(attrs.groups),
            "layout": str(attrs.data_layout),
        }
        yield fields, tuple(map(_given, call.args))


def _matmul(graph: Graph, call: Expr) -> Iterator[tuple[dict[str, Any], tuple[Operand, ...]]]:
    a, b = call.args
    if min(a.ty.ndim, b.ty.ndim) < 2:
        return
    *lead, m, n = shape_of(call)
    batch, k = math.prod(lead), shape_of(a)[-1]
    shared = math.prod(shape_of(b)[:-2]) == 1

    def operand(expr: Expr, *, may_transpose: bool, spread: bool) -> tuple[Operand, bool]:
        """Return the tensor that the kernel should read, and whether it is stored transposed."""
        if spread and math.prod(shape_of(expr)[:-2]) != batch:
            shape = (*lead, *shape_of(expr)[-2:])
            if is_constant(expr):
                return lambda: constant(np.broadcast_to(array_of(expr), shape)), False
            return _given(relax.op.broadcast_to(expr, shape)), False
        rank, flip = expr.ty.ndim, graph.call(expr, "permute_dims")
        if may_transpose and flip is not None and axes_of(flip) == [*range(rank - 2), rank - 1, rank - 2]:
            return _given(flip.args[0]), True
        return _given(expr), False

    left, transpose_a = operand(a, may_transpose=batch == 1 or not shared, spread=not shared)
    right, transpose_b = operand(b, may_transpose=True, spread=not shared)
    sizes = {"m": batch * m} if shared else {"m": m, "batch": batch}
    fields = {"op": "matmul", **sizes, "n": n, "k": k, "transpose_a": transpose_a}
    if is_constant(b):  # Constant weights give the same workload whichever way round they were saved.
        yield fields | {"transpose_b": True}, (left, lambda: constant(array_of(right()).swapaxes(-1, -2)))
    yield fields | {"transpose_b": transpose_b}, (left, right)


def _epilogues(
    graph: Graph, var: Expr, channel_axis: int, taken: set[Expr]
) -> Iterator[tuple[tuple[str, ...], dict[str, Operand], tuple[Expr, ...]]]:
    """Yield the possible epilogues of a matmul or convolution, shortest first.

    Each comes as its steps, the tensors that those steps add, and the variables that it covers.
    """
    steps: tuple[str, ...] = ()
    addends: dict[str, Operand] = {}
    covered: tuple[Expr, ...] = (var,)
    yield steps, addends, covered
    while len(steps) < MAX_EPILOGUE_STEPS and (user := graph.next(var)) is not None and user not in taken:
        call, shape, step = graph.calls[user], shape_of(var), None
        if name_of(call) == "reshape" and channel_axis == -1 and shape_of(user)[-1:] == shape[-1:]:
            var, covered = user, (*covered, user)
            continue
        if name_of(call) == "clip" and [getattr(bound, "value", None) for bound in call.args[1:]] == [0, 6]:
            step = "relu6"
        elif name_of(call) == "add" and shape_of(user) == shape:
            other = next(addend for own, addend in both_ways(call) if own.same_as(var))
            sizes = (1,) * (len(shape) - other.ty.ndim) + shape_of(other)
            if "bias" not in steps and math.prod(sizes) == sizes[channel_axis] == shape[channel_axis]:
                step, addends = "bias", addends | {"bias": _given(other)}
            elif "residual" not in steps:  # An attention mask is broadcast once, and every layer shares the result.
                whole = other if sizes == shape else relax.op.broadcast_to(other, shape)
                step, addends = "residual", addends | {"residual": _given(whole)}
        if (step := step or _ACTIVATIONS.get(name_of(call))) is None:
            return
        var, steps, covered = user, (*steps, step), (*covered, user)
        yield steps, addends, covered
