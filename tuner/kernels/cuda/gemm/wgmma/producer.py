"""The one thread that keeps the copy engine filling the ring."""

from collections.abc import Iterator
from typing import Any

from tuner.kernels.cuda.gemm.wgmma.repack import readable
from tuner.kernels.cuda.gemm.wgmma.ring import Cursor, Ring
from tuner.kernels.cuda.gemm.wgmma.static import StaticParams
from tuner.kernels.cuda.gemm.wgmma.tiles import Progress, Schedule, Tile
from tuner.kernels.cuda.lib import hopper
from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.family import ceil_div
from tuner.kernels.program import Array, Expr, Program, minimum, select
from tuner.kernels.tir import tirx

Load = tuple[hopper.TensorMap | hopper.Runs, int, tuple[Expr, ...]]
"""A box of a tensor: the tensor, the box's offset in the stage, and its corner."""


class Producer:
    """Writes the loads that fill the ring. Create it outside the launch."""

    def __init__(self, p: Program, static: StaticParams, s: Any, ring: Ring) -> None:
        self._p, self._static, self._s, self._ring = p, static, s, ring
        self._tf32 = static.dtype == "float32"
        self._map_operands()

    def _map_operands(self) -> None:
        p, static, s = self._p, self._static, self._s
        self._a: hopper.TensorMap | hopper.Runs
        a, *weights = readable(p, static.repacks, static.output.gate, s)
        a_depth, b_depth = (s.padded_depth if repack else s.depth for repack in static.repacks)
        self._a, self._b = self._map_data(a, a_depth), [self._map_weights(b, b_depth) for b in weights]
        if static.volume:
            self._by_chunks = Divisor(p, ceil_div(s.depth, static.depth))

    def _map_data(self, a: Array, depth: Expr) -> hopper.TensorMap:
        p, static, s, steps = self._p, self._static, self._s, (1, self._s.stride_w, self._s.stride_h)
        if not static.k_major[0]:
            return hopper.TensorMap(p, a, (s.width, s.depth, 1, s.images), (64, static.depth, 1, 1), (*steps, 1))
        width = s.box_w if static.pieces == 1 else static.tile_m // static.pieces
        box = (static.depth, (width - 1) * s.stride_w + 1 + s.halo_w, (s.box_h - 1) * s.stride_h + 1 + s.halo_h)
        if not static.five_axes:
            shape = (depth, s.width, s.height, s.images)
            return hopper.TensorMap(p, a, shape, (*box, s.box_n), (*steps, 1), tf32=self._tf32)
        pixel, image = depth * s.groups, s.width * s.height
        return hopper.TensorMap(
            p,
            a,
            (depth, s.width, s.height, s.slices, s.batch * s.slices * image * s.groups),
            (*box, (s.box_n - 1) * s.stride_d + 1, 1),
            (*steps, s.stride_d, 1),
            strides=(pixel, pixel * s.width, pixel * image, depth),
            tf32=self._tf32,
        )

    def _map_weights(self, b: Array, depth: Expr) -> hopper.TensorMap:
        p, static, s, repack = self._p, self._static, self._s, self._static.repacks[1]
        taps = s.filter_h * s.filter_w if static.transposed else s.kernel_d * s.kernel_h * s.kernel_w
        matrices = s.groups if static.five_axes else s.batch
        if not static.k_major[1]:
            return hopper.TensorMap(p, b, (s.n, taps, s.depth, matrices), (static.panel_n, 1, static.depth, 1))
        strides = (depth * s.n, depth, depth * s.n * taps) if repack and repack.taps_outermost else None
        box = (static.depth, 1, static.out_n, 1)
        return hopper.TensorMap(p, b, (depth, taps, s.n, matrices), box, strides=strides, tf32=self._tf32)

    def warm(self) -> None:
        for tensor in (self._a, *self._b):
            tensor.warm()

    def _a_loads(self, tile: Tile, at: Cursor, tap_z: Expr, k: Expr) -> Iterator[Load]:
        static, s, (x, y, image), (down, across) = self._static, self._s, tile.corner, tile.axes
        if not static.k_major[0]:
            yield from ((self._a, row * static.k_bytes, (x + row, k, 0, image)) for row in range(0, static.tile_m, 64))
            return
        if static.windowed:
            x = x * across.stride - across.pad + at.tap_x[0] * across.dilation
            y = y * down.stride - down.pad + at.tap_y[0] * down.dilation
        outer: tuple[Expr, ...] = (y, image)
        if static.five_axes:
            start = tile.matrix * (s.slices * s.height * s.width * s.groups) + tile.group
            outer = (y, image * s.stride_d - s.pad_d + tap_z * s.dilation_d, start)
        for row in range(0, static.tile_m, static.tile_m // static.pieces):
            yield self._a, row * static.k_bytes, (k, x + row * across.stride, *outer)

    def _b_loads(self, tile: Tile, at: Cursor, tap_z: Expr, k: Expr) -> Iterator[Load]:
        static, s = self._static, self._s
        matrix, tap = tile.group if static.five_axes else tile.matrix, 0
        if tile.phase:
            tap = tile.phase.filter_tap((at.tap_y[0], at.tap_x[0]))
        elif static.windowed:
            tap = (tap_z * s.kernel_h + at.tap_y[0]) * s.kernel_w + at.tap_x[0]
        if static.k_major[1]:
            for half, b in enumerate(self._b):
                yield b, half * static.out_n * static.k_bytes, (k, tap, tile.column, matrix)
        else:
            for column in range(0, static.tile_n, static.panel_n):
                yield self._b[0], column * static.k_bytes, (tile.column + column, tap, k, matrix)

    def prefetch(self, schedule: Schedule, steps: Expr) -> None:
        """Start the first tile's first weights towards L2, so that memory is busy while the previous kernel ends."""
        p, tile = self._p, schedule.locate(0)
        at = Cursor(self._ring, tile, 0, Progress(p, self._static, self._s, schedule))
        loads = self._a_loads if self._static.swapped else self._b_loads
        with p.loop(minimum(steps, tile.steps), "step") as step:
            for tensor, _, corner in loads(tile, at, 0, (tile.first_step + step) * self._static.depth):
                tensor.prefetch(corner)

    def run(self, schedule: Schedule) -> None:
        p, static, ring = self._p, self._static, self._ring
        progress = Progress(p, static, self._s, schedule)
        with p.loop(schedule.tiles, "turn") as turn:
            tile = schedule.locate(turn)
            at = Cursor(ring, tile, turn, progress)
            with p.loop(tile.steps, "step") as step:
                needs_a = at.tap_x[0] + at.tap_y[0] == 0 if static.halo else True
                tap_z, chunk = self._by_chunks.divmod(at.chunk[0]) if static.volume else (0, at.chunk[0])
                barrier = p.let(ring.filled(at.stage[0]), "barrier")
                hopper.await_barrier(p, ring.emptied(at.stage[0]), 1 - at.parity[0])
                hopper.expect_bytes(p, barrier, static.b_bytes + select(needs_a, self._s.a_bytes, 0))
                for loads, offset, needed, blocks in (
                    (self._a_loads, ring.a_offset(at.a_stage[0]), needs_a, static.cluster[1]),
                    (self._b_loads, ring.b_offset(at.stage[0]), True, static.cluster[0]),
                ):
                    # Blocks that share an operand take turns to load it for both.
                    with p.when(needed), p.when(blocks == 1 or tirx.EQ(step % 2, schedule.rank)):
                        for tensor, place, corner in loads(tile, at, tap_z, chunk * static.depth):
                            tensor.load(ring.shared + offset + place, corner, barrier, blocks)
                at.advance()
            progress.count(tile)
