"""Attention on tensor cores through `mma.sync`: sm_80 and later, with pages of any size.

A block takes one tile, and each warp 16 of its rows. The queries go straight to registers, and all threads bring the
keys and values into a ring in shared memory with `cp.async`, which writes zeros for keys that are not valid.
"""

import functools
from typing import Any, NamedTuple

from tuner.kernels.cuda.attention.output import Output
from tuner.kernels.cuda.attention.problem import SPLITS, Problem, Variant
from tuner.kernels.cuda.attention.softmax import Softmax
from tuner.kernels.cuda.attention.tiles import Tile, Tiles
from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.launch import launch
from tuner.kernels.cuda.lib.vectors import Pointer
from tuner.kernels.family import Family, Knobs, Plan, Planner, ceil_div, oversized
from tuner.kernels.program import Array, Expr, Program, every
from tuner.ops.attention import Attention
from warmtune._runtime.device import Device

_KNOBS = {
    "warps": (1, 2, 4, 8),
    "tile_n": (16, 32, 64, 128),
    "stages": (1, 2, 3),
    "pack_heads": (0, 1),
    "split_k": SPLITS,
}
_SPARE_REGISTERS = 40
_MOST_COPIES_A_THREAD = 16


class StaticParams(NamedTuple):
    variant: Variant
    width: int
    warps: int
    tile_n: int
    stages: int

    @property
    def pitch(self) -> int:
        """The bytes from one key to the next. The padding keeps the rows that `ldmatrix` reads in different banks."""
        return 2 * self.width + 16

    @property
    def stage_bytes(self) -> int:
        return 2 * self.tile_n * self.pitch

    @property
    def registers(self) -> int:
        mask = self.variant.mask_registers(self.tile_n)
        return 3 * self.width // 4 + self.tile_n // 2 + mask + _SPARE_REGISTERS


def _planner(workload: Attention, device: Device) -> Planner | None:
    problem = Problem(workload, device)
    if not problem.suits_tensor_cores:
        return None
    tiling_for = functools.cache(problem.tiling)

    def plan(knobs: Knobs) -> Plan | None:
        warps, tile_n, stages = knobs["warps"], knobs["tile_n"], knobs["stages"]
        copies = tile_n * problem.width // (8 * 32 * warps)
        idle_warps = (
            problem.rows(knobs["pack_heads"]) <= 8 * warps and warps > 1 and copies < _MOST_COPIES_A_THREAD // 4
        )
        if idle_warps or copies > _MOST_COPIES_A_THREAD or oversized(tile_n, workload.kv_len, _KNOBS["tile_n"]):
            return None
        places = device.cores * 16 // warps
        tiling = tiling_for(16 * warps, tile_n, knobs["pack_heads"], knobs["split_k"], places)
        if tiling is None or (stages == 1) != (workload.kv_len <= tile_n) or stages > max(2, tiling.steps):
            return None
        static = StaticParams(tiling.variant, problem.width, warps, tile_n, stages)
        if stages * static.stage_bytes > device.shared_bytes or static.registers > 255:
            return None
        return problem.plan(
            static,
            tiling,
            threads=32 * warps,
            registers=static.registers,
            shared_bytes=stages * static.stage_bytes,
            peak_share=0.6 * ptx.mma_peak_share(device.sm),
        )

    return plan


