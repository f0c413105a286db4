"""Finds what can join a product's kernel: a bias, a residual, and any element-wise function of its sums."""

import math
from dataclasses import replace

import torch

from warmtune._inductor.nodes import (
    CAST,
    RESHAPES,
    Node,
    aten,
    dtype_of,
    has_tag,
    is_tensor,
    is_view,
    only_user,
    same,
    same_shape,
    shape_of,
    value_of,
)
from warmtune._inductor.swap import Operand, Swap

_MOST_STEPS = 8
_LONGEST_FORMULA = 200
_FUNCTIONS = ("abs", "exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sigmoid", "sin", "cos", "relu")
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SPELLINGS = {
    **{getattr(aten, name): name + "({})" for name in _FUNCTIONS},
    **{getattr(aten, name): f"({{}} {sign} {{}})" for name, sign in _SIGNS.items()},
    **dict.fromkeys((aten.maximum, aten.clamp_min), "maximum({}, {})"),
    **dict.fromkeys((aten.minimum, aten.clamp_max), "minimum({}, {})"),
    aten.where: "where({}, {}, {})",
    aten.neg: "(-{})",
    aten.reciprocal: "(1 / {})",
}
"""How a formula of `x` spells each element-wise operator."""
_UNCHANGING = (*RESHAPES, CAST)
"""A formula computes in float32, as Inductor's fused code does, so it needs no casts."""
_NAMED = {
    "relu(x)": "relu",
    "minimum(maximum(x, 0), 6)": "relu6",
    "((x * 0.5) * (erf((x * 0.707106781)) + 1))": "gelu",
    "(x * sigmoid(x))": "silu",
    "(x / (exp((-x)) + 1))": "silu",
}
"""The named activations, as PyTorch's decompositions spell them."""


def with_epilogue(swap: Swap, channel_axis: int, taken: set[Node]) -> Swap:
    """Extend a product's swap over all that follows it and that its kernel can do. This adds to `taken`.

    `channel_axis` is the axis of the result that a bias runs along. If it is -1, the other axes may be reshaped.
    """
    steps, operands, result = list(swap.workload.get("epilogue", ())), dict(swap.operands), swap.result
    node = result
    while len(steps) < _MOST_STEPS:
        user = only_user(node)
        if user is not None and _keeps_channels(user, node, channel_axis):
            node = user
            continue
        if (activation := activation_after(node, reshapes=channel_axis == -1)) is not None:
            step, node = activation
        elif user not in taken and (addend := _addend(swap, user, node, channel_axis)) and addend[0] not in steps:
            step, node = addend[0], user
            operands[step] = addend[1]
            taken.add(user)
        else:
            break
        steps.append(step)
        result = node
    if result is swap.result:
        return swap
    saves_a_pass = swap.saves_a_pass or "residual" in steps or _is_stored(result)
    workload = {**swap.workload, "epilogue": steps}
    return replace(swap, workload=workload, operands=operands, result=result, saves_a_pass=saves_a_pass)


def activation_after(first: Node, *, reshapes: bool = True) -> tuple[str, Node] | None:
    """Find the longest element-wise function that alone reads a node. Give it as a step, with its last node."""
    texts = _spell_functions_of(first, reshapes)
    for last in reversed(texts):
        inner = _leading_to(last, texts)
        is_enclosed = all(set(node.users) <= inner for node in inner - {last})
        if texts[last] != "x" and is_enclosed and last.target not in RESHAPES and dtype_of(last) == dtype_of(first):
            return _NAMED.get(texts[last], texts[last]), last
    return None


def start_of_function(node: Node) -> Node:
    """Go back through element-wise operators, to the node that `node` would be a function of."""
    while node.target in _UNCHANGING or getattr(node.target, "overloadpacket", None) in _SPELLINGS:
        inputs = [each for each in node.all_input_nodes if is_tensor(each) and _spell_number(each) is None]
        if not inputs:
            break
        node = inputs[0]
    return node


