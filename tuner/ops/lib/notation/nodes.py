"""The expressions of a formula. They form a graph in which equal subexpressions are equal nodes."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

Kind = Literal["float", "int", "index"]
"""Floats have 32 bits and integers 64. An `index` is an integer that is known to fit 32 bits and reads no data."""

REDUCTIONS = ("sum", "max", "min")
COMPARISONS = ("lt", "le", "eq", "ne")
"""They give the integer 0 or 1."""
FLOAT_FUNCTIONS = ("exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sin", "cos", "sigmoid", "gelu", "silu")


class Node:
    """One operation and its arguments. Nodes never change, and they compare and print by a digest of their content.

    `detail` is a `number`'s value, the name of an `index` or of its `extent`, the tensor of a `read`, or the indices
    that a reduction runs over. The arguments of a `read` are its subscripts.
    """

    __slots__ = ("_digest", "args", "depth", "detail", "indices", "kind", "op")

    def __init__(self, op: str, kind: Kind, args: Iterable["Node"] = (), detail: Any = None) -> None:
        self.op, self.kind, self.detail = op, kind, detail
        self.args: tuple[Node, ...] = tuple(args)
        free = {detail} if op == "index" else {name for arg in self.args for name in arg.indices}
        self.indices: tuple[str, ...] = tuple(sorted(free.difference(detail) if op in REDUCTIONS else free))
        """The indices on which its value depends."""
        self.depth: int = 1 + max((arg.depth for arg in self.args), default=0)
        self._digest = hashlib.blake2b(repr((op, kind, self.args, detail)).encode(), digest_size=12).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return self._digest

    def with_args(self, args: Iterable["Node"]) -> "Node":
        args = tuple(args)
        return self if args == self.args else Node(self.op, self.kind, args, self.detail)


def number(value: float) -> Node:
    return Node("number", "float" if isinstance(value, float) else "int", (), value)


def index(name: str) -> Node:
    return Node("index", "int", (), name)


def as_float(node: Node) -> Node:
    if node.kind == "float":
        return node
    return number(float(node.detail)) if node.op == "number" else Node("float", "float", (node,))


def as_truth(node: Node) -> Node:
    """1 where the node is not zero, and 0 where it is."""
    return node if node.op in COMPARISONS else apply("ne", node, number(0))


def apply(op: str, *args: Node) -> Node:
    """An operation on these arguments. Integers become floats where they meet one, or where it needs them."""
    if op == "neg" and args[0].op == "number":
        return number(-args[0].detail)
    condition, operands = ((as_truth(args[0]),), args[1:]) if op == "where" else ((), args)
    in_floats = op in (*FLOAT_FUNCTIONS, "div", "pow") or any(operand.kind == "float" for operand in operands)
    if in_floats:
        operands = tuple(map(as_float, operands))
    return Node(op, "float" if in_floats and op not in COMPARISONS else "int", (*condition, *operands))


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """Every node under the roots, once, after its arguments. Those of a node for which `stop` holds are left out."""
    order: dict[Node, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, entered = pending.pop()
        if node in order:
            continue
        if entered or stop(node):
            order[node] = None
        else:
            pending += [(node, True), *((arg, False) for arg in reversed(node.args))]
    return list(order)


def rewrite(root: Node, change: Callable[[Node], Node]) -> Node:
    """The expression with `change` applied to each node, after it has been applied to the node's arguments."""
    changed: dict[Node, Node] = {}
    for node in walk([root]):
        changed[node] = change(node.with_args(changed[arg] for arg in node.args))
    return changed[root]


def replace(root: Node, replacements: Mapping[Node, Node]) -> Node:
    """The expression with some of its parts replaced. Of two that are nested, the outer one is."""
    changed = dict(replacements)
    for node in walk([root], replacements.__contains__):
        if node not in changed:
            changed[node] = node.with_args(changed[arg] for arg in node.args)
    return changed[root]


def substitute(root: Node, values: Mapping[str, Node]) -> Node:
    """An expression without reductions, with some of its indices replaced."""
    if all(value.op == "index" and value.detail == name for name, value in values.items()):
        return root
    return replace(root, {index(name): value for name, value in values.items()})


def is_reduction(node: Node) -> bool:
    return node.op in REDUCTIONS


def reads(*roots: Node) -> list[Node]:
    return [node for node in walk(roots) if node.op == "read"]
