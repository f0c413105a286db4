"""Attention on the ordinary cores: float32, sm_75, and head sizes that tensor cores cannot take.

A warp owns a few rows, whose queries lie in shared memory, and takes 32 keys at a time. For the scores each lane has
one key. For the values each lane has some of the head's columns, and the weights pass among the lanes by shuffles.
"""

import functools
from typing import Any, NamedTuple

from tuner.devices.roofline import peak_tflops
from tuner.kernels.cuda.attention.output import Output
from tuner.kernels.cuda.attention.problem import SPLITS, Problem, Variant
from tuner.kernels.cuda.attention.softmax import LOG2_E, LOWEST, minus_infinity, weight
from tuner.kernels.cuda.attention.tiles import Row, Tile, Tiles
from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.launch import launch
from tuner.kernels.cuda.lib.vectors import Pointer, Vectors
from tuner.kernels.family import Family, Knobs, Plan, Planner, ceil_div
from tuner.kernels.program import Expr, Program, every, minimum, select
from tuner.kernels.tir import tirx
from tuner.ops.attention import Attention
from warmtune._runtime.device import Device

_KNOBS = {"warps": (1, 2, 4, 8), "thread_m": (1, 2, 4, 8), "pack_heads": (0, 1), "split_k": SPLITS}
_KEYS = 32
_MOST_SUMS = 64


class StaticParams(NamedTuple):
    variant: Variant
    columns: int
    """How many of the head's columns a lane sums."""
    vector: int
    warps: int
    rows: int
    """The rows of one warp."""

    @property
    def row_bytes(self) -> int:
        return 4 * 32 * self.columns


