"""Puts the `wgmma` kernel together: what each warp of a block does with the block's tiles."""

import functools
from types import SimpleNamespace
from typing import Any

from tuner.kernels.cuda.gemm.finish import Finish, staged_pitch
from tuner.kernels.cuda.gemm.wgmma.boxes import Boxes
from tuner.kernels.cuda.gemm.wgmma.producer import Producer
from tuner.kernels.cuda.gemm.wgmma.ring import Cursor, Ring
from tuner.kernels.cuda.gemm.wgmma.static import StaticParams
from tuner.kernels.cuda.gemm.wgmma.store import Store, TileStore
from tuner.kernels.cuda.gemm.wgmma.tiles import Progress, Schedule, Tile
from tuner.kernels.cuda.lib import hopper, ptx
from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.cuda.lib.launch import Position, admit_next_kernel, await_previous_kernel, launch
from tuner.kernels.program import Array, Expr, Program, const, every
from tuner.kernels.tir import tirx

_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232
_TURN_BARRIER = 3
OFFSET_MASK = 0x3FFFF
"""In a cluster, the bits of a shared address above these name the block."""
_DEFAULT_SIZES = {
    **dict.fromkeys(("height", "out_height", "box_h", "box_n", "groups"), 1),
    **{f"{name}_{axis}": 1 for name in ("kernel", "stride", "dilation") for axis in "dhw"},
    **dict.fromkeys(("pad_d", "pad_h", "pad_w", "halo_h", "halo_w"), 0),
}
"""The sizes that a plan leaves out where it has no window, no third axis or no groups."""


def emit(p: Program, static: StaticParams, s: Any) -> None:
    Kernel(p, static, s).write()


