"""Writes the code that evaluates a nest at the few points that one thread takes at a time."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tuner.kernels.cpu.vectors import lanes_of
from tuner.kernels.formula.arithmetic import Arithmetic, choose, converted, like, widened
from tuner.kernels.formula.indices import Algebra, Index, Terms
from tuner.kernels.program import Array, Expr, Program, cast, const, every
from tuner.kernels.tir import tirx
from tuner.ops.formula.nests import Buffer, Code
from tuner.ops.lib.notation.nodes import COMPARISONS, Node, walk

WORKSPACE_UNIT = 256
"""The bytes in which offsets into the workspace are counted, so that they fit 32 bits."""


class Point(NamedTuple):
    """A value for each axis. On a CPU it may stand for a vector of neighbours along one axis."""

    at: Mapping[str, Index]
    along: str = ""
    lanes: int = 1

    def joined(self, other: "Point") -> "Point":
        return Point({**self.at, **other.at}, self.along or other.along, self.lanes * other.lanes)

    def lanes_in(self, node: Node) -> int:
        return self.lanes if self.along in node.indices else 1

    def elements(self, node: Node) -> list["Point"]:
        """A point for each lane in which the node's value can differ."""
        if self.lanes_in(node) == 1:
            return [self]
        return [Point({**self.at, self.along: self.at[self.along].plus(Index(lane))}) for lane in range(self.lanes)]

    def key(self, node: Node) -> object:
        """Equal for the points at which the node has the same value."""
        return node, self.lanes_in(node), *map(self.at.__getitem__, node.indices)


def tile_points(tiles: Mapping[str, Index], tile: Mapping[str, int]) -> list[Point]:
    """The points of one tile, given its number along each axis and the tile's size along some of them."""
    steps = (
        [Index(offset).plus(number, tile.get(axis, 1)) for offset in range(tile.get(axis, 1))]
        for axis, number in tiles.items()
    )
    return [Point(dict(zip(tiles, coordinates, strict=True))) for coordinates in itertools.product(*steps)]


def crossed(outer: Iterable[Point], inner: Sequence[Point]) -> list[Point]:
    return [first.joined(second) for first in outer for second in inner]


def distinct(node: Node, points: Iterable[Point]) -> list[Point]:
    """One point for each value that the node has."""
    return list({point.key(node): point for point in points}.values())


class Row(NamedTuple):
    """Elements of a buffer whose addresses differ by constants, and which are all inside it or all outside."""

    base: Terms
    checks: tuple[Index, ...]


