"""The ring of stages between the producer and the warpgroups that multiply.

Each stage has a barrier that opens when its bytes have landed, and one that opens when every warp has finished with it.
"""

from typing import Any

from tuner.kernels.cuda.gemm.wgmma.static import MAX_STAGES, StaticParams
from tuner.kernels.cuda.gemm.wgmma.tiles import Progress, Tile
from tuner.kernels.cuda.lib import hopper
from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.program import Expr, Program, select


class Ring:
    """Addresses in the ring. Create it outside the launch, and `place` it inside."""

    def __init__(self, p: Program, static: StaticParams, s: Any) -> None:
        self.p, self.static, self.s = p, static, s
        self.by_stages, self.by_a_stages = Divisor(p, s.stages), Divisor(p, s.a_stages)
        self.by_kernel_w, self.by_taps = Divisor(p, s.kernel_w), Divisor(p, s.kernel_h * s.kernel_w)

    def place(self, shared: Expr) -> None:
        self.shared = shared

    def filled(self, stage: Expr) -> Expr:
        return self.shared + 8 * stage

    def emptied(self, stage: Expr) -> Expr:
        return self.filled(MAX_STAGES + stage)

    def residual_landed(self, team: Expr) -> Expr:
        return self.filled(2 * MAX_STAGES + team)

    def a_offset(self, stage: Expr) -> Expr:
        return self.static.ring_offset + stage * self.s.a_pitch

    def b_offset(self, stage: Expr) -> Expr:
        return self.a_offset(self.s.a_stages) + stage * self.static.b_bytes

    def initialise(self, warp: Expr) -> None:
        """One thread in each of four warps calls this. Barriers are set up one at a time, even by a whole warp."""
        p, static = self.p, self.static
        with p.loop((self.s.stages + 3) // 4, rolled=False) as turn:
            hopper.init_barrier(p, self.filled(turn * 4 + warp), 1)
            hopper.init_barrier(p, self.emptied(turn * 4 + warp), static.team_threads // 32 * static.cluster_blocks)
        if static.slots and "residual" in static.output.epilogue:
            hopper.init_barrier(p, self.residual_landed(warp), 1)
        hopper.publish_barriers(p)

    def release(self, stage: Expr, lane: Expr) -> None:
        """A warp tells every producer that writes to this stage that it is done with it."""
        blocks = self.static.cluster_blocks
        with self.p.when(lane < blocks):
            hopper.arrive(self.p, self.emptied(stage), lane if blocks > 1 else None)


class Cursor:
    """A place in the ring, and the filter tap and slice of channels that belong there."""

    def __init__(self, ring: Ring, tile: Tile, turn: Expr, progress: Progress) -> None:
        p, s = ring.p, ring.s
        self._ring, self._p, self._s = ring, p, s
        self._kernel_h, self._kernel_w = (axis.kernel for axis in tile.axes)
        laps, stage = ring.by_stages.divmod(progress.steps(turn))
        self.stage, self.parity = p.variable(stage, "stage"), p.variable(laps % 2, "parity")
        self.a_stage = self.stage
        if ring.static.halo:
            if (loads := progress.loads(turn)) is None:
                loads, _ = ring.by_taps.divmod(progress.steps(turn))
            self.a_stage = p.variable(ring.by_a_stages.divmod(loads)[1], "a_stage")
        if tile.phase is None:
            chunk, tap = ring.by_taps.divmod(tile.first_step)
            y, x = ring.by_kernel_w.divmod(tap)
        elif ring.static.slots:
            chunk = y = x = 0
        else:
            chunk, tap = p.divmod(tile.first_step, tile.phase.taps)
            y, x = p.divmod(tap, self._kernel_w)
        self.chunk, self.tap_y, self.tap_x = p.variable(chunk, "chunk"), p.variable(y, "tap_y"), p.variable(x, "tap_x")

    def advance(self) -> None:
        p, s = self._p, self._s
        lapped = p.let(self.stage[0] + 1 == s.stages, "lapped")
        self.stage[0] = select(lapped, 0, self.stage[0] + 1)
        self.parity[0] = select(lapped, 1 - self.parity[0], self.parity[0])
        if not self._ring.static.windowed:
            self.chunk[0] = self.chunk[0] + 1
            return
        line_done = p.let(self.tap_x[0] + 1 == self._kernel_w, "line_done")
        self.tap_x[0] = select(line_done, 0, self.tap_x[0] + 1)
        self.tap_y[0] = select(line_done, self.tap_y[0] + 1, self.tap_y[0])
        window_done = p.let(self.tap_y[0] == self._kernel_h, "window_done")
        self.tap_y[0] = select(window_done, 0, self.tap_y[0])
        self.chunk[0] = select(window_done, self.chunk[0] + 1, self.chunk[0])
        if self._ring.static.halo:
            following = select(self.a_stage[0] + 1 == s.a_stages, 0, self.a_stage[0] + 1)
            self.a_stage[0] = select(window_done, following, self.a_stage[0])
