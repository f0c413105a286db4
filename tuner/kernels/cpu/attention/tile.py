"""Takes one tile of queries through the keys that it sees."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tuner.kernels.cpu import vectors
from tuner.kernels.cpu.attention.plan import Params
from tuner.kernels.cpu.loops import index, loop, sweep, unravel
from tuner.kernels.cpu.vectors import span, splat
from tuner.kernels.program import Array, Expr, Program, cast, const, maximum, minimum
from tuner.kernels.tir import tirx

_LOWEST = -3.4028234663852886e38
"""Where a running maximum starts. It is finite, so that a row whose scores are all -inf gets weights of 0, not NaN."""

Reader = Callable[[Expr, Expr, int], Expr]
"""Reads a block of keys or values: given a key, a column and a number of lanes, it gives that many columns."""


class Tile(ABC):
    """Some rows of one key head. In scratch, a strip's queries and sums lie by column, and its scores by key."""

    def __init__(
        self,
        p: Program,
        params: Params,
        tensors: dict[str, Array],
        thread: Expr,
        batch: Expr,
        kv_head: Expr,
        tile: Expr,
    ) -> None:
        self._p, self._params, self._w, self._tensors = p, params, params.shape, tensors
        self._batch, self._kv_head, self._first_row = batch, kv_head, p.let(tile * params.tile_m, "first_row")
        self._scratch, self._starts, start = tensors["workspace"], {}, thread * sum(params.scratch.values())
        for name, size in params.scratch.items():
            self._starts[name], start = p.let(start, name), start + size
        self._length = const(self._w.kv_len, "int64")
        if self._w.kv_lengths:
            self._length = p.let(minimum(maximum(index(tensors["kv_lengths"][batch]), 0), self._length), "length")
        self._tops = p.filled("float32", params.tile_m, "tops", _LOWEST)
        self._totals = p.filled("float32", params.tile_m, "totals")
        self._ends, self._mask_starts = (
            p.array("int32", params.tile_m, "ends"),
            p.array("int64", params.tile_m, "mask_starts"),
        )

    def compute(self) -> None:
        p, params = self._p, self._params
        self._load_queries()
        first = p.let(maximum(self._start(index(self._ends[0])), 0), "first")
        end = p.let(maximum(index(self._ends[params.tile_m - 1]), first), "end")
        with loop(p, tirx.truncdiv(end - first + params.tile_n - 1, params.tile_n), "block") as block:
            key = p.let(first + block * params.tile_n, "key")
            count = p.let(minimum(end - key, params.tile_n), "count")
            keys, values = (self._block(name, key, count) for name in "kv")
            with loop(p, params.strips, "strip") as strip:
                row = p.let(strip * params.lanes, "row")
                seen = p.let(minimum(index(self._ends[row + params.lanes - 1]) - key, count), "seen")
                with p.when(
                    tirx.And(seen > 0, tirx.convert(self._first_row + row < self._w.q_len * self._w.group_size))
                ):
                    self._score(row, keys, seen)
                    self._mask(row, key, seen)
                    self._add_values(row, values, seen, self._softmax(row, seen))
        self._store()

    def _start(self, end: Expr) -> Expr:
        """The first key that a query sees, given the key after its last."""
        return end - self._w.window if self._w.window is not None else const(0, "int64")

    @contextmanager
    def _each_row(self) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Yields a row, where its first column lies in scratch, its head and its query. Spare rows repeat the last."""
        p, w, lanes = self._p, self._w, self._params.lanes
        with loop(p, self._params.tile_m, "row") as row:
            query, head = unravel(p, minimum(self._first_row + row, w.q_len * w.group_size - 1), w.q_len, w.group_size)
            yield (
                row,
                p.let(row // lanes * lanes * w.head_dim + row % lanes),
                self._kv_head * w.group_size + head,
                query,
            )

    def _element(self, name: str, holder: Expr, head: Expr, position: Expr) -> tuple[Array, Expr]:
        at = self._w.placement(name)
        return self._tensors[at.tensor], self._p.let(
            at.offset + holder * at.batch + head * at.head + position * at.position
        )

    def _load_queries(self) -> None:
        p, w, lanes = self._p, self._w, self._params.lanes
        with self._each_row() as (row, place, head, query):
            self._ends[row] = cast(self._length + (query + 1 - w.q_len if w.causal else 0), "int32")
            steps = zip((self._batch, head, query), w.mask_strides, strict=True)
            self._mask_starts[row] = sum(at * stride for at, stride in steps)
            q, start = self._element("q", self._batch, head, query)
            with loop(p, w.head_dim, "column") as column:
                scaled = vectors.load(q, start + column, 1, w.dtype) * w.softmax_scale
                self._scratch[self._starts["queries"] + place + column * lanes] = scaled
                self._scratch[self._starts["sums"] + place + column * lanes] = 0.0

    def _block(self, name: str, key: Expr, count: Expr) -> Reader:
        """A reader for a block of k or v. One that is narrow, paged or spread out is first copied to scratch."""
        p, w = self._p, self._w
        if w.reads_in_place:
            tensor, start = self._element(name, self._batch, self._kv_head, key)
        else:
            tensor, start = self._scratch, self._starts[name]
            with loop(p, count, "at") as at:
                source, first = self._element(name, *self._locate(key + at))
                for column, lanes in sweep(p, w.head_dim, 16):
                    tensor[span(start + at * w.head_dim + column, lanes)] = vectors.load(
                        source, first + column, lanes, w.dtype
                    )
        return lambda at, column, lanes: tensor[span(start + at * w.head_dim + column, lanes)]

    def _locate(self, key: Expr) -> tuple[Expr, Expr, Expr]:
        """The sequence or page that holds a key, its head, and its position. A bad page number stays in the pool."""
        p, w = self._p, self._w
        if not w.page_size:
            return self._batch, self._kv_head, key
        page, position = unravel(p, key, w.pages, w.page_size)
        pool_pages = tirx.truncdiv(tirx.min(p.element_count("k"), p.element_count("v")), w.placement("k").batch)
        entry = index(self._tensors["page_table"][self._batch * w.pages + page])
        return minimum(maximum(entry, 0), pool_pages - 1), self._kv_head, position

    @abstractmethod
    def _score(self, row: Expr, keys: Reader, count: Expr) -> None:
        """Write the scores of the strip that starts at `row` for the first `count` keys of a block."""

    @abstractmethod
    def _softmax(self, row: Expr, count: Expr) -> Expr:
        """Turn a strip's scores into weights. It gives the factor that brings earlier sums to the new maximum."""

    @abstractmethod
    def _add_values(self, row: Expr, values: Reader, count: Expr, factor: Expr) -> None:
        """Multiply a strip's sums by the factor, and add its weighted values."""

    def _mask(self, row: Expr, key: Expr, count: Expr) -> None:
        """Add the mask, and hide the keys that lie beyond a row's causal edge or before its window."""
        p, w, lanes, scratch, scores = self._p, self._w, self._params.lanes, self._scratch, self._starts["scores"]
        if "mask" in self._tensors:
            width = 1 if w.mask_varies else lanes
            with loop(p, lanes // width, "lane") as lane:
                start = p.let(self._mask_starts[row + lane] + key, "start")
                with loop(p, count, "at") as at:
                    addend = splat(vectors.load(self._tensors["mask"], start + at, 1, w.mask_dtype), width)
                    scratch[span(scores + at * lanes + lane, width)] += addend
        if w.causal:
            ends, hidden = p.let(self._ends[span(row, lanes)], "ends"), splat(-math.inf, lanes)
            first = p.let(maximum(index(self._ends[row]) - key, 0) * (w.window is None), "first")
            with loop(p, count - first, "at") as at:
                behind = p.let(ends - splat(cast(key + first + at + 1, "int32"), lanes), "behind")
                seen = behind >= splat(0, lanes, "int32")
                if w.window is not None:
                    seen = tirx.And(seen, behind < splat(cast(w.window, "int32"), lanes))
                place = span(scores + (first + at) * lanes, lanes)
                scratch[place] = tirx.Select(seen, scratch[place], hidden)

    def _store(self) -> None:
        p, w = self._p, self._w
        with self._each_row() as (row, place, head, query), p.when(self._first_row + row < w.q_len * w.group_size):
            inverse = p.let(
                tirx.Select(tirx.EQ(self._totals[row], 0.0), const(0.0, "float32"), 1.0 / self._totals[row]), "inverse"
            )
            out, start = self._element("out", self._batch, head, query)
            with loop(p, w.head_dim, "column") as column:
                value = self._scratch[self._starts["sums"] + place + column * self._params.lanes] * inverse
                vectors.store(p, out, start + column, value, w.dtype)
