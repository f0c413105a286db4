"""Reads the nodes of an FX graph of ATen operators, whose sizes may be symbolic.

Nothing here compares a symbolic size in the ordinary way, since that would add a guard and could specialise the graph.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten
Node = Any
Size = Any
"""An integer, or a `torch.SymInt`."""

RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
CAST = torch.ops.prims.convert_element_type.default


def value_of(node: Node) -> Any:
    """Give a tensor with the node's shape, strides, type and device. Only a constant's has elements."""
    return constant_of(node) if is_constant(node) else node.meta["val"]


def is_constant(node: Node) -> bool:
    return bool(node.op == "get_attr")


def constant_of(node: Node) -> Any:
    return operator.attrgetter(node.target)(node.graph.owning_module)


def is_tensor(argument: object) -> bool:
    if not isinstance(argument, torch.fx.Node):
        return False
    return isinstance(constant_of(argument) if is_constant(argument) else argument.meta.get("val"), torch.Tensor)


def shape_of(node: Node) -> tuple[Size, ...]:
    """Give the node's sizes. One that is symbolic in name only is given as an integer."""
    return tuple(size if is_symbolic(size) else int(size) for size in value_of(node).shape)


def dtype_of(node: Node) -> str:
    return str(value_of(node).dtype).removeprefix("torch.")


def is_symbolic(size: object) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def example_of(size: Size) -> int:
    """Give the value that a size has in the call that is being compiled. One that depends on data counts as 2."""
    if isinstance(size, int):
        return size
    return 2 if size.node.hint is None else int(size.node.hint)


def same(first: Size, second: Size) -> bool:
    """Tell whether two sizes are equal in every call of the graph."""
    return bool(statically_known_true(first == second))


def same_shape(first: Sequence[Size], second: Sequence[Size]) -> bool:
    return len(first) == len(second) and all(map(same, first, second))


def memory_order(node: Node) -> tuple[int, ...]:
    """List the node's axes from the outermost in memory to the innermost."""
    strides = [example_of(stride) for stride in value_of(node).stride()]
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def lies_in(node: Node, order: Sequence[int]) -> bool:
    """Tell whether the node's axes lie in this order in memory. An axis of size 1 may be anywhere."""
    shape = shape_of(node)
    long_axes = {axis for axis, size in enumerate(shape) if not same(size, 1)}
    return [axis for axis in memory_order(node) if axis in long_axes] == [axis for axis in order if axis in long_axes]


def arguments_of(node: Node) -> dict[str, Any]:
    """Give each argument of the node's operator by its name, with the defaults filled in."""
    declared = node.target._schema.arguments
    given = dict(zip((each.name for each in declared), node.args, strict=False)) | dict(node.kwargs)
    return {each.name: given.get(each.name, each.default_value) for each in declared}


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def has_tag(node: Node, *tags: Any) -> bool:
    """Tell whether the node's operator has any of these tags, such as `torch.Tag.pointwise`."""
    return any(tag in tags for tag in getattr(node.target, "tags", ()))


def is_view(node: Node) -> bool:
    """Tell whether the node shows all or part of its first argument, without computing anything."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return bool(getattr(node.target, "is_view", False))
