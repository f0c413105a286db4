"""The parts of the `wgmma` kernel that `wgmma_dequant` replaces: what is loaded, and how it reaches the products."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tuner.kernels.cuda.gemm.finish import staged_pitch
from tuner.kernels.cuda.gemm.wgmma.dequant.layout import Layout, Shuffle
from tuner.kernels.cuda.gemm.wgmma.dequant.store import RegisterStore, output_row, sum_at
from tuner.kernels.cuda.gemm.wgmma.kernel import OFFSET_MASK, Kernel
from tuner.kernels.cuda.gemm.wgmma.producer import Load, Producer
from tuner.kernels.cuda.gemm.wgmma.ring import Cursor
from tuner.kernels.cuda.gemm.wgmma.static import StaticParams
from tuner.kernels.cuda.gemm.wgmma.store import TileStore
from tuner.kernels.cuda.gemm.wgmma.suitability import SLICE
from tuner.kernels.cuda.gemm.wgmma.tiles import Tile
from tuner.kernels.cuda.lib import hopper, ptx
from tuner.kernels.cuda.lib.ptx import PTX_TYPES, u32
from tuner.kernels.family import ceil_div
from tuner.kernels.program import Array, Expr, Program, const, every
from tuner.kernels.tir import tirx
from tuner.ops.dequant_matmul import DEFAULT_ZEROS

_PANEL_BYTES = 128
"""A step's part of `a` is loaded in panels whose rows are as long as the widest swizzle."""
_PANEL_SLICES = _PANEL_BYTES // (2 * SLICE)
_COUNTING_FROM = {"float16": 0x6400, "bfloat16": 0x4300}
"""The bits of 1024 and of 128. From there on each type counts in ones, so an integer can be put in its low bits."""
_BOTH_HALVES = 0x00010001
_AND_THEN_OR = 0xEA
_SPREAD_HALF = (0x1010, 0x3232)


def emit(p: Program, static: StaticParams, s: Any) -> None:
    _Kernel(p, static, s).write()