def _planner(workload: Attention, device: Device) -> Planner | None:
    problem = Problem(workload, device)
    if problem.suits_tensor_cores:
        return None
    tiling_for, columns = functools.cache(problem.tiling), ceil_div(workload.head_dim, 32)
    plain_share = device.peak_float32_tflops / peak_tflops(device, workload) if device.peak_float32_tflops else 1.0

    def plan(knobs: Knobs) -> Plan | None:
        warps, rows = knobs["warps"], knobs["thread_m"]
        if warps * rows >= 2 * problem.rows(knobs["pack_heads"]) or rows * columns > _MOST_SUMS:
            return None
        tiling = tiling_for(warps * rows, _KEYS, knobs["pack_heads"], knobs["split_k"], device.cores * 16 // warps)
        if tiling is None:
            return None
        static = StaticParams(tiling.variant, columns, 4 if workload.head_dim % 4 == 0 else 1, warps, rows)
        if (shared_bytes := warps * rows * static.row_bytes) > device.shared_bytes:
            return None
        registers, peak_share = rows * (columns + 6) + 32, plain_share * rows / (2 * rows + 8)
        return problem.plan(
            static, tiling, threads=32 * warps, registers=registers, shared_bytes=shared_bytes, peak_share=peak_share
        )

    return plan


def _emit(p: Program, static: StaticParams, s: Any) -> None:
    tiles = Tiles(p, static.variant, s, _KEYS)
    output = Output(tiles)
    with launch(p, tiles.count, 32 * static.warps, static.warps * static.rows * static.row_bytes) as at:
        tile, (warp_number, lane) = tiles.locate(at.block), p.divmod(at.thread, 32)
        queries = p.let(at.shared + warp_number * (static.rows * static.row_bytes), "queries")
        warp = _Warp(tiles, static, tile, warp_number * static.rows, lane, queries)
        with p.loop(tile.blocks, "block") as block:
            warp.attend(p.let(tile.first_key + block * _KEYS, "first_key"))
        warp.store(output)
    output.merge()


class _Warp:
    """The state of one warp's rows. Creating it brings their queries into shared memory, as float32."""

    def __init__(
        self, tiles: Tiles, static: StaticParams, tile: Tile, first_row: Expr, lane: Expr, queries: Expr
    ) -> None:
        p = self._p = tiles.p
        self._tiles, self._static, self._tile, self._lane, self._queries = tiles, static, tile, lane, queries
        self._rows = [tiles.row(tile, first_row + row) for row in range(static.rows)]
        self._tops, self._totals = (
            p.filled("float32", static.rows, "tops", LOWEST),
            p.filled("float32", static.rows, "totals"),
        )
        self._sums = p.filled("float32", static.rows * static.columns, "sums")
        for number, row in enumerate(self._rows):
            source = tiles.query(tile, row)
            with p.loop(static.columns) as turn:
                column = turn * 32 + lane
                value = self._load(source + column, column < tiles.s.head_dim)
                ptx.store_shared(p, queries + number * static.row_bytes + 4 * column, [value])
        ptx.sync_warp(p)

    def attend(self, first_key: Expr) -> None:
        p, static, tiles, tile = self._p, self._static, self._tiles, self._tile
        key, weights = p.let(first_key + self._lane, "key"), p.filled("float32", static.rows, "weights")
        with p.when(key < tile.length):
            source = Pointer(p, tiles.tensors["k"], 0) + tiles.key_offset(tile, key)
            with p.loop(tiles.s.head_dim // static.vector, rolled=False) as step:
                loaded = Vectors(p, static.variant.dtype, static.vector, 1, "key")
                loaded.load(0, source + step * static.vector)
                elements, query = loaded.widened(), p.array("float32", static.vector, "query")
                with p.unrolled(static.rows) as row:
                    ptx.load_shared(
                        p,
                        query.run(0, static.vector),
                        self._queries + row * static.row_bytes + 4 * static.vector * step,
                    )
                    with p.unrolled(static.vector) as at:
                        weights[row] = weights[row] + query[at] * elements[at]
        for number, row in enumerate(self._rows):
            weights[number] = self._weigh(number, self._score(row, key, weights[number]))
        with p.loop(minimum(tile.length - first_key, _KEYS), "holder", rolled=False) as holder:
            source = Pointer(p, tiles.tensors["v"], self._lane) + tiles.key_offset(tile, first_key + holder)
            shared = p.array("float32", static.rows, "shared_weights")
            with p.unrolled(static.rows) as row:
                shared[row] = ptx.shuffle(p, weights[row], holder, "idx")
            with p.unrolled(static.columns) as column:
                value = self._load(source + 32 * column, 32 * column + self._lane < tiles.s.head_dim)
                with p.unrolled(static.rows) as row:
                    self._sums[row * static.columns + column] += shared[row] * value

    def store(self, output: Output) -> None:
        p, static = self._p, self._static
        for number, row in enumerate(self._rows):
            total = self._across_warp(self._totals[number], tirx.Add)
            start, inverse = (
                output.begin_row(self._tile, row, self._tops[number], total, self._lane < 1),
                output.inverse(total),
            )
            with (
                p.unrolled(static.columns) as turn,
                p.when(every(row.exists, turn * 32 + self._lane < self._tiles.s.head_dim)),
            ):
                output.store_element(
                    start + turn * 32 + self._lane, self._sums[number * static.columns + turn], inverse
                )

    def _score(self, row: Row, key: Expr, product: Expr) -> Expr:
        tiles, length = self._tiles, self._tile.length
        seen = self._p.let(every(key >= tiles.start(length, row.query), key < tiles.end(length, row.query)), "seen")
        if self._static.variant.mask_rows:
            score = product * tiles.scale + self._load(
                tiles.mask(self._tile, row, key), seen, self._static.variant.mask_dtype
            )
        else:
            score = product * (tiles.scale * LOG2_E)
        return self._p.let(select(seen, score, minus_infinity(self._p)), "score")

    def _weigh(self, number: int, score: Expr) -> Expr:
        """A score's weight, after bringing the row's earlier sums to the new maximum."""
        p, static = self._p, self._static
        top = p.let(tirx.max(self._tops[number], self._across_warp(score, tirx.max)), "top")
        factor, result = (p.let(weight(p, static.variant, value, top)) for value in (self._tops[number], score))
        self._tops[number], self._totals[number] = top, self._totals[number] * factor + result
        with p.unrolled(static.columns) as column:
            self._sums[number * static.columns + column] *= factor
        return result

    def _load(self, source: Pointer, when: Expr, dtype: str = "") -> Expr:
        element = Vectors(self._p, dtype or self._static.variant.dtype, 1, 1, "element")
        element.load(0, source, when)
        return element.widened()[0]

    def _across_warp(self, value: Expr, combine: Expr) -> Expr:
        for lanes in (1, 2, 4, 8, 16):
            value = self._p.let(value)
            value = combine(value, ptx.shuffle(self._p, value, lanes))
        return self._p.let(value)


FAMILY = Family("attention_simt", 1, (Attention,), _KNOBS, _planner, _emit)
