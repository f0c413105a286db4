"""Finds matmuls, gated matmuls and convolutions."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from tvm import relax

from tuner.models.layers.candidate import Candidate, Operand, given
from tuner.models.layers.epilogues import activation_after, epilogues
from tuner.models.passes.graph import (
    CONVOLUTIONS,
    Expr,
    Graph,
    array_of,
    axes_of,
    constant,
    dtype_of,
    is_constant,
    name_of,
    shape_of,
)

_SIZE_NAMES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}

_Form = tuple[dict[str, Any], tuple[Operand, ...]]
"""The fields of a product apart from its type and its epilogue, and its two operands."""


def candidates(graph: Graph, var: Expr, taken: set[Expr]) -> Iterator[Candidate]:
    """Yield the ways to compute a product, the most fused first."""
    call = graph.call(var, "matmul", *CONVOLUTIONS)
    if call is None or dtype_of(call.args[0]) != dtype_of(call.args[1]):
        return
    forms, channel_axis = list(_matmul(graph, call) if name_of(call) == "matmul" else _convolution(call)), -1
    if name_of(call) == "matmul":
        yield from _gated(graph, var, taken)
    elif call.attrs.data_layout[1] == "C":
        channel_axis = 1
    for steps, addends, covered in reversed(list(epilogues(graph, var, channel_axis, taken)) if forms else []):
        extra = tuple(addends[step] for step in ("bias", "residual") if step in addends)
        for fixed in (True, False) if is_constant(call.args[1]) else (False,):
            for fields, operands in forms:
                common = {"dtype": dtype_of(call.args[0]), "epilogue": steps, "constant_weights": fixed}
                yield Candidate(fields | common, operands + extra, covered)


def _convolution(call: Expr) -> Iterator[_Form]:
    attrs, (data, weights) = call.attrs, call.args
    layout, transposed = str(attrs.data_layout), name_of(call).endswith("transpose")
    axes = layout.replace("N", "").replace("C", "")
    kernel_layout = layout.replace("N", "I" if transposed else "O").replace("C", "O" if transposed else "I")
    if layout not in (f"NC{axes}", f"N{axes}C") or (attrs.kernel_layout, attrs.out_layout) != (kernel_layout, layout):
        return
    sizes, taps = (
        dict(zip(layout, shape_of(data), strict=True)),
        dict(zip(kernel_layout, shape_of(weights), strict=True)),
    )
    fields = {
        "op": f"conv_transpose{len(axes)}d" if transposed else f"conv{len(axes)}d",
        "batch": sizes["N"],
        **{name: sizes[axis] for name, axis in zip(_SIZE_NAMES[len(axes)], axes, strict=True)},
        "in_channels": sizes["C"],
        "out_channels": shape_of(call)[layout.index("C")],
        "kernel": [taps[axis] for axis in axes],
        "stride": [int(step) for step in attrs.strides],
        "padding": [int(margin) for margin in attrs.padding],
        "dilation": [int(gap) for gap in attrs.dilation],
        **({"output_padding": [int(extra) for extra in attrs.output_padding]} if transposed else {}),
        "groups": int(attrs.groups),
        "layout": layout.replace("W", "L") if len(axes) == 1 else layout,
    }
    yield fields, (given(data), given(weights))


def _matmul(graph: Graph, call: Expr) -> Iterator[_Form]:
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
            return given(relax.op.broadcast_to(expr, shape)), False
        rank, flip = expr.ty.ndim, graph.call(expr, "permute_dims")
        if may_transpose and flip is not None and axes_of(flip) == [*range(rank - 2), rank - 1, rank - 2]:
            return given(flip.args[0]), True
        return given(expr), False

    left, transpose_a = operand(a, may_transpose=batch == 1 or not shared, spread=not shared)
    right, transpose_b = operand(b, may_transpose=True, spread=not shared)
    sizes = {"m": batch * m} if shared else {"m": m, "batch": batch}
    fields = {"op": "matmul", **sizes, "n": n, "k": k, "transpose_a": transpose_a}
    if is_constant(b):  # Constant weights give the same workload whichever way round they were saved.
        yield fields | {"transpose_b": True}, (left, lambda: constant(array_of(right()).swapaxes(-1, -2)))
    yield fields | {"transpose_b": transpose_b}, (left, right)


def _gated(graph: Graph, var: Expr, taken: set[Expr]) -> Iterator[Candidate]:
    """Yield `activation(x @ gate) * (x @ up)` with constant weights, if `var` is either of its two matmuls."""
    x, weights = graph.calls[var].args
    twins = [
        other
        for other in graph.users(x)
        if (call := graph.call(other, "matmul")) is not None and other not in taken and call.args[0].same_as(x)
        if is_constant(call.args[1]) and call.args[1].ty.ndim == 2 and shape_of(call.args[1]) == shape_of(weights)
    ]
    for gate, up in (pair for pair in itertools.permutations(twins, 2) if any(map(var.same_as, pair))):
        step, inner = activation_after(graph, gate) or (None, ())
        if step is None or (found := _product_of(graph, inner[-1], up)) is None:
            continue
        (k, n), covered = shape_of(weights), (gate, up, *inner, *found)
        fields = {"op": "gated_matmul", "m": math.prod(shape_of(var)) // n, "n": n, "k": k, "activation": step}
        turned = (functools.partial(_transposed, graph.calls[each].args[1]) for each in (gate, up))
        yield Candidate(fields | {"dtype": dtype_of(x), "constant_weights": True}, (given(x), *turned), covered)


def _product_of(graph: Graph, left: Expr, right: Expr) -> tuple[Expr, ...] | None:
    """Return the variables that multiply two values which nothing else uses, with the casts before and after that."""
    casts = {user: each for each in (left, right) if graph.call(user := graph.next(each), "astype") is not None}
    products = {graph.next(next((cast for cast in casts if casts[cast].same_as(each)), each)) for each in (left, right)}
    product = products.pop()
    if products or graph.call(product, "multiply") is None or shape_of(product) != shape_of(right):
        return None
    rounded = graph.next(product) if dtype_of(product) != dtype_of(right) else None
    return (*casts, product, *([rounded] if graph.call(rounded, "astype") is not None else []))


def _transposed(weights: Expr) -> Expr:
    return constant(array_of(weights).T)