class Kernel:
    """The families for quantised and grouped products subclass it, and replace some of its parts."""

    schedule_class: type[Schedule] = Schedule
    producer_class: type[Producer] = Producer

    def __init__(self, p: Program, static: StaticParams, s: Any) -> None:
        sizes = {**_DEFAULT_SIZES, "width": s.out_width, "images": s.batch, **vars(s)}
        s = SimpleNamespace(**{"slices": sizes["images"], **sizes})
        self._p, self._static, self._s = p, static, s
        self._ring, self._boxes = Ring(p, static, s), Boxes(p, s)
        self._schedule = self.schedule_class(p, static, s, self._boxes)
        self._producer = self.producer_class(p, static, s, self._ring)
        self._by_plane = Divisor(p, s.plane)

    def write(self) -> None:
        p, static, s = self._p, self._static, self._s
        out = self._new_store() if static.persistent else Finish(p, static.output, s, static.staged[1], static.threads)
        cluster = out.cluster if isinstance(out, Finish) else static.cluster_blocks
        with launch(
            p,
            s.blocks,
            static.threads,
            static.shared_bytes,
            cluster=cluster,
            resident=static.resident,
            await_previous=False,
        ) as at:
            self._ring.place(at.shared)
            self._warp = p.let(ptx.shuffle(p, at.thread // 32, 0, "idx"), "warp")  # known to be the same in all lanes
            self._lane = p.let(at.thread % 32, "lane")
            self._schedule.share(at.block)
            self._set_up(out)
            if isinstance(out, Finish):
                self._run_one_tile(at, out)
            else:
                self._run_persistent(out)
        if isinstance(out, Finish):
            out.add_partial_sums()

    def _new_store(self) -> TileStore:
        return Store(self._p, self._static, self._s, self._ring, self._boxes)

    def _set_up(self, out: TileStore | Finish) -> None:
        """Initialise the barriers and fetch the tensor maps. All of this can overlap the previous kernel."""
        p = self._p
        with p.when(hopper.elect(p)):
            with p.when(self._warp < 4):
                self._ring.initialise(self._warp)
            with p.when(tirx.EQ(self._warp, 4 * self._static.warpgroups)):
                self._producer.warm()
                if not isinstance(out, Finish):
                    out.warm()
        if self._static.cluster_blocks > 1:
            hopper.arrive_cluster(p, publish=False)
            hopper.await_cluster(p)
        else:
            ptx.sync_block(p)

    def _produce(self) -> None:
        p = self._p
        with p.when(tirx.EQ(self._warp, 4 * self._static.warpgroups)), p.when(hopper.elect(p)):
            if hasattr(self._s, "prefetch_steps"):
                self._producer.prefetch(self._schedule, self._s.prefetch_steps)
            await_previous_kernel(p)
            admit_next_kernel(p)
            self._producer.run(self._schedule)

    def _run_persistent(self, store: TileStore) -> None:
        p, static, schedule = self._p, self._static, self._schedule
        with p.when(self._warp >= 4 * static.warpgroups):
            if static.trades_registers:
                hopper.set_registers(p, "dec", _PRODUCER_REGISTERS)
            self._produce()
        with p.otherwise():
            if static.trades_registers:
                hopper.set_registers(p, "inc", _CONSUMER_REGISTERS)
            team, warp = p.divmod(self._warp, 4) if static.pingpong else (0, self._warp)
            store.join(team, warp, self._lane, self._first_row(warp))
            await_previous_kernel(p)
            progress = Progress(p, static, self._s, schedule)
            with p.loop((schedule.tiles - team + static.teams - 1) // static.teams, "done") as done:
                turn = p.let(done * static.teams + team, "turn")
                if static.pingpong and static.counts_steps:
                    with p.when(turn > 0):
                        progress.count(schedule.locate(turn - 1))
                tile = schedule.locate(turn)
                store.begin(tile)
                store.finish(tile, self._multiply(tile, turn, progress, team, warp), done)
                progress.count(tile)
            store.drain()
        if static.cluster_blocks > 1:  # the other block's warps still arrive at this one's barriers
            hopper.arrive_cluster(p, publish=False)
            hopper.await_cluster(p)

    def _locate(self, tile: Tile, row: Expr, column: Expr) -> tuple[Expr, Expr, Expr]:
        """Whether a staged sum has an output, that output's index, and its channel."""
        p, static, s, channels_first = self._p, self._static, self._s, self._static.output.channels_first
        row, column = (column, row) if channels_first else (row, column)
        in_box, place = self._boxes.pixel(row) if static.windowed else (True, (row, 0, 0))
        x, y, image = (p.let(a + b) for a, b in zip(tile.corner, place, strict=True))
        channel = p.let(tile.column + column, "channel")
        pixel = ((tile.matrix * s.images + image if static.volume else image) * s.out_height + y) * s.out_width + x
        exists = every(in_box, x < s.out_width, y < s.out_height, image < s.images, channel < s.n)
        if tile.phase:
            in_phase, pixel = tile.phase.output(image, (y, x))
            exists = every(exists, in_phase)
        channel, channels = tile.group * s.n + channel, s.groups * s.n
        if channels_first:
            image, pixel = self._by_plane.divmod(pixel)
            return exists, p.let((image * channels + channel) * s.plane + pixel, "index"), channel
        return exists, p.let(pixel * channels + channel, "index"), channel

    def _run_one_tile(self, at: Position, finish: Finish) -> None:
        p, static, s = self._p, self._static, self._s
        tile, staged = self._schedule.locate(0), at.shared + static.ring_offset
        rows = static.tile_n if static.output.channels_first else s.box_rows
        locate = functools.partial(self._locate, tile)
        with p.when(self._warp >= 4 * static.warpgroups):
            self._produce()
        with p.otherwise():
            await_previous_kernel(p)
            finish.prefetch(at.thread, static.team_threads, rows, locate)
            sums = self._multiply(tile, 0, Progress(p, static, s, self._schedule), 0, self._warp)
            hopper.sync_threads(p, 1, static.team_threads)  # the sums take the ring's place
            self._stage(sums, staged)
        ptx.sync_warp(p)
        await_previous_kernel(p)
        finish.store(at.thread, staged, rows, locate, self._schedule.rank)

    def _stage(self, sums: Array, staged: Expr) -> None:
        p, static, pitch = self._p, self._static, staged_pitch(self._static.staged[1])
        down, across, run = (4, pitch, 1) if static.output.channels_first else (pitch, 4, 2)
        corner = p.let(staged + (self._first_row(self._warp) + self._lane // 4) * down + self._lane % 4 * 2 * across)
        with p.unrolled(static.bands) as band, p.unrolled(static.tile_n // 8) as part, p.unrolled(4 // run) as piece:
            at = piece * run
            address = corner + (band * 64 + at // 2 * 8) * down + (part * 8 + at % 2) * across
            ptx.store_shared(p, address, sums.run(band * (static.tile_n // 2) + part * 4 + at, run))

    def _first_row(self, warp: Expr) -> Expr:
        return warp // 4 * (64 * self._static.bands) + warp % 4 * 16

    def _new_sums(self) -> Array:
        """They need no first value, since the first product overwrites them."""
        return self._p.array(ptx.fragment_dtype(self._static.dtype), self._static.sums, "sums")

    def _multiply(self, tile: Tile, turn: Expr, progress: Progress, team: Expr, warp: Expr) -> Array:
        """Compute one tile's sums. Each step's products run while the next step's are being issued."""
        p, static, ring = self._p, self._static, self._ring
        sums = self._new_sums()
        at, previous = Cursor(ring, tile, turn, progress), p.variable(0, "previous")
        with p.when(every(static.pingpong, turn > 0)):
            hopper.sync_threads(p, _TURN_BARRIER + team, 256)
        with p.loop(tile.steps, "step") as step:
            hopper.await_barrier(p, ring.filled(at.stage[0]), at.parity[0])
            self._issue(sums, at, warp // 4 * static.bands, const(step, "int32"))
            hopper.await_products(p, 1)
            with p.when(step > 0):
                ring.release(previous[0], self._lane)
            previous[0] = at.stage[0]
            at.advance()
        with p.when(every(static.pingpong, turn + 1 < self._schedule.tiles)):
            hopper.sync_threads(p, _TURN_BARRIER + 1 - team, 256, "arrive")
        hopper.await_products(p, 0)
        hopper.pin(p, sums, static.sums)
        ring.release(previous[0], self._lane)
        return sums

    def _issue(self, sums: Array, at: Cursor, first_band: Expr, step: Expr, bands: int = 0) -> None:
        """Start one step's products, for all of the warpgroup's bands unless `bands` says how many."""
        p, static, s, ring = self._p, self._static, self._s, self._ring
        row = first_band * 64
        if static.halo:  # the swizzle goes by address bits, so a tile may start at any row
            row += at.tap_y[0] * s.dilation_h * (s.box_w + s.halo_w) + at.tap_x[0] * s.dilation_w
        base = ring.shared & OFFSET_MASK
        a = p.let((base + ring.a_offset(at.a_stage[0]) + row * static.k_bytes) // 16, "a")
        b = p.let((base + ring.b_offset(at.stage[0])) // 16, "b")

        def describe(start: Expr, part: Expr, k_major: bool, panel: int) -> Expr:
            """The `part`th 32 bytes of k: further along each row, or 16 rows further down where k runs that way."""
            if k_major:
                return hopper.descriptor(start + part * 2, static.k_bytes)
            return hopper.descriptor(start + part * (2 * panel), 2 * panel, panel * static.k_bytes)

        hopper.begin_products(p)
        with p.unrolled(static.k_bytes // 32) as part, p.unrolled(bands or static.bands) as band:
            hopper.wgmma(
                p,
                static.dtype,
                sums.run(band * (static.tile_n // 2), static.tile_n // 2),
                describe(a + band * (4 * static.k_bytes), part, static.k_major[0], 64),
                describe(b, part, static.k_major[1], static.panel_n),
                tirx.Or(const(part, "int32") > 0, step > 0),
                (not static.k_major[0], not static.k_major[1]),
            )
        hopper.commit_products(p)
