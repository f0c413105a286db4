"""Attention in blocks of keys, with a running softmax, so that the scores never leave the cache.

A vector's lanes run along the rows of a tile, which are queries and the heads that share their keys. Both products then
broadcast the elements of k and v from where they lie, and the softmax needs no arithmetic across lanes. Only the
queries are transposed, on the way in, and the output on the way out.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tuner.kernels.cpu import vectors
from tuner.kernels.cpu.loops import index, loop, sweep, unravel
from tuner.kernels.cpu.vectors import UNITS, span, splat, vector_type
from tuner.kernels.family import Family, Footprint, Knobs, Plan, Planner, ceil_div, oversized, round_up
from tuner.kernels.program import Array, Expr, Program, cast, const, maximum, minimum
from tuner.kernels.tir import tirx
from tuner.ops.attention import Attention
from warmtune._runtime.device import Device

KNOBS = {
    "register_m": (2, 4, 6, 8, 12),
    "register_n": (1, 2, 3, 4),
    "tile_m": (1, 2, 4, 8),  # in strips of `register_n` vectors
    "tile_n": (48, 96, 192, 384),
    "threaded": (0, 1),
}
_LOWEST = -3.4028234663852886e38
"""Where a running maximum starts. It is finite, so that a row whose scores are all -inf gets weights of 0, not NaN."""


class StaticParams(NamedTuple):
    workload: Attention
    lanes: int
    """The rows of a strip, which is `register_n` vectors wide."""
    register_m: int
    strips: int
    tile_n: int
    threads: int

    @property
    def tile_m(self) -> int:
        return self.strips * self.lanes

    @property
    def tiles(self) -> int:
        """The tiles of one key head."""
        return ceil_div(self.workload.q_len * self.workload.group_size, self.tile_m)

    @property
    def scratch(self) -> dict[str, int]:
        """The floats in each part of a thread's scratch."""
        rows, keys = self.tile_m * self.workload.head_dim, self.tile_n * self.workload.head_dim
        sizes = {"queries": rows, "sums": rows, "k": keys, "v": keys, "scores": self.tile_n * self.lanes}
        return {name: round_up(size, 32) for name, size in sizes.items()}


