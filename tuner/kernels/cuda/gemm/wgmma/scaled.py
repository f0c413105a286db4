"""`scaled_matmul` as a variation of `wgmma`: the same ring and stores, with scales applied to the sums in registers.

Tensor cores keep only about 14 bits of a sum of FP8 products. So each step of 128 terms starts a fresh partial sum,
which is then added into float32, and block scales are applied in that addition. While one warpgroup adds, another
multiplies. int8 sums are exact, and run through all of k unless they have block scales or could overflow.
"""

import math
from typing import Any, NamedTuple

from tuner.kernels.cuda.gemm.wgmma import plan
from tuner.kernels.cuda.gemm.wgmma.boxes import Boxes
from tuner.kernels.cuda.gemm.wgmma.kernel import Kernel
from tuner.kernels.cuda.gemm.wgmma.repack import Reading, choose_readings
from tuner.kernels.cuda.gemm.wgmma.ring import Cursor, Ring
from tuner.kernels.cuda.gemm.wgmma.static import StaticParams
from tuner.kernels.cuda.gemm.wgmma.store import Store, TileStore
from tuner.kernels.cuda.gemm.wgmma.tiles import Progress, Tile
from tuner.kernels.cuda.lib import hopper, ptx
from tuner.kernels.encodings import can_scale_sums, encodings_of
from tuner.kernels.family import Family, Knobs, Plan, Planner, ceil_div
from tuner.kernels.program import Array, Expr, Program, cast, const, minimum
from tuner.ops.scaled_matmul import SCALE_BLOCK, ScaledMatmul
from warmtune._runtime.device import Device

KNOBS = {
    **{name: plan.KNOBS[name] for name in ("tile_m", "warpgroups", "pingpong", "resident", "multicast", "store")},
    "tile_n": (16, 32, 48, 64, 96, 112, 128, 160, 176, 192, 224),
    "split_k": (1, 2, 3, 4, 6, 8),
    "prefetch": plan.PREFETCHES,
}
_MOST_SEGMENTS = 7
_SHARERS = 4


class Summing(NamedTuple):
    promotes: bool
    """Whether every step's sums are added into float32."""


def _segment(tile_n: int) -> int:
    """A tile divides into segments this wide, each of which lies inside one block of scales."""
    return math.gcd(tile_n, SCALE_BLOCK)


