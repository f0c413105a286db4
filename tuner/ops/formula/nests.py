"""A stage as a loop nest: axes, and loads and stores at flat addresses, with no name or size of the user's.

Formulas of one structure give equal `Code`, and so share generic binaries. Sizes are parameters. The code keeps only
what a wide access needs to know of them, such as that a row's length is a multiple of 8.

These operations join those of the notation:

- `size`: the parameter that `detail` names.
- `subscript`: an integer from data, brought into the range from -1 to an axis's size, so that it fits 32 bits.
- `load`: the element of the `Buffer` in `detail` at an address, or 0 unless all the further arguments are true.
- `store`: writes its second argument to the `Buffer` at its first.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tuner.ops.formula.stages import Stage
from tuner.ops.lib.notation.nodes import (
    Node,
    is_reduction,
    walk,
)
from warmtune._runtime.dtypes import size_in_bytes

PART = "part"
"""The axis that numbers the parts of a split reduction."""


class Buffer(NamedTuple):
    name: str
    """`input0`, `output0` and so on for arguments. The others lie in the workspace."""
    dtype: str
    multiple: int
    """A known divisor of its number of elements."""

    @property
    def in_workspace(self) -> bool:
        return not self.name.startswith(("input", "output"))


class Code(NamedTuple):
    """All of a nest that is compiled in. Axes are listed from the slowest to the fastest."""

    outer: tuple[str, ...]
    inner: tuple[str, ...]
    stores: tuple[Node, ...]


class Access(NamedTuple):
    """One load or store, as a planner sees it."""

    node: Node
    axes: tuple[str, ...]
    """Those of its subscripts, from the one that runs along memory outwards."""
    sliding: tuple[str, ...]
    """The axes that share a subscript with another, as a window's do."""
    nbytes: int
    """The distinct bytes that it touches."""

    @property
    def item_bytes(self) -> int:
        return size_in_bytes(self.node.detail.dtype)


@dataclass(frozen=True, eq=False)
class Nest:
    code: Code
    extents: Mapping[str, int]
    sizes: Mapping[str, int]
    """The value of each `size` in the code."""
    accesses: tuple[Access, ...]
    """The first is the one that the loops should follow: a map's largest store, or a reduction's largest access."""
    source: "Source"

    def count(self, axes: Iterable[str]) -> int:
        return math.prod(self.extents.get(axis, 1) for axis in axes)

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return walk(self.code.stores)

    @functools.cached_property
    def flops(self) -> int:
        counted = (node for node in self.nodes if node.args and node.kind != "index" and node.op != "load")
        return sum(self.count(node.indices + (node.detail if is_reduction(node) else ())) for node in counted)

    @functools.cached_property
    def nbytes(self) -> int:
        """The bytes of the buffers that it touches. Several loads of one buffer are taken to overlap."""
        by_size = sorted(self.accesses, key=lambda access: access.nbytes)
        return sum({access.node.detail: access.nbytes for access in by_size}.values())

    @functools.cached_property
    def passes(self) -> int:
        return len(passes(self.code))

    @functools.cached_property
    def scratch_bytes(self) -> dict[str, int]:
        """The size of each buffer that it stores in the workspace."""
        stores = (access for access in self.accesses if access.node.op == "store")
        return {access.node.detail.name: access.nbytes for access in stores if access.node.detail.in_workspace}


class Pass(NamedTuple):
    """What one trip over the inner axes does."""

    reductions: tuple[Node, ...]
    stores: tuple[Node, ...]

    @property
    def roots(self) -> list[Node]:
        return [*(reduction.args[0] for reduction in self.reductions), *self.stores]


def passes(code: Code) -> list[Pass]:
    """The trips over the inner axes. Each reduction and each store comes in the first one that has what it needs."""
    level: dict[Node, int] = {}
    for node in walk(code.stores):
        level[node] = max((level[arg] + is_reduction(arg) for arg in node.args), default=0)
    reductions = list(filter(is_reduction, level))
    stores = [store for store in code.stores if store not in outer_stores(code)]
    return [
        Pass(*(tuple(node for node in group if level[node] == trip) for group in (reductions, stores)))
        for trip in range(1 + max((level[node] for node in reductions + stores), default=-1))
    ]


def outer_stores(code: Code) -> list[Node]:
    """The stores that follow the passes, since they have no inner axis."""
    return [store for store in code.stores if not set(store.indices) & set(code.inner)]


class Source(NamedTuple):
    """A stage, with all that is needed to make a nest of it."""

    stage: Stage
    label: str
    extents: Mapping[str, int]
    shapes: Mapping[str, tuple[int, ...]]
    fill: Mapping[str, float]
    arguments: Mapping[tuple[str, bool], tuple[str, str]]
    """The name and type of the buffer for each tensor, and for whether it lies in the workspace."""
