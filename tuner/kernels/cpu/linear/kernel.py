"""Puts the `cpu_linear` kernel together. A task multiplies one block of rows by one panel of each group in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tuner.kernels.cpu import vectors
from tuner.kernels.cpu.epilogue import Epilogue
from tuner.kernels.cpu.linear.decoding import Decoder, PanelWriter, decode_lanes, stage_input
from tuner.kernels.cpu.linear.plan import Params
from tuner.kernels.cpu.loops import index, loop, shared_loop, sweep
from tuner.kernels.cpu.sizes import join
from tuner.kernels.cpu.vectors import span, splat, vector_type
from tuner.kernels.family import ceil_div
from tuner.kernels.program import Array, Expr, Program, cast, maximum, minimum, select
from tuner.kernels.tir import tirx

_LINE = 16
_AHEAD = 32
"""The steps by which a panel is prefetched."""


def emit(p: Program, static: Params, sizes: Any) -> None:
    _Kernel(p, join(static, sizes)).write()


class _Kernel:
    def __init__(self, p: Program, f: Params) -> None:
        self._p, self._f, self._panels = p, f, ceil_div(f.n, f.width)
        self._word = "int32" if f.integers else "float32"
        place = ("packed", 0) if f.constant_weights else ("workspace", f.panels_offset)
        self._a, self._a_scales = p.tensor("workspace", self._word), Decoder(p, f, f.a)
        self._b = p.tensor(place[0], "int32" if f.per_word else self._word, place[1])
        self._b_scales = p.tensor(place[0], "float32", place[1])
        self._writer = None if f.constant_weights else PanelWriter(p, f, *place)
        self._ends = p.tensor("ends") if f.grouped else None
        self._epilogue = Epilogue(p, f.epilogue, f.dtype)

    def write(self) -> None:
        p, f = self._p, self._f
        if f.constant_weights:
            with p.preparing():
                writer = PanelWriter(p, f, "packed")
                with shared_loop(p, f.threads, f.groups, self._panels) as (_, (group, panel)):
                    writer.write((group * self._panels + panel) * f.panel_words, group, panel)
        stage_input(p, f)
        blocks, by_panel = ceil_div(f.m, f.block_rows), f.raster > 0
        order = select(by_panel, self._panels, blocks), select(by_panel, blocks, self._panels)
        with shared_loop(p, f.threads, *order) as (thread, (outer, inner)):
            block, panel = p.let(select(by_panel, inner, outer)), p.let(select(by_panel, outer, inner), "panel")
            rows = block * f.block_rows, minimum((block + 1) * f.block_rows, f.m)
            with self._groups_among(*rows) as (group, first, end):
                weights = p.let((thread if self._writer else group * self._panels + panel) * f.panel_words, "weights")
                if self._writer:
                    with p.when(group < f.groups if f.grouped else True):
                        self._writer.write(weights, group, panel)
                with loop(p, ceil_div(end - first, f.rows), "strip") as strip:
                    row = p.let(first + strip * f.rows, "row")
                    sums = self._multiply(
                        row, end, weights, select(group < f.groups, f.depth, 0) if f.grouped else f.depth
                    )
                    self._finish(sums, row, end, panel, weights)

    @contextmanager
    def _groups_among(self, first: Expr, end: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Loop over the groups that have some of these rows, and yield those rows. One last group has the zeros."""
        p, f = self._p, self._f
        if not self._ends:
            yield 0, first, end
            return
        done = p.variable(cast(first, "int64"), "done")
        with loop(p, f.groups + 1, "group") as group:
            given = select(group < f.groups, index(self._ends[minimum(group, f.groups - 1)]), f.m)
            start = p.opaque(done[0], "start")
            done[0] = maximum(start, minimum(given, end))
            with p.when(done[0] > start):
                yield group, start, done[0]

    def _multiply(self, row: Expr, end: Expr, weights: Expr, steps: Expr) -> Array:
        """The sums of one strip. Rows past `end` repeat the last one, and are never stored."""
        p, f, count = self._p, self._f, self._f.width // self._f.lanes
        held = p.filled(vector_type(self._word, f.lanes), f.rows * count, "held", splat(0, f.lanes, self._word))
        starts = [p.let(minimum(row + line, end - 1) * f.depth, "start") for line in range(f.rows)]
        with (self._narrow_steps if f.per_word else self._steps)(weights, steps) as (step, columns):
            for line, start in enumerate(starts):
                value = p.let(splat(self._a[start + step], f.lanes), "a")
                for column, weight in enumerate(columns):
                    product = _add_pairs(p, value, weight, f.lanes) if f.integers else value * weight
                    held[line * count + column] = product + held[line * count + column]
        sums = p.array(self._word, f.rows * f.width, "sums", alignment=64)
        with p.unrolled(f.rows * count) as at:
            sums[span(at * f.lanes, f.lanes)] = held[at]
        return sums

    @contextmanager
    def _steps(self, weights: Expr, steps: Expr) -> Iterator[tuple[Expr, list[Expr]]]:
        """Loop along k, and yield each step with its vectors of weights."""
        with loop(self._p, steps, "step") as step:
            yield step, self._line(self._b, weights + step * self._f.width)

    @contextmanager
    def _narrow_steps(self, weights: Expr, steps: Expr) -> Iterator[tuple[Expr, list[Expr]]]:
        """Like `_steps`, for weights that are decoded in registers."""
        p, f, terms = self._p, self._f, self._f.b.layout.scale_terms
        with loop(p, steps // terms, "group") as group:
            start = p.let(weights + group * f.group_lines * f.width, "group_start")
            scales, offsets = (self._line(self._b_scales, start + line * f.width) for line in (0, 1))
            with loop(p, f.group_lines - 2, "word") as word:
                words = self._line(self._b, start + (2 + word) * f.width)
                with p.unrolled(f.per_word) as place:
                    parts = zip(words, scales, offsets, strict=True)
                    columns = [p.let(decode_lanes(each, place, f) * scale + offset) for each, scale, offset in parts]
                    yield group * terms + word * f.per_word + index(place), columns

    def _line(self, panels: Array, start: Expr) -> list[Expr]:
        p, f = self._p, self._f
        start = p.let(start, "line")
        for at in range(0, f.width, _LINE):
            vectors.prefetch(p, panels, start + _AHEAD * f.width + at)
        return [p.let(panels[span(start + at, f.lanes)], "b") for at in range(0, f.width, f.lanes)]

    def _finish(self, sums: Array, row: Expr, end: Expr, panel: Expr, weights: Expr) -> None:
        p, f = self._p, self._f
        first = p.let(panel * f.width, "column")
        with loop(p, minimum(end - row, f.rows), "line") as line:
            for at, lanes in sweep(p, minimum(f.n - first, f.width), min(f.width, 2 * f.lanes)):
                values = cast(sums[span(line * f.width + at, lanes)], vector_type("float32", lanes))
                if f.integers:
                    b_scales = self._b_scales[span(weights + f.depth * f.width + at, lanes)]
                    values *= b_scales * splat(self._a_scales.scale(row + line), lanes)
                self._epilogue.store(values, (row + line) * f.n + first + at, first + at)


def _add_pairs(p: Program, a: Expr, b: Expr, lanes: int) -> Expr:
    """In each lane, the sum of the products of two pairs of int16. On x86, LLVM makes this one `pmaddwd`."""
    left, right = (cast(tirx.reinterpret(f"int16x{2 * lanes}", words), f"int32x{2 * lanes}") for words in (a, b))
    products = p.let(left * right, "products")
    even, odd = (tirx.Shuffle([products], list(range(first, 2 * lanes, 2))) for first in (0, 1))
    return even + odd