class _Planner(plan.TilePlanner):
    knobs, fewest_slots = KNOBS, 1

    def __init__(self, workload: ScaledMatmul, device: Device, readings: tuple[Reading, Reading]) -> None:
        super().__init__(workload.plain, None, device, readings, workload.operand_dtype)
        self._promotes = workload.operands != "int8" or not can_scale_sums(workload)
        self._sizes["scale_pitch"] = encodings_of(workload)["a"][1].scale_pitch
        if workload.scaling == "block":
            self._tiles_n = {width for width in self._tiles_n if width // _segment(width) <= _MOST_SEGMENTS}
        else:
            self._output = self._output._replace(scaling=workload.scaling)

    def plan(self, knobs: Knobs) -> Plan | None:
        if knobs["pingpong"] and self._promotes:  # no other warpgroup would multiply while one adds
            return None
        if knobs["prefetch"] and self._workload.gemm.m > plan.MOST_PREFETCHING_ROWS:
            return None
        if (found := super().plan({**knobs, "halo": 0})) is None:
            return None
        steps = plan.prefetch_steps(knobs["prefetch"], found.static_params.b_bytes, found.runtime_params["steps"])
        return found._replace(runtime_params={**found.runtime_params, "prefetch_steps": steps})

    def _vary(self, static: StaticParams) -> StaticParams:
        output = static.output._replace(integer_sums=not (self._promotes or static.slots))
        partial_sums = self._promotes * static.tile_n // 2
        return static._replace(output=output, variation=Summing(self._promotes), extra_registers=partial_sums)


def _planner(workload: ScaledMatmul, device: Device) -> Planner | None:
    # The scales are packed by plain copies, so weights with odd rows are repacked on every call.
    readings = choose_readings(workload.plain.model_copy(update={"dtype": "int8", "constant_weights": False}))
    return _Planner(workload, device, readings).plan if device.sm == 90 and plan.can_repack(readings) else None


def _scale_rows(p: Program, static: StaticParams, s: Any, first_row: Expr) -> list[Expr]:
    """Where the scales of a thread's rows start. It has two rows in each band, from `first_row` on."""
    rows = (first_row + band * 64 + lower for band in range(static.bands) for lower in (0, 8))
    return [p.let(minimum(row, s.out_width - 1) * s.scale_pitch, "scale_row") for row in rows]


class _Store(Store):
    """Applies row and tensor scales, which are fetched while the tile is multiplied."""

    def __init__(self, p: Program, static: StaticParams, s: Any, ring: Ring, boxes: Boxes) -> None:
        super().__init__(p, static, s, ring, boxes)
        self._a_scale, self._b_scale = p.tensor("a_scale"), p.tensor("b_scale")

    def join(self, team: Expr, warp: Expr, lane: Expr, first_row: Expr) -> None:
        super().join(team, warp, lane, first_row)
        self._first_row = first_row + lane // 4

    def begin(self, tile: Tile) -> None:
        """Each lane holds the scale of every 32nd column."""
        super().begin(tile)
        p, static, s = self._p, self._static, self._s
        self._row_scales = p.array("float32", 2 * static.bands, "row_scales")
        for at, row in enumerate(_scale_rows(p, static, s, tile.corner[0] + self._first_row)):
            ptx.load_global(p, [self._row_scales[at]], self._a_scale.address(row))
        self._lane_scales = p.array("float32", ceil_div(static.tile_n, 32), "lane_scales")
        with p.unrolled(ceil_div(static.tile_n, 32)) as at:
            column = minimum(tile.column + at * 32 + self._lane, s.n - 1)
            ptx.load_global(p, [self._lane_scales[at]], self._b_scale.address(column * s.scale_pitch))

    def _write(self, sums: Array, slot: Expr, part: Expr, shift: Expr) -> None:
        p = self._p
        self._column_scales = p.array("float32", 4, "column_scales")
        with p.unrolled(4) as at:
            lane = part % 2 * 16 + at // 2 * 8 + self._lane % 4 * 2 + at % 2
            self._column_scales[at] = ptx.shuffle(p, self._lane_scales[part // 2], lane, "idx")
        super()._write(sums, slot, part, shift)

    def _total(self, value: Expr, band: Expr, at: Expr) -> Expr:
        row_scale = self._row_scales[2 * band + at // 2 % 2]
        return cast(value, "float32") * row_scale * self._column_scales[at // 4 * 2 + at % 2]


class _Kernel(Kernel):
    def __init__(self, p: Program, static: StaticParams, s: Any) -> None:
        super().__init__(p, static, s)
        self._block_scales = None if static.output.scaling else (p.tensor("a_scale"), p.tensor("b_scale"))

    def _new_store(self) -> TileStore:
        return (Store if self._block_scales else _Store)(self._p, self._static, self._s, self._ring, self._boxes)

    def _multiply(self, tile: Tile, turn: Expr, progress: Progress, team: Expr, warp: Expr) -> Array:
        p, static, ring, count = self._p, self._static, self._ring, self._static.tile_n // 2
        if not static.variation.promotes:
            return super()._multiply(tile, turn, progress, team, warp)
        sums = p.filled("float32", static.sums, "sums")
        partial = p.array(ptx.fragment_dtype(static.dtype), count, "partial")
        at, blocks = Cursor(ring, tile, turn, progress), None
        if self._block_scales:
            rows = _scale_rows(p, static, self._s, tile.corner[0] + self._first_row(warp) + self._lane // 4)
            blocks = _BlockScales(p, static, self._s, self._block_scales, tile, rows, self._lane)
        with p.loop(tile.steps, "step") as step:
            for band in range(static.bands):
                # Waiting again keeps the assembler from overlapping the bands, for which it has too few registers.
                hopper.await_barrier(p, ring.filled(at.stage[0]), at.parity[0])
                self._issue(partial, at, warp // 4 * static.bands + band, const(0, "int32"), bands=1)
                if blocks and band == 0:
                    blocks.take(step)
                hopper.await_products(p, 0)
                hopper.pin(p, partial, count)
                if blocks and band == 0:
                    blocks.replenish(step)
                if band == static.bands - 1:
                    ring.release(at.stage[0], self._lane)
                with p.unrolled(count) as place:
                    addend = _real(partial, place) * blocks.factor(band, place) if blocks else _real(partial, place)
                    sums[band * count + place] = sums[band * count + place] + addend
                hopper.pin(p, sums, static.sums)
            at.advance()
        return sums


class _BlockScales:
    """The scales of a thread's rows and of a tile's segments.

    Four lanes have the same rows, so each loads the scales of one of four steps, and they pass them round. A load for
    every step would take the shared memory's bandwidth from the tensor cores.
    """

    def __init__(
        self,
        p: Program,
        static: StaticParams,
        s: Any,
        tensors: tuple[Array, Array],
        tile: Tile,
        rows: list[Expr],
        lane: Expr,
    ) -> None:
        self._p, self._last, self._rows, self._segment = p, s.scale_pitch - 1, 2 * static.bands, _segment(static.tile_n)
        self._lane, self._first_block = lane, tile.first_step + lane % _SHARERS
        columns = (minimum(tile.column + first, s.n - 1) for first in range(0, static.tile_n, self._segment))
        self._starts = [(tensors[0], row) for row in rows]
        self._starts += [(tensors[1], p.let(column // SCALE_BLOCK * s.scale_pitch, "start")) for column in columns]
        self._current, self._held = (p.array("float32", len(self._starts), name) for name in ("scales", "held_scales"))
        self._load(0, True)

    def take(self, step: Expr) -> None:
        """Make this step's scales the current ones."""
        p = self._p
        source = p.let(self._lane - self._lane % _SHARERS + step % _SHARERS, "source")
        with p.unrolled(len(self._starts)) as at:
            self._current[at] = ptx.shuffle(p, self._held[at], source, "idx")

    def replenish(self, step: Expr) -> None:
        """Once the last of four steps has taken its scales, send for those of the next four."""
        self._load(step + 1, step % _SHARERS == _SHARERS - 1)

    def factor(self, band: int, place: Expr) -> Expr:
        """What multiplies one of a band's partial sums."""
        return self._current[2 * band + place // 2 % 2] * self._current[self._rows + place // (self._segment // 2)]

    def _load(self, step: Expr, when: Expr) -> None:
        block = self._p.let(minimum(self._first_block + step, self._last), "block")
        for at, (tensor, start) in enumerate(self._starts):
            ptx.predicated(
                self._p, "ld.global.b32", self._held[at], tensor.address(start + block), when=when, loads=True
            )


def _real(sums: Array, at: Expr) -> Expr:
    return sums[at] if sums.dtype == "float32" else cast(cast(sums[at], "int32"), "float32")


def _emit(p: Program, static: StaticParams, s: Any) -> None:
    _Kernel(p, static, s).write()


FAMILY = Family("wgmma_scaled", 1, (ScaledMatmul,), KNOBS, _planner, _emit)
