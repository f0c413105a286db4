"""A team's epilogue: sums are finished in registers, laid out in slots of shared memory, and stored by the copy engine.

The bias is fetched, and the residual copied into the slots, while the tile is still being multiplied.
"""

from typing import Any, Protocol

from tuner.kernels.cuda.gemm.wgmma.boxes import Boxes
from tuner.kernels.cuda.gemm.wgmma.ring import Ring
from tuner.kernels.cuda.gemm.wgmma.static import BARRIER_BYTES, StaticParams
from tuner.kernels.cuda.gemm.wgmma.tiles import Tile
from tuner.kernels.cuda.lib import hopper, ptx
from tuner.kernels.cuda.lib.epilogue import Epilogue, activate
from tuner.kernels.family import ceil_div
from tuner.kernels.program import Array, Expr, Program, cast, minimum, select
from tuner.kernels.tir import tirx
from warmtune._runtime.dtypes import size_in_bytes


class TileStore(Protocol):
    """Takes a persistent block's sums to the output."""

    def warm(self) -> None: ...
    def join(self, team: Expr, warp: Expr, lane: Expr, first_row: Expr) -> None: ...
    def begin(self, tile: Tile) -> None: ...
    def finish(self, tile: Tile, sums: Array, tiles_done: Expr) -> None: ...
    def drain(self) -> None: ...


