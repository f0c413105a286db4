"""The one thread that keeps the copy engine filling the ring."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tuner.kernels.cuda.gemm.wgmma.repack import readable
from tuner.kernels.cuda.gemm.wgmma.ring import Cursor, Ring
from tuner.kernels.cuda.gemm.wgmma.static import StaticParams
from tuner.kernels.cuda.lib import hopper
from tuner.kernels.program import Expr, Program, select
from tuner.kernels.tir import tirx


class Tile(NamedTuple):
    matrix: Expr
    corner: tuple[Expr, Expr, Expr]
    """The x, y and image of its first output."""
    column: Expr


class Producer:
    """Writes the loads that fill the ring. Create it outside the launch."""

    def __init__(self, p: Program, static: StaticParams, s: Any, ring: Ring) -> None:
        self._p, self._static, self._s, self._ring = p, static, s, ring
        taps, tf32 = s.kernel_h * s.kernel_w, static.dtype == "float32"
        a, b = (readable(p, name, repack, s) for name, repack in zip("ab", static.repacks, strict=True))
        a_depth, b_depth = (s.padded_depth if repack else s.depth for repack in static.repacks)
        if static.k_major[0]:
            shape = (a_depth, s.width, s.height, s.images)
            box = (
                static.depth,
                (s.box_w - 1) * s.stride_w + 1 + s.halo_w,
                (s.box_h - 1) * s.stride_h + 1 + s.halo_h,
                s.box_n,
            )
        else:
            shape, box = (s.width, s.depth, 1, s.images), (64, static.depth, 1, 1)
        self._a = hopper.TensorMap(p, a, shape, box, (1, s.stride_w, s.stride_h, 1), tf32=tf32)
        if static.k_major[1]:
            shape, box = (b_depth, taps, s.n, s.batch), (static.depth, 1, static.tile_n, 1)
        else:
            shape, box = (s.n, 1, s.depth, s.batch), (static.panel_n, 1, static.depth, 1)
        self._b = hopper.TensorMap(p, b, shape, box, tf32=tf32)

    def warm(self) -> None:
        self._a.warm()
        self._b.warm()

    def _a_boxes(self, tile: Tile, at: Cursor) -> Iterator[tuple[int, tuple[Expr, ...]]]:
        """Each box of one step, with its offset in the stage."""
        static, s, (x, y, image), k = self._static, self._s, tile.corner, at.chunk[0] * self._static.depth
        if not static.k_major[0]:
            yield from ((row * static.k_bytes, (x + row, k, 0, image)) for row in range(0, static.tile_m, 64))
        elif static.windowed:
            x = x * s.stride_w - s.pad_w + at.tap_x[0] * s.dilation_w
            yield 0, (k, x, y * s.stride_h - s.pad_h + at.tap_y[0] * s.dilation_h, image)
        else:
            yield 0, (k, x, y, image)

    def _b_boxes(self, tile: Tile, at: Cursor) -> Iterator[tuple[int, tuple[Expr, ...]]]:
        static, k = self._static, at.chunk[0] * self._static.depth
        if static.k_major[1]:
            yield (
                0,
                (k, at.tap_y[0] * self._s.kernel_w + at.tap_x[0] if static.windowed else 0, tile.column, tile.matrix),
            )
        else:
            for column in range(0, static.tile_n, static.panel_n):
                yield column * static.k_bytes, (tile.column + column, 0, k, tile.matrix)

    def run(self, tiles: Expr, locate: Callable[[Expr], Tile], first_step: Expr, steps: Expr, rank: Expr) -> None:
        p, static, ring = self._p, self._static, self._ring
        with p.loop(tiles, "turn") as turn:
            tile, at = locate(turn), Cursor(ring, turn, first_step)
            with p.loop(steps, "step") as step:
                needs_a = at.tap_x[0] + at.tap_y[0] == 0 if static.halo else True
                barrier = p.let(ring.filled(at.stage[0]), "barrier")
                hopper.await_barrier(p, ring.emptied(at.stage[0]), 1 - at.parity[0])
                hopper.expect_bytes(p, barrier, static.b_bytes + select(needs_a, self._s.a_bytes, 0))
                for tensor, boxes, offset, needed, blocks in (
                    (self._a, self._a_boxes, ring.a_offset(at.a_stage[0]), needs_a, static.cluster[1]),
                    (self._b, self._b_boxes, ring.b_offset(at.stage[0]), True, static.cluster[0]),
                ):
                    # Blocks that share an operand take turns to load it for both.
                    with p.when(needed), p.when(blocks == 1 or tirx.EQ(step % 2, rank)):
                        for place, corner in boxes(tile, at):
                            tensor.load(ring.shared + offset + place, corner, barrier, blocks)
                at.advance()
