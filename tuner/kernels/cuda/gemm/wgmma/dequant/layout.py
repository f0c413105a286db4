"""The order in which quantised weights lie for `wgmma_dequant`, and the kernel that puts them in it.

For each tile of channels and each step along k there is one run. It has the threads' words, four at a time, and then a
line of scales for each span of the step, each followed by its line of zeros if there are any.

A word holds pairs of neighbours along k, the first in its low half and the second in its high half, so one shift and
one mask leave a pair where a fragment wants it. A thread's rows are neighbouring channels, which it can store together.
"""

from typing import Any, NamedTuple

from tuner.kernels.cuda.gemm.wgmma.suitability import SLICE
from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.cuda.lib.launch import launch
from tuner.kernels.cuda.lib.ptx import u32
from tuner.kernels.family import ceil_div
from tuner.kernels.program import Array, Expr, Program, cast, minimum

_THREADS = 256


class Layout(NamedTuple):
    bits: int
    zero_points: bool
    prepared: bool
    """Whether `prepare` shuffles the weights. Otherwise every call shuffles them into the workspace."""
    threads: int
    bands: int
    depth: int
    span: int
    """How many of a step's terms share a scale."""
    scales_sums: bool
    """Whether each piece's sums are scaled instead of its weights. The weights lie the same either way."""

    @property
    def channels(self) -> int:
        return self.threads // 2 * self.bands

    @property
    def band_words(self) -> int:
        """The words that a thread has for one band in one step."""
        return self.depth * self.bits // 64

    @property
    def piece(self) -> int:
        """The terms whose weights a thread holds at once."""
        return min(self.depth, 128)

    @property
    def piece_words(self) -> int:
        return self.piece * self.bits // 64

    @property
    def piece_lines(self) -> int:
        return ceil_div(self.piece, self.span) * (1 + self.zero_points)

    @property
    def batch(self) -> int:
        """The slices that are unpacked and started together. The two batches of a piece have registers of their own."""
        return self.piece // (2 * SLICE)

    @property
    def weight_bytes(self) -> int:
        return self.channels * self.depth * self.bits // 8

    @property
    def lines(self) -> int:
        return self.depth // self.span * (1 + self.zero_points)

    @property
    def run_bytes(self) -> int:
        return self.weight_bytes + self.lines * 2 * self.channels

    def first_channel(self, thread: Expr) -> Expr:
        """A thread has two channels for each band, from this one on."""
        return thread // 4 * (2 * self.bands)


class Shuffle:
    """The kernel that writes the runs. Places past the last channel or term repeat it."""

    def __init__(self, p: Program, layout: Layout, s: Any, target: Array) -> None:
        self._p, self._layout, self._s, self._target = p, layout, s, target
        self._b = p.tensor("b", "uint8")
        self._tables = [p.tensor(name) for name in ("scale", "zero")[: 1 + layout.zero_points]]
        self._by_steps, self._by_group = Divisor(p, ceil_div(s.depth, layout.depth)), Divisor(p, s.group_size)

    def write(self) -> None:
        p, layout = self._p, self._layout
        words = p.let(self._s.tile_rows * self._by_steps.size * (layout.run_bytes // 4), "words")
        with launch(p, ceil_div(words, _THREADS), _THREADS) as at:
            index = p.let(at.block * _THREADS + at.thread, "index")
            run, place = p.divmod(index, layout.run_bytes // 4)
            tile, step = self._by_steps.divmod(run)
            corner = tile * layout.channels, step * layout.depth
            with p.when(index < words):
                with p.when(place < layout.weight_bytes // 4):
                    self._target[index] = self._weights(place, *corner)
                with p.otherwise():
                    self._copy_scales(index, place - layout.weight_bytes // 4, *corner)

    def _weights(self, place: Expr, first_channel: Expr, first_term: Expr) -> Expr:
        """A word's pairs alternate between two channels, and move on by 8 terms after every two."""
        p, layout, s, pairs = self._p, self._layout, self._s, 16 // self._layout.bits
        quad, thread = p.divmod(place // 4, layout.threads)
        band, word = p.divmod(quad * 4 + place % 4, layout.band_words)
        result = u32(0)
        for pair in range(pairs):
            channel = minimum(first_channel + layout.first_channel(thread) + 2 * band + pair % 2, s.out_width - 1)
            term = minimum(first_term + (word * (pairs // 2) + pair // 2) * 8 + thread % 4 * 2, s.depth - 2)
            if layout.bits == 4:
                byte = p.let(u32(self._b[channel * (s.depth // 2) + term // 2]), "byte")
                low, high = byte & u32(15), byte >> 4
            else:
                low, high = (u32(self._b[channel * s.depth + term + at]) for at in (0, 1))
            result |= (low | high << 16) << pair * layout.bits
        return result

    def _copy_scales(self, index: Expr, place: Expr, first_channel: Expr, first_term: Expr) -> None:
        p, layout, s = self._p, self._layout, self._s
        line, pair = p.divmod(place, layout.channels // 2)
        span, which = p.divmod(line, len(self._tables))
        group, _ = self._by_group.divmod(minimum(first_term + span * layout.span, s.depth - 1))
        rows = [minimum(first_channel + 2 * pair + at, s.out_width - 1) for at in (0, 1)]
        for number, table in enumerate(self._tables):
            with p.when(which == number):
                low, high = (cast(table[row * s.scale_pitch + group], "uint32") for row in rows)
                self._target[index] = low | high << 16
