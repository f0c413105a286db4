"""Puts the `attention_wgmma` kernel together: which tiles a block takes, and what its warpgroups do with them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tuner.kernels.cuda.attention.output import Output
from tuner.kernels.cuda.attention.softmax import Softmax
from tuner.kernels.cuda.attention.tiles import Tile, Tiles
from tuner.kernels.cuda.attention.wgmma.producer import Producer
from tuner.kernels.cuda.attention.wgmma.rings import Rings
from tuner.kernels.cuda.attention.wgmma.static import StaticParams
from tuner.kernels.cuda.lib import hopper, ptx
from tuner.kernels.cuda.lib.launch import admit_next_kernel, await_previous_kernel, launch
from tuner.kernels.program import Expr, Program, const
from tuner.kernels.tir import tirx

_FIRST_TURN_BARRIER = 1


def emit(p: Program, static: StaticParams, s: Any) -> None:
    tiles = Tiles(p, static.variant, s, static.tile_n)
    producer, output = Producer(tiles, static), Output(tiles)
    consumer_warps, traded = 4 * static.warpgroups, static.traded_registers
    with launch(p, s.blocks, static.threads, static.shared_bytes, resident=static.resident, await_previous=False) as at:
        rings = Rings.at(p, static, at.shared)
        warp = p.let(ptx.shuffle(p, at.thread // 32, 0, "idx"), "warp")  # known to be the same in all lanes
        lane = p.let(at.thread % 32, "lane")
        with p.when(hopper.elect(p)):
            for number, ring in enumerate((rings.q, rings.k, rings.v)):
                with p.when(tirx.EQ(warp, number)):
                    ring.initialise(consumer_warps)
            with p.when(tirx.EQ(warp, consumer_warps)):
                hopper.init_barrier(p, rings.spare_barrier, 1)
                producer.warm()
            hopper.publish_barriers(p)
        ptx.sync_block(p)
        with p.when(warp >= consumer_warps):
            if traded:
                hopper.set_registers(p, "dec", traded[0])
            with p.when(tirx.EQ(warp, consumer_warps)):
                producer.join(rings, lane)
                await_previous_kernel(p)
                admit_next_kernel(p)
                with _each_tile(tiles, at.block) as tile:
                    producer.load(tile)
        with p.otherwise():
            if traded:
                hopper.set_registers(p, "inc", traded[1])
            consumer = _Consumer(tiles, static, rings, warp, lane)
            await_previous_kernel(p)
            with _each_tile(tiles, at.block) as tile:
                consumer.attend(tile, output)
    output.merge()


@contextmanager
def _each_tile(tiles: Tiles, block: Expr) -> Iterator[Tile]:
    """Tiles are dealt to the blocks forwards and backwards in turn, which evens out their falling lengths."""
    p, blocks = tiles.p, tiles.s.blocks
    number, step = p.variable(block, "number"), p.variable(2 * (blocks - block) - 1, "step")
    with p.while_(number[0] < tiles.count):
        yield tiles.locate(number[0])
        number[0], step[0] = number[0] + step[0], 2 * blocks - step[0]


class _Consumer:
    """One warpgroup, which takes 64 rows of each tile."""

    def __init__(self, tiles: Tiles, static: StaticParams, rings: Rings, warp: Expr, lane: Expr) -> None:
        p = self._p = tiles.p
        self._tiles, self._static, self._rings, self._warp, self._lane = tiles, static, rings, warp, lane
        self._warpgroup = p.let(warp // 4, "warpgroup")
        self._scores, self._sums = (
            p.array("float32", static.tile_n // 2, "scores"),
            p.array("float32", static.width // 2, "sums"),
        )
        self._weights = p.array("uint32", static.tile_n // 4, "weights")
        with p.when(tirx.EQ(self._warpgroup, static.warpgroups - 1)):
            self._pass_turn()

    def attend(self, tile: Tile, output: Output) -> None:
        """Each turn of the loop takes one block's keys and the previous block's values."""
        p, static, rings = self._p, self._static, self._rings
        softmax = Softmax(self._tiles, tile, 16 * self._warp, self._lane)
        mask = softmax.fetch_mask(tile.first_key)
        rings.q.await_filled()
        rings.k.await_filled()
        self._start_scores()
        self._finish_scores(0)
        softmax.update(self._scores, tile.first_key, mask)
        softmax.round_weights(self._scores, self._weights)
        with p.loop(tile.blocks - 1, "done") as done:
            key = p.let(tile.first_key + (done + 1) * static.tile_n, "key")
            mask = softmax.fetch_mask(key)
            rings.k.await_filled()
            self._await_turn()
            if static.overlap:
                self._start_scores()
                self._start_sums(done)
            else:
                self._start_sums(done)
                self._finish_sums()
                self._start_scores()
            self._pass_turn()
            self._finish_scores(int(static.overlap))
            softmax.update(self._scores, key, mask)
            if static.overlap:
                # This wait passes at once. Without a branch here, ptxas moves the next wait ahead of the softmax.
                rings.v.await_filled()
                self._finish_sums()
            softmax.rescale(self._sums, static.width // 2)
            softmax.round_weights(self._scores, self._weights)
        rings.q.release(self._lane)
        self._start_sums(tile.blocks - 1)
        self._finish_sums()
        output.store_fragments(tile, softmax, self._sums, static.width, self._lane)

    def _start_scores(self) -> None:
        p, static, row_bytes = self._p, self._static, self._static.row_bytes
        q = p.let((self._rings.q.address + self._warpgroup * (64 * row_bytes)) // 16, "q")
        k = p.let(self._rings.k.address // 16, "k")
        hopper.begin_products(p)
        with p.unrolled(static.width // 16) as step:
            panel, within = step // (row_bytes // 32), step % (row_bytes // 32) * 2
            left = hopper.descriptor(q + panel * (static.tile_m * row_bytes // 16) + within, row_bytes)
            right = hopper.descriptor(k + panel * (static.tile_n * row_bytes // 16) + within, row_bytes)
            scores = self._scores.run(0, static.tile_n // 2)
            hopper.wgmma(p, static.variant.dtype, scores, left, right, const(step, "int32") > 0, (False, False))
        hopper.commit_products(p)

    def _finish_scores(self, later_products: int) -> None:
        hopper.await_products(self._p, later_products)
        hopper.pin(self._p, self._scores, self._static.tile_n // 2)
        self._rings.k.release(self._lane)

    def _start_sums(self, blocks_done: Expr) -> None:
        p, static, row_bytes = self._p, self._static, self._static.row_bytes
        self._rings.v.await_filled()
        v = p.let(self._rings.v.address // 16, "v")
        hopper.begin_products(p)
        with p.unrolled(static.tile_n // 16) as step:
            right = hopper.descriptor(v + step * row_bytes, row_bytes, static.tile_n * row_bytes)
            adds = tirx.Or(const(step, "int32") > 0, const(blocks_done, "int32") > 0)
            sums, left = self._sums.run(0, static.width // 2), self._weights.run(4 * step, 4)
            hopper.wgmma(p, static.variant.dtype, sums, left, right, adds, (False, True))
        hopper.commit_products(p)

    def _finish_sums(self) -> None:
        hopper.await_products(self._p, 0)
        hopper.pin(self._p, self._sums, self._static.width // 2)
        self._rings.v.release(self._lane)

    def _await_turn(self) -> None:
        if self._static.pingpong:
            hopper.sync_threads(self._p, _FIRST_TURN_BARRIER + self._warpgroup, 256)

    def _pass_turn(self) -> None:
        if self._static.pingpong:
            following = (self._warpgroup + 1) % self._static.warpgroups
            hopper.sync_threads(self._p, _FIRST_TURN_BARRIER + following, 256, "arrive")