class _Producer(Producer):
    def _map_operands(self) -> None:
        p, static, s, layout = self._p, self._static, self._s, self._static.variation
        home = "packed" if layout.prepared else "workspace"
        with p.preparing() if layout.prepared else contextlib.nullcontext():
            Shuffle(p, layout, s, p.tensor(home, "uint32")).write()
        self._a = hopper.Runs(p, p.tensor(home, "uint32"), layout.run_bytes)
        self._b = [hopper.TensorMap(p, p.tensor("a"), (s.depth, s.n), (_PANEL_BYTES // 2, static.tile_n))]

    def _a_loads(self, tile: Tile, at: Cursor, tap_z: Expr, k: Expr) -> Iterator[Load]:
        static = self._static
        run = tile.corner[0] // static.tile_m * ceil_div(self._s.depth, static.depth) + k // static.depth
        yield self._a, 0, (run * (static.variation.run_bytes // 4),)

    def _b_loads(self, tile: Tile, at: Cursor, tap_z: Expr, k: Expr) -> Iterator[Load]:
        for start in range(0, self._static.k_bytes, _PANEL_BYTES):
            yield self._b[0], start * self._static.tile_n, (k + start // 2, tile.column)


class _Weights:
    """One thread's weights for one piece of a step, which it loads from a stage and unpacks slice by slice."""

    def __init__(self, p: Program, layout: Layout, dtype: str, stage: Expr, piece: Expr, thread: Expr) -> None:
        self._p, self._layout, self._dtype = p, layout, dtype
        self._words = p.array("uint32", layout.bands * layout.piece_words, "words")
        self._lines = p.array("uint32", layout.piece_lines * layout.bands, "scales")
        first_line = piece * layout.piece // layout.span * (1 + layout.zero_points)
        with p.unrolled(layout.piece_lines) as line:
            place = (first_line + line) * layout.channels + layout.first_channel(thread)
            ptx.load_shared(
                p, self._lines.run(line * layout.bands, layout.bands), stage + layout.weight_bytes + 2 * place
            )
        with p.unrolled(layout.bands) as band, p.unrolled(layout.piece_words // 4) as at:
            quad = band * (layout.band_words // 4) + piece * (layout.piece_words // 4) + at
            words = self._words.run(band * layout.piece_words + at * 4, 4)
            ptx.load_shared(p, words, stage + 16 * (quad * layout.threads + thread))

    def fragments(self, batch: int) -> Array:
        """The four registers of each slice of a batch, band after band."""
        p, bands, pairs = self._p, self._layout.bands, 4 * self._layout.batch
        fragments = p.array("uint32", bands * pairs, "fragments")
        with p.unrolled(bands) as band, p.unrolled(pairs) as pair:
            self._unpack(batch * pairs + pair, band, fragments[band * pairs + pair])
        hopper.pin(p, fragments, bands * pairs)
        return fragments

    def _unpack(self, pair: Expr, band: Expr, register: Expr) -> None:
        """Write one of a band's pairs of weights to a register. A slice has four, for two channels in turn."""
        layout, base = self._layout, _COUNTING_FROM[self._dtype]
        per_word = 16 // layout.bits
        bits = self._words[band * layout.piece_words + pair // per_word] >> u32(pair % per_word * layout.bits)
        if layout.bits == 4:
            offset = u32((base + (0 if layout.zero_points else DEFAULT_ZEROS[4])) * _BOTH_HALVES)
            self._apply("sub", register, self._counted(bits, 0x0F), offset)
        else:  # the sign bit is worth 128, which in bfloat16 it gets by doubling the base
            self._apply("sub", register, self._counted(bits, 0x7F), self._counted(bits, 0x80))
        line = pair // 4 * SLICE // layout.span * (1 + layout.zero_points)
        if layout.zero_points:
            self._apply("sub", register, register, self._of_channel(line + 1, band, pair % 2))
        if not layout.scales_sums:
            self._apply("mul", register, register, self._of_channel(line, band, pair % 2))

    def add_scaled(self, sums: Array, partial: Array, count: int) -> None:
        """Add the sums of a piece of unscaled weights, which has one scale for each channel. A band has `count`."""
        p = self._p
        with p.unrolled(self._layout.bands) as band:
            scales = p.array("float32", 2, "channel_scales")
            scales[0], scales[1] = ptx.unpack_pair(p, self._lines[band], self._dtype)
            with p.unrolled(count) as place:
                at = band * count + place
                sums[at] = sums[at] + partial[at] * scales[place // 2 % 2]

    def _counted(self, bits: Expr, mask: int) -> Expr:
        """In each half, the type's base plus the bits under the mask."""
        result, base = self._p.array("uint32", 1, "counted")[0], _COUNTING_FROM[self._dtype]
        ptx.ptx(self._p, "lop3.b32", result, bits, u32(mask * _BOTH_HALVES), u32(base * _BOTH_HALVES), _AND_THEN_OR)
        return result

    def _of_channel(self, line: Expr, band: Expr, side: Expr) -> Expr:
        """One channel's scale or zero, in both halves."""
        word, result = self._lines[line * self._layout.bands + band], self._p.array("uint32", 1, "spread")[0]
        ptx.ptx(
            self._p, "prmt.b32", result, word, word, u32(_SPREAD_HALF[0] + side * (_SPREAD_HALF[1] - _SPREAD_HALF[0]))
        )
        return result

    def _apply(self, operation: str, result: Expr, left: Expr, right: Expr) -> None:
        ptx.ptx(self._p, f"{operation}.rn.{PTX_TYPES[self._dtype]}x2", result, left, right)


class _Kernel(Kernel):
    producer_class = _Producer

    def _new_store(self) -> TileStore:
        return RegisterStore(self._p, self._static, self._s)

    def _new_sums(self) -> Array:
        scales_sums = self._static.variation.scales_sums
        return self._p.filled("float32", self._static.sums, "sums") if scales_sums else super()._new_sums()

    @property
    def _thread(self) -> Expr:
        return self._warp * 32 + self._lane

    def _issue(self, sums: Array, at: Cursor, first_band: Expr, step: Expr, bands: int = 0) -> None:
        """Each batch of slices is unpacked while the one before it is multiplied."""
        p, static, ring, layout = self._p, self._static, self._ring, self._static.variation
        stage = p.let(ring.shared + ring.a_offset(at.stage[0]), "weights")
        b = p.let(((ring.shared & OFFSET_MASK) + ring.b_offset(at.stage[0])) // 16, "b")
        # Unrolled, this loop would get new registers for every batch.
        with p.loop(layout.depth // layout.piece, "piece") as piece:
            weights = _Weights(p, layout, static.dtype, stage, piece, self._thread)
            target = p.array("float32", static.sums, "partial") if layout.scales_sums else sums
            for batch in range(2):
                if not layout.scales_sums and (batch or layout.depth > layout.piece):
                    hopper.await_products(p, 1)
                first_slice = (2 * piece + batch) * layout.batch
                earlier = batch if layout.scales_sums else step + first_slice
                self._start(target, weights.fragments(batch), b, first_slice, earlier)
            if layout.scales_sums:
                hopper.await_products(p, 0)
                hopper.pin(p, target, static.sums)
                weights.add_scaled(sums, target, static.tile_n // 2)

    def _start(self, sums: Array, fragments: Array, b: Expr, first_slice: Expr, earlier: Expr) -> None:
        """Start a batch's products. They overwrite the sums if `earlier` is 0."""
        p, static, slices, count = self._p, self._static, self._static.variation.batch, self._static.tile_n // 2
        hopper.begin_products(p)
        with p.unrolled(slices) as at, p.unrolled(static.bands) as band:
            part = first_slice + at
            start = b + part // _PANEL_SLICES * (static.tile_n * _PANEL_BYTES // 16) + part % _PANEL_SLICES * 2
            left, right = fragments.run((band * slices + at) * 4, 4), hopper.descriptor(start, _PANEL_BYTES)
            keeps = tirx.Or(const(at, "int32") > 0, const(earlier, "int32") > 0)
            hopper.wgmma(p, static.dtype, sums.run(band * count, count), left, right, keeps, (False, False))
        hopper.commit_products(p)

    def _locate(self, tile: Tile, row: Expr, column: Expr) -> tuple[Expr, Expr, Expr]:
        p, s = self._p, self._s
        row, channel = tile.column + row, p.let(tile.corner[0] + column, "channel")
        return every(row < s.n, channel < s.out_width), p.let(row * s.out_width + channel, "index"), channel

    def _stage(self, sums: Array, staged: Expr) -> None:
        p, static = self._p, self._static
        corner = p.let(staged + 4 * static.variation.first_channel(self._thread), "corner")
        with p.unrolled(static.tile_n // 4) as row:
            values = [sums[sum_at(static, row, channel)] for channel in range(2 * static.bands)]
            ptx.store_shared(p, corner + output_row(row, self._lane) * staged_pitch(static.tile_m), values)