def _keeps_channels(user: Node, node: Node, channel_axis: int) -> bool:
    """Tell whether `user` is the same values as `node`, with the channels where they were."""
    if user.target is CAST:
        return dtype_of(user) == dtype_of(node)
    return user.target in RESHAPES and channel_axis == -1 and same_shape(shape_of(user)[-1:], shape_of(node)[-1:])


def _addend(swap: Swap, user: Node | None, node: Node, channel_axis: int) -> tuple[str, Operand] | None:
    """Tell whether `user` adds a bias or a residual to `node`, and give that operand."""
    if user is None or user.target is not aten.add.Tensor or user.kwargs or user.args[0] is user.args[1]:
        return None
    other, shape = user.args[user.args[0] is node], shape_of(node)
    if not is_tensor(other) or not dtype_of(other) == dtype_of(user) == dtype_of(node):
        return None
    if not same_shape(shape_of(user), shape) or value_of(other).device != value_of(user).device:
        return None
    sizes = (1,) * (len(shape) - len(shape_of(other))) + shape_of(other)
    if same(math.prod(sizes), shape[channel_axis]) and same(sizes[channel_axis], shape[channel_axis]):
        return "bias", Operand(other, shape=(shape[channel_axis],))
    if same_shape(shape_of(other), shape):
        return "residual", Operand(other, order=swap.order, shape=swap.shape)
    return None


def _is_stored(node: Node) -> bool:
    """Tell whether Inductor has to write the node's value to memory, and cannot fuse it into all that reads it."""
    for user in node.users:
        if user.target is CAST or is_view(user) or user.target is aten.clone.default:
            if _is_stored(user):
                return True
        elif not has_tag(user, torch.Tag.pointwise, torch.Tag.reduction):
            return True
    return False


def _spell_functions_of(first: Node, reshapes: bool) -> dict[Node, str]:
    """Spell each later node that depends on nothing but `first` and numbers. Each comes after its operands."""
    texts, reached = {first: "x"}, [first]
    for known in reached:
        for user in known.users:
            if user in texts or not is_tensor(user) or dtype_of(user) not in (dtype_of(first), "float32", "bool"):
                continue
            if user.target in RESHAPES:
                text = texts[known] if reshapes and _keeps_channels(user, known, -1) else None
            elif user.target is CAST:
                text = None if dtype_of(user) == "bool" else texts[known]
            else:
                text = _spell_call(user, texts)
            if text is not None and len(text) <= _LONGEST_FORMULA:
                texts[user] = text
                reached.append(user)
    return texts


def _spell_call(node: Node, texts: dict[Node, str]) -> str | None:
    spelling = _SPELLINGS.get(getattr(node.target, "overloadpacket", None))
    if spelling is None or node.kwargs or len(node.args) != spelling.count("{}"):
        return None
    known = [each for each in node.all_input_nodes if each in texts]
    if not all(same_shape(shape_of(each), shape_of(node)) for each in known):
        return None
    if dtype_of(node) == "bool" and node.target.overloadpacket.__name__ not in ("lt", "le", "gt", "ge"):
        return None  # Adding two truth values is an `or` in PyTorch, and would give 2 in a formula.
    operands = [texts[each] if each in known else _spell_number(each) for each in node.args]
    return None if None in operands else spelling.format(*operands)


def _spell_number(argument: object) -> str | None:
    """Spell a number, or a tensor that is filled with one."""
    if isinstance(argument, torch.fx.Node) and argument.target in (aten.full.default, aten.scalar_tensor.default):
        argument = argument.args[-1] if "float" in dtype_of(argument) else None
    if not isinstance(argument, int | float) or not math.isfinite(argument):
        return None
    return f"({argument:.9g})" if argument < 0 else f"{argument:.9g}"


def _leading_to(last: Node, texts: dict[Node, str]) -> set[Node]:
    """Give `last`, and the spelled nodes that it depends on."""
    inner = {last}
    for node in reversed(texts):
        if node in inner:
            inner.update(each for each in node.all_input_nodes if each in texts)
    return inner