def cover(offsets: Collection[int], width: int, may_exceed: Callable[[int], bool]) -> list[range]:
    """Aligned runs, each a power of two up to `width` long, that hold the offsets.

    A run holds others too only if `may_exceed` allows that at its length, and if that saves an access.
    """

    def runs(start: int, length: int) -> list[range]:
        wanted = [offset in offsets for offset in range(start, start + length)]
        if not any(wanted):
            return []
        if all(wanted) or (may_exceed(length) and any(wanted[: length // 2]) and any(wanted[length // 2 :])):
            return [range(start, start + length)]
        return runs(start, length // 2) + runs(start + length // 2, length // 2)

    return [run for start in sorted({offset - offset % width for offset in offsets}) for run in runs(start, width)]


class Evaluator(ABC):
    """Evaluates nodes at points, each distinct value once. Create it outside any loop or launch."""

    def __init__(self, p: Program, code: Code, sizes: Any, arithmetic: Arithmetic, index_type: str) -> None:
        self._p, self.arithmetic, self.algebra = p, arithmetic, Algebra(p, index_type)
        nodes = walk(code.stores)
        self._sizes = {n.detail: self.algebra.variable(getattr(sizes, n.detail)) for n in nodes if n.op == "size"}
        buffers = {node.detail.name: node.detail for node in nodes if node.op in ("load", "store")}
        self._arrays = {name: _array(p, buffer, sizes) for name, buffer in buffers.items()}

    @abstractmethod
    def _load(self, buffer: Buffer, row: Row, offsets: Collection[int]) -> Mapping[int, Any]:
        """Load some elements of a row, as zeros unless its checks hold. Gives what `_gathered` needs for each."""

    @abstractmethod
    def _gathered(self, elements: Sequence[Any]) -> Expr:
        """The value whose lanes are these loaded elements."""

    @abstractmethod
    def _store(self, buffer: Buffer, row: Row, elements: Mapping[int, tuple[Expr, int]], when: Expr) -> None:
        """Store at each offset of a row the given lane of the given value."""

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Enter it with each loop or branch of the kernel, since what is computed there is gone afterwards."""
        outside, self.algebra.written = self.algebra.written, dict(self.algebra.written)
        yield
        self.algebra.written = outside

    def assume(self, node: Node, point: Point, value: Expr) -> None:
        """Give the value of a node, such as a reduction, that the caller has worked out."""
        self.algebra.written[point.key(node)] = value

    def value(self, node: Node, point: Point) -> Expr:
        """The value of a node that has been computed."""
        if node.kind != "index":
            return self.algebra.written[point.key(node)]
        lanes = [self._index(node, element) for element in point.elements(node)]
        if node.op in COMPARISONS and len(set(lanes)) == 1:
            return const(self.algebra.condition(lanes[0]), "bool")
        if len({lane.terms for lane in lanes}) == 1:
            first, *_ = offsets = [lane.constant for lane in lanes]
            base = cast(self.algebra.expression(lanes[0]), "int32")
            if len(set(offsets)) == 1:
                return converted(base, "int64")
            if offsets == list(range(first, first + len(lanes))):
                return converted(tirx.Ramp(base, const(1, "int32"), len(lanes)), "int64")
        scalars = [cast(self.algebra.expression(lane), "int32") for lane in lanes]
        return converted(tirx.Shuffle(scalars, list(range(len(lanes)))), "int64")

    def compute(self, roots: Iterable[Node], points: Sequence[Point]) -> None:
        """Compute the nodes at all the points. Loads come first, so that they are in flight together."""
        written = self.algebra.written

        def is_known(node: Node) -> bool:
            return (
                node.kind != "index" and points[0].key(node) in written and all(p.key(node) in written for p in points)
            )

        needed = walk(roots, is_known)
        for node in walk([*(node for node in needed if node.op == "load"), *needed], is_known):
            if node.op == "subscript":
                self._subscripts(node, distinct(node, points))
            elif node.kind != "index" and node.op != "store":
                missing = [point for point in distinct(node, points) if point.key(node) not in written]
                if node.op == "load":
                    self._loads(node, missing)
                    continue
                for point in missing:
                    self.assume(node, point, self.arithmetic.apply(node, [self.value(a, point) for a in node.args]))

    def hoist(self, roots: Iterable[Node], points: Sequence[Point]) -> None:
        """Before a loop, compute the parts of the nodes that need no axis but those of these points."""

        def is_settled(node: Node) -> bool:
            return set(node.indices) <= points[0].at.keys()

        self.compute(filter(is_settled, walk(roots, is_settled)), points)

    def store(self, store: Node, points: Sequence[Point], when: Expr = True) -> None:
        """Compute a store's value at the points, and write it where `when` holds."""
        self.compute([store], points)
        rows: dict[Row, dict[int, tuple[Expr, int]]] = {}
        for point in distinct(store, points):
            value = self.arithmetic.for_storing(self.value(store.args[1], point), store.detail.dtype)
            value = self.arithmetic.keep(widened(value, point.lanes_in(store)))
            for lane, element in enumerate(point.elements(store)):
                offset, base = self._index(store.args[0], element)
                rows.setdefault(Row(base, ()), {})[offset] = (value, lane)
        for row, elements in rows.items():
            self._store(store.detail, row, elements, when)

    def _loads(self, load: Node, points: Sequence[Point]) -> None:
        places, rows = [], dict[Row, set[int]]()
        for point in points:
            places.append([self._place(load, element) for element in point.elements(load)])
            for row, offset in places[-1]:
                rows.setdefault(row, set()).add(offset)
        loaded = {row: self._load(load.detail, row, offsets) for row, offsets in rows.items()}
        for point, lanes in zip(points, places, strict=True):
            self.assume(load, point, self._gathered([loaded[row][offset] for row, offset in lanes]))

    def _place(self, load: Node, element: Point) -> tuple[Row, int]:
        address, *checks = (self._index(arg, element) for arg in load.args)
        return Row(address.terms, tuple(check for check in checks if check != Index(1))), address.constant

    def _inside(self, row: Row) -> Expr:
        return every(*map(self.algebra.condition, row.checks))

    def _subscripts(self, node: Node, points: Sequence[Point]) -> None:
        for point in points:
            if point.elements(node)[0].key(node) in self.algebra.written and point.lanes_in(node) == 1:
                continue
            value = converted(self.value(node.args[0], point), "int64")
            size = widened(self.value(node.args[1], point), lanes_of(value))
            value = self.arithmetic.keep(
                choose(value < size, choose(value < like(value, 0), like(value, -1), value), size)
            )
            for lane, element in enumerate(point.elements(node)):
                scalar = value if lanes_of(value) == 1 else tirx.Shuffle([value], [lane])
                self.assume(node, element, self.algebra.variable(self._p.let(scalar, "subscript")))

    def _index(self, node: Node, element: Point) -> Index:
        """The value of an `index` node in one lane."""
        op, algebra = node.op, self.algebra
        if not node.args:
            return Index(node.detail) if op == "number" else (element.at if op == "index" else self._sizes)[node.detail]
        key = Point(element.at).key(node)
        if key not in algebra.written:
            a, b = [Index(), *(self._index(arg, element) for arg in node.args)][-2:]
            if op in COMPARISONS:
                algebra.written[key] = algebra.compare(op, a, b)
            elif op in ("floordiv", "mod"):
                algebra.written[key] = algebra.divmod(a, b.constant)[op == "mod"]
            else:
                algebra.written[key] = a.times(b) if op == "mul" else a.plus(b, 1 if op == "add" else -1)
        found: Index = algebra.written[key]
        return found


def _array(p: Program, buffer: Buffer, sizes: Any) -> Array:
    if not buffer.in_workspace:
        return p.tensor(buffer.name, "uint8" if buffer.dtype == "bool" else None)
    return p.tensor("workspace", buffer.dtype, cast(getattr(sizes, f"{buffer.name}_at"), "int64") * WORKSPACE_UNIT)