class Store:
    """Stores tiles through the copy engine.

    Create it outside the launch, and have each consumer thread `join` it inside.
    """

    def __init__(self, p: Program, static: StaticParams, s: Any, ring: Ring, boxes: Boxes) -> None:
        self._p, self._static, self._s, self._ring, self._boxes = p, static, s, ring, boxes
        self._epilogue = Epilogue(p, static.output.epilogue, static.output.dtype)
        self._item = size_in_bytes(static.output.dtype)
        tensors = self._epilogue.tensors
        self._maps = {name: self._map(tensors[name]) for name in tensors if name != "bias"}
        self._bias = tensors.get("bias")

    def _map(self, tensor: Array) -> hopper.TensorMap:
        """A phase's pixels are a stride apart, and the fifth axis leads to the first of them."""
        p, static, s = self._p, self._static, self._s
        shape, box = (s.n, s.out_width, s.out_height, s.images), (static.chunk_n, s.box_w, s.box_h, s.box_n)
        if not static.five_axes:
            return hopper.TensorMap(p, tensor, shape, box)
        across = s.out_channels * (s.spacing_w if static.transposed else 1)
        down = across * s.out_width * (s.spacing_h if static.transposed else 1)
        strides = (across, down, down * s.out_height, s.n)
        return hopper.TensorMap(p, tensor, (*shape, s.outputs // s.n), (*box, 1), strides=strides)

    def warm(self) -> None:
        for tensor_map in self._maps.values():
            tensor_map.warm()

    def join(self, team: Expr, warp: Expr, lane: Expr, first_row: Expr) -> None:
        """Work out this thread's places in the slots.

        `warp` counts within the team, and `first_row` is that of the warp's first band.
        """
        p, static, shared = self._p, self._static, self._ring.shared
        self._team, self._lane, self._thread = team, lane, warp * 32 + lane
        self._leads = tirx.EQ(self._thread, 0)
        self._slots = p.let(shared + static.slots_offset + team * (static.slots * static.chunk_bytes), "slots")
        self._biases = p.let(shared + BARRIER_BYTES + team * (4 * static.tile_n), "biases")
        # `stmatrix` takes 16 rows by 16 columns from a warp. Wider types go as pairs, to two rows from each lane.
        rows, place = ((lane % 16,), lane // 16 * 16) if self._item == 2 else ((lane // 4, lane // 4 + 8), lane % 4 * 8)
        self._places = p.array("int32", static.bands * len(rows), "places")
        for band in range(static.bands):
            for half, row in enumerate(rows):
                self._places[band * len(rows) + half] = self._swizzled(first_row + band * 64 + row, place)

    def _swizzled(self, row: Expr, place: Expr) -> Expr:
        p, static, s = self._p, self._static, self._s
        if (
            static.halo
        ):  # close the gaps that the halo leaves; its rows go to the last one, which is then beyond the box
            is_output, (x, y, image) = self._boxes.pixel(row)
            row = select(is_output, (image * s.box_h + y) * s.box_w + x, static.tile_m - 1)
        row_bytes = static.chunk_n * self._item
        start = p.let(row * row_bytes)
        return (start + place) ^ (start // 128 % (row_bytes // 16) * 16)

    def _corner(self, tile: Tile, chunk: Expr) -> tuple[Expr, ...]:
        corner, s = (tile.column + chunk * self._static.chunk_n, *tile.corner), self._s
        if not self._static.five_axes:
            return corner
        pixel = tile.phase.output(0, (0, 0))[1] if tile.phase else tile.matrix * s.images * s.out_height * s.out_width
        return (*corner, pixel * s.groups + tile.group)

    def begin(self, tile: Tile) -> None:
        p, static, s = self._p, self._static, self._s
        if self._bias:
            self._held = p.array(self._bias.dtype, ceil_div(static.tile_n, static.team_threads), "held_bias")
            with p.unrolled(ceil_div(static.tile_n, static.team_threads)) as at:
                column = minimum(tile.column + at * static.team_threads + self._thread, s.n - 1)
                self._held[at] = self._bias[tile.group * s.n + column]
        if "residual" in self._maps:
            with p.when(self._leads):
                barrier = self._ring.residual_landed(self._team)
                hopper.await_stores(p, 0)
                hopper.expect_bytes(p, barrier, s.box_w * s.box_h * s.box_n * (static.tile_n * self._item))
                with p.unrolled(static.slots) as chunk:
                    self._maps["residual"].load(
                        self._slots + chunk * static.chunk_bytes, self._corner(tile, chunk), barrier
                    )

    def finish(self, tile: Tile, sums: Array, tiles_done: Expr) -> None:
        p, static = self._p, self._static
        if self._bias:
            with p.unrolled(ceil_div(static.tile_n, static.team_threads)) as at:
                column = at * static.team_threads + self._thread
                value = ptx.widen(p, self._held[at], static.output.dtype)
                ptx.store_shared(p, self._biases + 4 * column, [value], column < static.tile_n)
        self._free_slots(0)
        if "residual" in self._maps:
            hopper.await_barrier(p, self._ring.residual_landed(self._team), tiles_done % 2)
        with p.unrolled(static.out_n // static.chunk_n) as chunk:
            with p.when(chunk >= static.slots):
                self._free_slots(static.slots - 1)
            slot = p.let(self._slots + chunk % static.slots * static.chunk_bytes, "slot")
            with p.unrolled(static.chunk_n // 16) as part:
                self._write(sums, slot, chunk * (static.chunk_n // 16) + part, part * (16 * self._item))
            hopper.publish_to_copy_engine(p)
            hopper.sync_threads(p, 1 + self._team, static.team_threads)
            self._send(tile, slot, chunk)

    def _send(self, tile: Tile, slot: Expr, chunk: Expr) -> None:
        """Store one chunk of the tile, which the whole team has written to this slot."""
        with self._p.when(self._leads):
            self._maps["out"].store(slot, self._corner(tile, chunk))

    def drain(self) -> None:
        """Wait for the last stores, since shared memory has to outlive the copies that read it."""
        with self._p.when(self._leads):
            hopper.await_stores(self._p, 0)

    def _free_slots(self, pending: int) -> None:
        with self._p.when(self._leads):
            hopper.await_stores(self._p, pending)
        hopper.sync_threads(self._p, 1 + self._team, self._static.team_threads)

    def _total(self, value: Expr, band: Expr, at: Expr) -> Expr:
        """What enters the epilogue for one of the eight sums that a thread has in a band of 16 columns."""
        return value

    def _write(self, sums: Array, slot: Expr, part: Expr, shift: Expr) -> None:
        """Finish the tile's `part`th 16 columns. In each band a thread has four pairs of them: two rows, twice."""
        p, static, dtype = self._p, self._static, self._static.output.dtype
        values, bias, residual = (p.array(static.output.sum_dtype, 8, name) for name in ("values", "bias", "residual"))
        words, sums_dtype = p.array("uint32", 4, "words"), "float32" if sums.dtype == "float32" else "int32"
        if self._bias:
            with p.unrolled(2) as side:
                ptx.load_shared(
                    p, bias.run(side * 2, 2), self._biases + (part * 16 + side * 8 + self._lane % 4 * 2) * 4
                )
        with p.unrolled(static.bands) as band:

            def address(pair: Expr) -> Expr:
                if self._item == 2:
                    return slot + (self._places[band] ^ shift)
                return slot + (self._places[band * 2 + pair % 2] ^ (shift + pair // 2 * 32))

            if "residual" in self._maps and self._item == 2:
                ptx.load_matrices(p, words.run(0, 4), address(0))
            with p.unrolled(4) as pair:
                if "residual" in self._maps and self._item == 2:
                    residual[2 * pair], residual[2 * pair + 1] = ptx.unpack_pair(p, words[pair], dtype)
                elif "residual" in self._maps:
                    ptx.load_shared(p, residual.run(2 * pair, 2), address(pair))
                with p.unrolled(2) as side:
                    at = 2 * pair + side
                    place = band * (static.tile_n // 2) + part * 8 + at
                    total = self._total(cast(sums[place], sums_dtype), band, at)
                    if static.output.gate:
                        total = activate(p, static.output.gate, total) * sums[place + static.out_n // 2]
                    values[at] = self._epilogue.apply(
                        total, {"bias": bias[pair // 2 * 2 + side], "residual": residual[at]}
                    )
                if self._item == 2:
                    ptx.pack_pair(p, words[pair], values[2 * pair], values[2 * pair + 1], dtype)
                else:
                    ptx.store_shared(p, address(pair), values.run(2 * pair, 2))
            if self._item == 2:
                hopper.store_matrices(p, address(0), words.run(0, 4))
