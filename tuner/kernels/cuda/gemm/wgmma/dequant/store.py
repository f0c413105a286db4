"""Stores the tiles of a transposed product straight from registers, in which a thread has neighbouring channels."""

import math
from typing import Any

from tuner.kernels.cuda.gemm.wgmma.static import StaticParams
from tuner.kernels.cuda.gemm.wgmma.tiles import Tile
from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.epilogue import Epilogue
from tuner.kernels.program import Array, Expr, Program, every, minimum

_RESIDUALS_IN_FLIGHT = 16


def sum_at(static: StaticParams, row: Expr, channel: Expr) -> Expr:
    """The place among a thread's sums of one of its output rows and one of its channels."""
    return channel // 2 * (static.tile_n // 2) + row // 2 * 4 + channel % 2 * 2 + row % 2


def output_row(row: Expr, lane: Expr) -> Expr:
    """Which of the tile's output rows is this one of a thread's."""
    return row // 2 * 8 + lane % 4 * 2 + row % 2


class RegisterStore:
    """A `TileStore` that needs no shared memory."""

    def __init__(self, p: Program, static: StaticParams, s: Any) -> None:
        self._p, self._static, self._s = p, static, s
        self._epilogue = Epilogue(p, static.output.epilogue, static.output.dtype)
        self._channels = 2 * static.bands
        self._vector = min(self._channels, static.output.vector)

    def warm(self) -> None:
        """It has no descriptor to fetch."""

    def drain(self) -> None:
        """No copy reads shared memory."""

    def join(self, team: Expr, warp: Expr, lane: Expr, first_row: Expr) -> None:
        self._lane, self._first_channel = lane, self._static.variation.first_channel(warp * 32 + lane)

    def begin(self, tile: Tile) -> None:
        p, bias = self._p, self._epilogue.tensors.get("bias")
        self._channel = p.let(tile.corner[0] + self._first_channel, "channel")
        self._biases = p.filled("uint16", self._channels, "biases")
        if bias:
            with p.unrolled(self._channels) as at:
                self._biases[at] = bias[minimum(self._channel + at, self._s.out_width - 1)]

    def finish(self, tile: Tile, sums: Array, tiles_done: Expr) -> None:
        """Rows go in batches, so that the loads of a batch's residuals are in flight together."""
        p, static, s, vector, dtype = self._p, self._static, self._s, self._vector, self._static.output.dtype
        batch = math.gcd(static.tile_n // 4, _RESIDUALS_IN_FLIGHT // vector)
        residuals, values = p.array("float32", batch * vector, "residuals"), p.array("float32", vector, "values")
        with p.unrolled(self._channels // vector) as run, p.unrolled(static.tile_n // 4 // batch) as turn:
            channel = self._channel + run * vector
            rows = [tile.column + output_row(turn * batch + at, self._lane) for at in range(batch)]
            if "residual" in self._epilogue.steps:
                for at, row in enumerate(rows):
                    place = minimum(row, s.n - 1) * s.out_width + minimum(channel, s.out_width - vector)
                    loaded = self._epilogue.load("residual", place, vector)
                    with p.unrolled(vector) as lane:
                        residuals[at * vector + lane] = loaded[lane]
            with p.unrolled(batch) as at:
                with p.unrolled(vector) as lane:
                    bias = ptx.widen(p, self._biases[run * vector + lane], dtype)
                    total = sums[sum_at(static, turn * batch + at, run * vector + lane)]
                    values[lane] = self._epilogue.apply(
                        total, {"bias": bias, "residual": residuals[at * vector + lane]}
                    )
                row = p.let(tile.column + output_row(turn * batch + at, self._lane), "row")
                with p.when(every(row < s.n, channel < s.out_width)):
                    ptx.store_values(
                        p, self._epilogue.tensors["out"], row * s.out_width + channel, values, vector, dtype
                    )
