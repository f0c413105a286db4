"""The least and the greatest value that an integer expression can take. They show which reads need no bounds check."""

import itertools
import operator
from collections.abc import Callable, Mapping

from tuner.ops.lib.notation.nodes import COMPARISONS, Node, walk

Range = tuple[int, int]
_ANY: Range = (-(2**63), 2**63 - 1)
_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "maximum": max,
    "minimum": min,
}


class Ranges:
    """The ranges of expressions, given their indices' extents. Both ends are included."""

    def __init__(self, extents: Mapping[str, int]) -> None:
        self._extents = extents
        self._found: dict[Node, Range] = {}

    def __getitem__(self, root: Node) -> Range:
        for node in walk([root], self._found.__contains__):
            if node not in self._found:
                low, high = _ANY if node.kind == "float" else self._range(node, [self._found[a] for a in node.args])
                self._found[node] = (low, high) if _ANY[0] <= low and high <= _ANY[1] else _ANY
        return self._found[root]

    def _range(self, node: Node, args: list[Range]) -> Range:
        op = node.op
        if op == "number":
            return node.detail, node.detail
        if op in ("index", "extent"):
            extent = self._extents[node.detail]
            return (0, extent - 1) if op == "index" else (extent, extent)
        if op in COMPARISONS:
            return 0, 1
        if op in _MONOTONIC or (op == "floordiv" and args[1][0] > 0):
            corners = list(itertools.starmap(_MONOTONIC.get(op, operator.floordiv), itertools.product(*args)))
            return min(corners), max(corners)
        if op == "mod" and args[1][0] > 0:
            return 0, args[1][1] - 1
        if op == "neg":
            return -args[0][1], -args[0][0]
        if op == "abs":
            return 0, max(map(abs, args[0]))
        if op == "where":
            return min(args[1][0], args[2][0]), max(args[1][1], args[2][1])
        return _ANY
