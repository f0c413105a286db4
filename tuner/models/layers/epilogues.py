"""Finds what can join a product's kernel: a bias, a residual, and any element-wise function of its sums."""

import math
from collections.abc import Iterator

from tvm import relax

from tuner.models.layers.candidate import Operand, given
from tuner.models.layers.spelling import ACTIVATIONS, SPELLINGS
from tuner.models.passes.graph import (
    Expr,
    Graph,
    both_ways,
    dtype_of,
    name_of,
    scalar_of,
    shape_of,
)
from tuner.ops.lib.product import MAX_EPILOGUE_STEPS

_SPELLINGS = SPELLINGS | {"astype": "{}", "reshape": "{}"}
"""A formula of `x` computes in float32, so it needs no casts."""
_LONGEST_FORMULA = 200


def epilogues(
    graph: Graph, var: Expr, channel_axis: int, taken: set[Expr]
) -> Iterator[tuple[tuple[str, ...], dict[str, Operand], tuple[Expr, ...]]]:
    """Yield the possible epilogues of a matmul or convolution, shortest first.

    Each comes as its steps, the tensors that those steps add, and the variables that it covers.
    """
    steps: tuple[str, ...] = ()
    addends: dict[str, Operand] = {}
    covered: tuple[Expr, ...] = (var,)
    yield steps, addends, covered
    while len(steps) < MAX_EPILOGUE_STEPS:
        var, user = covered[-1], graph.next(covered[-1])
        shape, step, more = shape_of(var), None, (user,)
        if graph.call(user, "reshape") is not None and channel_axis == -1 and shape_of(user)[-1:] == shape[-1:]:
            covered += (user,)
            continue
        if activation := activation_after(graph, var):
            step, more = activation
        elif (call := graph.call(user, "add")) is not None and shape_of(user) == shape:
            other = next(addend for own, addend in both_ways(call) if own.same_as(var))
            sizes = (1,) * (len(shape) - other.ty.ndim) + shape_of(other)
            if "bias" not in steps and math.prod(sizes) == sizes[channel_axis] == shape[channel_axis]:
                step, addends = "bias", addends | {"bias": given(other)}
            elif "residual" not in steps:  # A mask is broadcast once, and every layer shares the result.
                whole = other if sizes == shape else relax.op.broadcast_to(other, shape)
                step, addends = "residual", addends | {"residual": given(whole)}
        if step is None or taken.intersection(more):
            return
        steps, covered = (*steps, step), (*covered, *more)
        yield steps, addends, covered
        if shape_of(covered[-1]) != shape and (channel_axis != -1 or shape_of(covered[-1])[-1:] != shape[-1:]):
            return


def activation_after(graph: Graph, var: Expr) -> tuple[str, tuple[Expr, ...]] | None:
    """Return the element-wise function that alone reads `var`, as an epilogue step, and the variables it covers."""
    user = graph.next(var)
    if (call := graph.call(user, *ACTIVATIONS)) is not None:
        return ACTIVATIONS[name_of(call)], (user,)
    if (call := graph.call(user, "clip")) is not None and [_number(bound) for bound in call.args[1:]] == [0, 6]:
        return "relu6", (user,)
    texts = _spell_functions_of(graph, var)
    for last in reversed(texts):
        inner = _needed_for(graph, last, var)
        enclosed = all(
            graph.uses(each) == sum(user in inner for user in graph.users(each)) for each in (var, *inner[:-1])
        )
        ends_in_arithmetic = graph.call(last, "reshape") is None
        if texts[last] != "x" and enclosed and ends_in_arithmetic and dtype_of(last) == dtype_of(var):
            return texts[last], tuple(inner)
    return None


def _spell_functions_of(graph: Graph, var: Expr) -> dict[Expr, str]:
    """Spell each later variable that depends on nothing but `var` and numbers. Each follows its operands."""
    texts, reached = {var: "x"}, [var]
    for known in reached:
        for user in graph.users(known):
            call = graph.call(user, *_SPELLINGS)
            if call is None or user in texts or not ("float" in dtype_of(user) or dtype_of(user) == "bool"):
                continue
            if name_of(call) == "astype" and dtype_of(user) == "bool":
                continue
            operands = [
                texts.get(arg) or _spell_number(arg)
                for arg in (call.args[:1] if name_of(call) == "reshape" else call.args)
            ]
            if None in operands or math.prod(shape_of(user)) != math.prod(shape_of(var)):
                continue
            if len(text := _SPELLINGS[name_of(call)].format(*operands)) <= _LONGEST_FORMULA:
                texts[user] = text
                reached.append(user)
    return texts


def _needed_for(graph: Graph, last: Expr, first: Expr) -> list[Expr]:
    """Return the variables that lead from `first` to `last`, with `last` at the end and without `first`."""
    if last.same_as(first):
        return []
    operands = (arg for arg in graph.calls[last].args if isinstance(arg, relax.Var))
    return list(dict.fromkeys([*(each for arg in operands for each in _needed_for(graph, arg, first)), last]))


def _number(expr: Expr) -> float | None:
    """Return the value of a scalar tensor, or of a clip's bound, which is not a tensor."""
    return scalar_of(expr) if dtype_of(expr) else getattr(expr, "value", None)


def _spell_number(expr: Expr) -> str | None:
    number = _number(expr)
    return f"({number:.9g})" if isinstance(number, int | float) and math.isfinite(number) else None