def _planner(w: Attention, device: Device) -> Planner | None:
    unit, rows = UNITS[device.arch], w.q_len * w.group_size

    def plan(knobs: Knobs) -> Plan | None:
        register_m, register_n, strips, tile_n = (
            knobs[name] for name in ("register_m", "register_n", "tile_m", "tile_n")
        )
        lanes, registers = register_n * unit.lanes, (register_m + 1) * register_n + 1
        if not min(unit.registers // 2, 12) <= registers <= unit.registers or rows <= lanes - unit.lanes:
            return None
        if (strips > 1 and rows <= strips // 2 * lanes) or oversized(tile_n, w.kv_len, KNOBS["tile_n"]):
            return None
        tasks = w.batch * w.kv_heads * ceil_div(rows, strips * lanes)
        threads = min(device.cores, tasks) if knobs["threaded"] else 1
        if knobs["threaded"] and threads == 1:
            return None
        static = StaticParams(w, lanes, register_m, strips, tile_n, threads)
        keys = min(w.visible_pairs / w.q_len + tile_n / 2 * w.causal, w.kv_len)
        flops, cached = 4.0 * tasks * static.tile_m * keys * w.head_dim, 4 * sum(static.scratch.values())
        loaded = 8.0 * tasks * keys * w.head_dim
        share = min(1.0, register_m * register_n / 12) * w.head_dim / (w.head_dim + 12)
        footprint = Footprint(tasks, 1, registers, cached, math.ceil(keys / tile_n), flops, loaded, share)
        return Plan(static, {}, footprint, threads * cached)

    return plan


def _emit(p: Program, static: StaticParams, _sizes: Any) -> None:
    """Tiles are dealt to the threads in turn, since under a causal mask their lengths differ."""
    w = static.workload
    names = [each.name for each in w.tensors]
    tensors = {name: p.tensor(name) for name in names} | {"workspace": p.tensor("workspace", "float32")}
    tasks = w.batch * w.kv_heads * static.tiles
    with p.parallel(static.threads, "thread") as thread, loop(p, ceil_div(tasks, static.threads), "turn") as turn:
        place = index(thread) + turn % 2 * (static.threads - 1 - 2 * index(thread))
        task = p.let(turn * static.threads + place, "task")
        with p.when(task < tasks):
            _Tile(p, static, tensors, index(thread), *unravel(p, task, w.batch, w.kv_heads, static.tiles)).compute()


class _Tile:
    """Some rows of one key head. In scratch, a strip's queries and sums lie by column, and its scores by key."""

    def __init__(
        self,
        p: Program,
        static: StaticParams,
        tensors: dict[str, Array],
        thread: Expr,
        batch: Expr,
        kv_head: Expr,
        tile: Expr,
    ) -> None:
        self._p, self._static, self._w, self._tensors = p, static, static.workload, tensors
        self._batch, self._kv_head, self._first_row = batch, kv_head, p.let(tile * static.tile_m, "first_row")
        self._scratch, self._starts, start = tensors["workspace"], {}, thread * sum(static.scratch.values())
        for name, size in static.scratch.items():
            self._starts[name], start = p.let(start, name), start + size
        self._length = const(self._w.kv_len, "int64")
        if self._w.kv_lengths:
            self._length = p.let(minimum(maximum(index(tensors["kv_lengths"][batch]), 0), self._length), "length")
        self._tops = p.filled("float32", static.tile_m, "tops", _LOWEST)
        self._totals = p.filled("float32", static.tile_m, "totals")
        self._ends, self._mask_starts = (
            p.array("int32", static.tile_m, "ends"),
            p.array("int64", static.tile_m, "mask_starts"),
        )

    def compute(self) -> None:
        p, static = self._p, self._static
        self._load_queries()
        first = p.let(maximum(self._start(index(self._ends[0])), 0), "first")
        end = p.let(maximum(index(self._ends[static.tile_m - 1]), first), "end")
        with loop(p, tirx.truncdiv(end - first + static.tile_n - 1, static.tile_n), "block") as block:
            key = p.let(first + block * static.tile_n, "key")
            count = p.let(minimum(end - key, static.tile_n), "count")
            keys, values = (self._block(name, key, count) for name in "kv")
            with loop(p, static.strips, "strip") as strip:
                row = p.let(strip * static.lanes, "row")
                seen = p.let(minimum(index(self._ends[row + static.lanes - 1]) - key, count), "seen")
                with p.when(
                    tirx.And(seen > 0, tirx.convert(self._first_row + row < self._w.q_len * self._w.group_size))
                ):
                    self._score(row, keys, seen)
                    self._add_values(row, values, seen, self._softmax(row, key, seen))
        self._store()

    def _start(self, end: Expr) -> Expr:
        """The first key that a query sees, given the key after its last."""
        return end - self._w.window if self._w.window else const(0, "int64")

    @contextmanager
    def _each_row(self) -> Iterator[tuple[Expr, Expr, Expr, Expr]]:
        """Yields a row, where its first column lies in scratch, its head and its query. Spare rows repeat the last."""
        p, w, lanes = self._p, self._w, self._static.lanes
        with loop(p, self._static.tile_m, "row") as row:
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
        p, w, lanes = self._p, self._w, self._static.lanes
        with self._each_row() as (row, place, head, query):
            self._ends[row] = cast(self._length + (query + 1 - w.q_len if w.causal else 0), "int32")
            steps = zip((self._batch, head, query), w.mask_strides, strict=True)
            self._mask_starts[row] = sum(at * stride for at, stride in steps)
            q, start = self._element("q", self._batch, head, query)
            with loop(p, w.head_dim, "column") as column:
                scaled = vectors.load(q, start + column, 1, w.dtype) * w.softmax_scale
                self._scratch[self._starts["queries"] + place + column * lanes] = scaled
                self._scratch[self._starts["sums"] + place + column * lanes] = 0.0

    def _block(self, name: str, key: Expr, count: Expr) -> Callable[[Expr, Expr], Expr]:
        """Reads a block of k or v by key and column. One that is narrow, paged or spread out is first copied."""
        p, w = self._p, self._w
        if w.dtype == "float32" and not w.page_size and w.placement(name).position == w.head_dim:
            tensor, start = self._element(name, self._batch, self._kv_head, key)
        else:
            tensor, start = self._scratch, self._starts[name]
            with loop(p, count, "at") as at:
                source, first = self._element(name, *self._locate(key + at))
                for column, lanes in sweep(p, w.head_dim, 16):
                    tensor[span(start + at * w.head_dim + column, lanes)] = vectors.load(
                        source, first + column, lanes, w.dtype
                    )
        return lambda at, column: tensor[span(start + at * w.head_dim + column, 1)]

    def _locate(self, key: Expr) -> tuple[Expr, Expr, Expr]:
        """The sequence or page that holds a key, its head, and its position. A bad page number stays in the pool."""
        p, w = self._p, self._w
        if not w.page_size:
            return self._batch, self._kv_head, key
        page, position = unravel(p, key, w.pages, w.page_size)
        pool_pages = tirx.truncdiv(tirx.min(p.element_count("k"), p.element_count("v")), w.placement("k").batch)
        entry = index(self._tensors["page_table"][self._batch * w.pages + page])
        return minimum(maximum(entry, 0), pool_pages - 1), self._kv_head, position

    def _product(
        self,
        lines: Expr,
        depth: Expr,
        left: Callable[[Expr, Expr], Expr],
        right: Expr,
        target: Expr,
        factor: Expr | None,
    ) -> None:
        """`target[line] = target[line] * factor + Σ left(line, k) * right[k]`. Both are strips in scratch."""
        p, lanes, scratch = self._p, self._static.lanes, self._scratch
        for first, height in sweep(p, lines, self._static.register_m):
            held = p.filled(vector_type("float32", lanes), height, "held", splat(0.0, lanes))
            with loop(p, depth, "k") as k:
                strip = p.let(scratch[span(right + k * lanes, lanes)], "strip")
                for line in range(height):
                    held[line] = splat(left(first + line, k), lanes) * strip + held[line]
            for line in range(height):
                place = span(target + (first + line) * lanes, lanes)
                scratch[place] = held[line] if factor is None else scratch[place] * factor + held[line]

    def _score(self, row: Expr, keys: Callable[[Expr, Expr], Expr], count: Expr) -> None:
        queries = self._p.let(self._starts["queries"] + row * self._w.head_dim)
        self._product(count, self._w.head_dim, keys, queries, self._starts["scores"], None)

    def _add_values(self, row: Expr, values: Callable[[Expr, Expr], Expr], count: Expr, factor: Expr) -> None:
        sums = self._p.let(self._starts["sums"] + row * self._w.head_dim)
        self._product(
            self._w.head_dim, count, lambda column, at: values(at, column), self._starts["scores"], sums, factor
        )

    def _softmax(self, row: Expr, key: Expr, count: Expr) -> Expr:
        """Turn a strip's scores into weights. It gives the factor that brings earlier sums to the new maximum."""
        p, lanes, scratch, strip = self._p, self._static.lanes, self._scratch, span(row, self._static.lanes)
        self._mask(row, key, count)
        top = p.variable(self._tops[strip], "top")
        with loop(p, count, "at") as at:
            top[0] = tirx.Max(scratch[span(self._starts["scores"] + at * lanes, lanes)], top[0])
        factor = p.let(vectors.exp(p, self._tops[strip] - top[0]), "factor")
        total = p.variable(splat(0.0, lanes), "total")
        with loop(p, count, "at") as at:
            place = span(self._starts["scores"] + at * lanes, lanes)
            weight = p.let(vectors.exp(p, scratch[place] - top[0]), "weight")
            scratch[place], total[0] = weight, total[0] + weight
        self._tops[strip], self._totals[strip] = top[0], self._totals[strip] * factor + total[0]
        return factor

    def _mask(self, row: Expr, key: Expr, count: Expr) -> None:
        """Add the mask, and hide the keys that lie beyond a row's causal edge or before its window."""
        p, w, lanes, scratch, scores = self._p, self._w, self._static.lanes, self._scratch, self._starts["scores"]
        if w.mask:
            varies = w.mask[2] > 1 or (w.mask[1] > 1 and w.group_size > 1)
            width = 1 if varies else lanes
            with loop(p, lanes // width, "lane") as lane:
                start = p.let(self._mask_starts[row + lane] + key, "start")
                with loop(p, count, "at") as at:
                    addend = splat(vectors.load(self._tensors["mask"], start + at, 1, w.dtype), width)
                    scratch[span(scores + at * lanes + lane, width)] += addend
        if w.causal:
            ends, hidden = p.let(self._ends[span(row, lanes)], "ends"), splat(-math.inf, lanes)
            first = p.let(maximum(index(self._ends[row]) - key, 0) * (not w.window), "first")
            with loop(p, count - first, "at") as at:
                behind = p.let(ends - splat(cast(key + first + at + 1, "int32"), lanes), "behind")
                seen = behind >= splat(0, lanes, "int32")
                seen = tirx.And(seen, behind < splat(w.window, lanes, "int32")) if w.window else seen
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
                value = self._scratch[self._starts["sums"] + place + column * self._static.lanes] * inverse
                vectors.store(p, out, start + column, value, w.dtype)


FAMILY = Family("cpu_attention", 1, (Attention,), KNOBS, _planner, _emit, generic=False)
