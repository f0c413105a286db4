"""Loads and stores for formulas on a GPU: neighbouring elements move together, in accesses of up to 16 bytes."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.arithmetic import CudaArithmetic
from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.formula.evaluator import Evaluator, Point, Row, cover, tile_points
from tuner.kernels.formula.indices import Index
from tuner.kernels.formula.planning import StepSizes
from tuner.kernels.program import Expr, Program, cast, const, dtype_of, minimum
from tuner.kernels.tir import tirx
from tuner.ops.formula.nests import Buffer, Code
from warmtune._runtime.dtypes import size_in_bytes

_WIDEST_BYTES = 16


def to_words(value: Expr) -> list[Expr]:
    """A value of 32 or 64 bits as uint32 words, the low one first."""
    if dtype_of(value) != "int64":
        return [tirx.reinterpret("uint32", value)]
    bits = tirx.reinterpret("uint64", value)
    return [cast(bits, "uint32"), cast(bits >> const(32, "uint64"), "uint32")]


def from_words(words: Sequence[Expr], dtype: str) -> Expr:
    if dtype != "int64":
        return tirx.reinterpret(dtype, words[0])
    return tirx.reinterpret(dtype, cast(words[0], "uint64") | cast(words[1], "uint64") << const(32, "uint64"))


class CudaEvaluator(Evaluator):
    def __init__(self, p: Program, code: Code, sizes: Any) -> None:
        super().__init__(p, code, sizes, CudaArithmetic(p), "int32")

    def _address(self, buffer: Buffer, row: Row, offset: int) -> Expr:
        return self._arrays[buffer.name].address(self.algebra.expression(Index(offset, row.base)))

    def _load(self, buffer: Buffer, row: Row, offsets: Collection[int]) -> Mapping[int, Callable[[], Expr]]:
        p, inside, elements = self._p, self._inside(row), {}
        for run in cover(offsets, _widest(buffer, row), lambda length: buffer.multiple % length == 0):
            nbytes = size_in_bytes(buffer.dtype, len(run))
            count = max(nbytes // 4, 1)
            words = (p.array if inside is True else p.filled)("uint32", count, "loaded").run(0, count)
            width = f"v{count}.b32" if count > 1 else f"u{8 * nbytes}"
            ptx.predicated(p, f"ld.global.{width}", *words, self._address(buffer, row, run[0]), when=inside, loads=True)
            for at, offset in enumerate(run):
                elements[offset] = functools.cache(functools.partial(self._element, words, at, buffer.dtype))
        return elements

    def _element(self, words: Sequence[Expr], at: int, dtype: str) -> Expr:
        word, byte = divmod(size_in_bytes(dtype, at), 4)
        if size_in_bytes(dtype) >= 4:
            value = from_words(words[word:], dtype)
            return self._p.let(cast(value, "int64") if dtype == "int32" else value, "element")
        if dtype == "bfloat16":
            return self._p.let(ptx.unpack_pair(self._p, words[word], dtype)[at % 2], "element")
        bits = words[word] >> ptx.u32(8 * byte)
        if dtype == "bool":
            return tirx.NE(bits & ptx.u32(0xFF), ptx.u32(0))
        return ptx.widen(self._p, cast(bits, "uint16"), dtype)

    def _gathered(self, elements: Sequence[Callable[[], Expr]]) -> Expr:
        return elements[0]()

    def _store(self, buffer: Buffer, row: Row, elements: Mapping[int, tuple[Expr, int]], when: Expr) -> None:
        for run in cover(elements, _widest(buffer, row), lambda _: False):
            words, nbytes = (
                self._packed([elements[offset][0] for offset in run], buffer.dtype),
                size_in_bytes(buffer.dtype, len(run)),
            )
            width = f"v{len(words)}.b32" if len(words) > 1 else f"u{8 * nbytes}"
            ptx.predicated(self._p, f"st.global.{width}", self._address(buffer, row, run[0]), *words, when=when)

    def _packed(self, values: Sequence[Expr], dtype: str) -> list[Expr]:
        p = self._p
        if size_in_bytes(dtype) >= 4:
            return [word for value in values for word in to_words(value)]
        if dtype == "bool":
            shifted = [ptx.u32(value) << ptx.u32(at % 4 * 8) for at, value in enumerate(values)]
            return [functools.reduce(operator.or_, shifted[at : at + 4]) for at in range(0, len(values), 4)]
        if len(values) == 1:
            return [ptx.u32(ptx.narrow(p, values[0], dtype))]
        words = p.array("uint32", len(values) // 2, "packed").run(0, len(values) // 2)
        for word, low, high in zip(words, values[::2], values[1::2], strict=True):
            ptx.pack_pair(p, word, low, high, dtype)
        return words


def _widest(buffer: Buffer, row: Row) -> int:
    """The most elements that an aligned access can take from the row."""
    return math.gcd(Index(0, row.base).factor, _WIDEST_BYTES // size_in_bytes(buffer.dtype))


class Tiles:
    """The tiles of some axes, numbered in row-major order. Create it outside the launch."""

    def __init__(
        self,
        p: Program,
        evaluator: Evaluator,
        axes: Sequence[str],
        tile: Mapping[str, int],
        whole: Collection[str],
        sizes: StepSizes,
    ) -> None:
        """One tile covers each of the `whole` axes. `sizes` has the number of tiles along each other axis."""
        self._p, self._algebra, self._tile = p, evaluator.algebra, tile
        self._axes, self._counted = axes, [axis for axis in axes if axis not in whole]
        self._divisors = {axis: Divisor(p, sizes[axis]) for axis in self._counted[1:]}
        self.count = p.let(math.prod(sizes[axis] for axis in self._counted), "tiles")

    def divides(self, size: int) -> bool:
        """Whether the tiles are known to fill whole groups of this size."""
        return size == 1 or (isinstance(self.count, int) and self.count % size == 0)

    def points(self, number: Expr, *, exists: bool) -> tuple[list[Point], Expr]:
        """The points of a tile, and whether it exists, which the caller may know already.

        Past the end the points are the last tile's, so that loads stay inside their tensors.
        """
        p, rest, inside = self._p, self._p.let(number, "tile"), True
        if not exists:
            rest, inside = p.let(minimum(rest, self.count - 1), "tile"), p.let(rest < self.count, "exists")
        numbers = dict.fromkeys(self._axes, 0)
        for axis in reversed(self._counted):
            rest, numbers[axis] = self._divisors[axis].divmod(rest, axis) if axis in self._divisors else (0, rest)
        return tile_points({axis: self._algebra.variable(each) for axis, each in numbers.items()}, self._tile), inside