def _emit(p: Program, static: StaticParams, s: Any) -> None:
    tiles = Tiles(p, static.variant, s, static.tile_n)
    output, ahead = Output(tiles), max(static.stages - 1, 1)
    with launch(p, tiles.count, 32 * static.warps, static.stages * static.stage_bytes) as at:
        tile, (warp, lane) = tiles.locate(at.block), p.divmod(at.thread, 32)

        def stage(block: Expr) -> Expr:
            return p.let(at.shared + p.divmod(block, static.stages)[1] * static.stage_bytes, "stage")

        def fetch(block: Expr) -> None:
            with p.when(block < tile.blocks):
                _copy_block(tiles, static, tile, tile.first_key + block * static.tile_n, stage(block), at.thread)
            ptx.commit_copies(p)

        with p.loop(ahead, "block") as block:
            fetch(block)
        softmax = Softmax(tiles, tile, 16 * warp, lane)
        queries, sums = (
            _load_queries(tiles, static, tile, softmax, lane),
            p.filled("float32", static.width // 2, "sums"),
        )
        with p.loop(tile.blocks if static.stages > 1 else 1, "block") as block:
            key = p.let(tile.first_key + block * static.tile_n, "key")
            mask = softmax.fetch_mask(key)
            ptx.await_copies(p, ahead - 1)
            ptx.sync_block(p)
            if static.stages > 1:
                fetch(block + ahead)
            with p.when(16 * warp < s.pack * s.tile_queries):  # in decoding, the other warps only copy
                keys, weights = stage(block), p.array("uint32", static.tile_n // 4, "weights")
                scores = _scores(p, static, queries, keys, lane)
                softmax.update(scores, key, mask)
                softmax.rescale(sums, static.width // 2)
                softmax.round_weights(scores, weights)
                _add_values(p, static, sums, weights, keys + static.tile_n * static.pitch, lane)
        output.store_fragments(tile, softmax, sums, static.width, lane)
    output.merge()


def _copy_block(tiles: Tiles, static: StaticParams, tile: Tile, key: Expr, stage: Expr, thread: Expr) -> None:
    """Start copying a block's keys, and its values after them, 16 bytes to a thread at a time."""
    p, threads, pieces = tiles.p, 32 * static.warps, static.width // 8
    with p.unrolled(ceil_div(static.tile_n * pieces, threads)) as turn:
        if threads % pieces:
            row, piece = p.divmod(turn * threads + thread, pieces)
        else:
            row, piece = turn * (threads // pieces) + thread // pieces, thread % pieces
        with p.when(static.tile_n * pieces % threads == 0 or row < static.tile_n):
            offset = tiles.key_offset(tile, key + row)
            valid = p.let(every(key + row < tile.length, piece * 8 < tiles.s.head_dim), "valid")
            for place, name in enumerate("kv"):
                source = Pointer(p, tiles.tensors[name], piece * 8) + offset
                ptx.copy_async(
                    p, stage + (place * static.tile_n + row) * static.pitch + 16 * piece, source.address, 16, valid
                )


def _load_queries(tiles: Tiles, static: StaticParams, tile: Tile, softmax: Softmax, lane: Expr) -> Array:
    """The warp's rows as left operands: four words for every 16 columns."""
    p = tiles.p
    queries = p.filled("uint32", static.width // 4, "queries")
    for half, row in enumerate(softmax.rows):
        source = tiles.query(tile, row) + lane % 4 * 2
        with p.unrolled(static.width // 8) as group:
            address, exists = (source + group * 8).address, group * 8 < tiles.s.head_dim
            ptx.predicated(p, "ld.global.b32", queries[2 * group + half], address, when=exists, loads=True)
    return queries


def _scores(p: Program, static: StaticParams, queries: Array, keys: Expr, lane: Expr) -> Array:
    scores, right = p.filled("float32", static.tile_n // 2, "scores"), p.array("uint32", 4, "right")
    corner = p.let(keys + (lane % 8 + lane // 16 * 8) * static.pitch + lane // 8 % 2 * 16, "corner")
    with p.unrolled(static.width // 16) as step, p.unrolled(static.tile_n // 16) as part:
        ptx.load_matrices(p, right.run(0, 4), corner + part * (16 * static.pitch) + step * 32)
        for half in range(2):
            ptx.mma(
                p,
                static.variant.dtype,
                scores.run(8 * part + 4 * half, 4),
                queries.run(4 * step, 4),
                right.run(2 * half, 2),
            )
    return scores


def _add_values(p: Program, static: StaticParams, sums: Array, weights: Array, values: Expr, lane: Expr) -> None:
    right, corner = p.array("uint32", 4, "right"), p.let(values + lane % 16 * static.pitch + lane // 16 * 16, "corner")
    with p.unrolled(static.tile_n // 16) as step, p.unrolled(static.width // 16) as part:
        ptx.load_matrices(p, right.run(0, 4), corner + step * (16 * static.pitch) + part * 32, transpose=True)
        for half in range(2):
            ptx.mma(
                p,
                static.variant.dtype,
                sums.run(8 * part + 4 * half, 4),
                weights.run(4 * step, 4),
                right.run(2 * half, 2),
            )


FAMILY = Family("attention_mma", 1, (Attention,), _KNOBS, _planner, _emit)
