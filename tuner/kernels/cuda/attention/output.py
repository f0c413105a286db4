"""Writes a tile's results: the output itself or, where tiles split the keys, partial sums that a second kernel merges.

The workspace holds each part's sums in the output's layout, and then each part's maximum and total for every row. The
merge takes the parts in a fixed order, so the output has the same bits on every run.
"""

from tuner.kernels.cuda.attention.softmax import LOWEST, Softmax, weight
from tuner.kernels.cuda.attention.tiles import Row, Tile, Tiles
from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.cuda.lib.launch import launch
from tuner.kernels.family import ceil_div
from tuner.kernels.program import Array, Expr, every, minimum, select
from tuner.kernels.tir import tirx

_MERGE_THREADS = 64
_PARTS_AT_ONCE = 8
"""The merge loads this many parts before it uses any, so that it waits for memory once for them all."""


class Output:
    """Create it outside the launch, and call `merge` after the launch."""

    def __init__(self, tiles: Tiles) -> None:
        p, s = self._p, self._s = tiles.p, tiles.s
        self._variant, self._out, self._rows = tiles.variant, p.tensor("out"), s.batch * s.heads * s.q_len
        if self._variant.split:
            self._sums = p.tensor("workspace", "float32")
            self._statistics = p.tensor("workspace", "float32", 4 * s.splits * self._rows * s.head_dim)

    def store_fragments(self, tile: Tile, softmax: Softmax, sums: Array, width: int, lane: Expr) -> None:
        """Store a warp's sums, which lie as `softmax` describes and are `width` columns wide."""
        p, s, place = self._p, self._s, self._p.let(lane % 4, "place")
        for half, (row, total) in enumerate(zip(softmax.rows, softmax.totals(), strict=True)):
            start = self.begin_row(tile, row, softmax.tops[half], total, tirx.EQ(place, 0))
            if self._variant.split:
                with p.unrolled(width // 8) as group:
                    target = self._sums.address(start + group * 8 + place * 2)
                    ptx.store_global(
                        p, target, sums.run(group * 4 + 2 * half, 2), every(row.exists, group * 8 < s.head_dim)
                    )
                continue
            inverse = self.inverse(total)
            with p.unrolled(ceil_div(width, 32)) as run:
                words = p.filled("uint32", 4, "words")
                with p.unrolled(4) as word, p.when(run * 4 + word < width // 8):
                    low, high = sums.run((run * 4 + word) * 4 + 2 * half, 2)
                    ptx.pack_pair(p, words[word], low * inverse, high * inverse, self._variant.dtype)
                self._transpose(words, place)
                column = run * 32 + place * 8
                ptx.store_global(
                    p, self._out.address(start + column), words.run(0, 4), every(row.exists, column < s.head_dim)
                )

    def begin_row(self, tile: Tile, row: Row, top: Expr, total: Expr, leads: Expr) -> Expr:
        """Where a row's elements go. In a split, the lane that `leads` also stores the row's maximum and total."""
        p, s = self._p, self._s
        number = p.let(tile.batch * s.out_batch + row.head * s.out_head + row.query * s.out_position, "row_number")
        if self._variant.split:
            number = p.let(tile.part * self._rows + number, "row_number")
            with p.when(every(row.exists, leads)):
                self._statistics[2 * number], self._statistics[2 * number + 1] = top, total
        return p.let(number * s.head_dim, "start")

    def store_element(self, index: Expr, value: Expr, inverse: Expr) -> None:
        if self._variant.split:
            self._sums[index] = value
        else:
            self._out[index] = ptx.narrow(self._p, self._p.let(value * inverse), self._variant.dtype)

    def inverse(self, total: Expr) -> Expr:
        """What a row's sums are multiplied by. It is 0 for a row that saw no key."""
        return self._p.let(select(tirx.EQ(total, 0.0), 0.0, ptx.approximate(self._p, "rcp", total)), "inverse")

    def merge(self) -> None:
        """Write the kernel that combines the parts of a split. A thread takes a few columns of one row."""
        if not self._variant.split:
            return
        p, s, vector = self._p, self._s, self._variant.merge_vector
        by_row = Divisor(p, s.head_dim // vector)
        threads = p.let(self._rows * by_row.size, "threads")
        with launch(p, (threads + _MERGE_THREADS - 1) // _MERGE_THREADS, _MERGE_THREADS) as at:
            thread = p.let(at.block * _MERGE_THREADS + at.thread)
            with p.when(thread < threads):
                row, _ = by_row.divmod(thread, "row")
                top, total, merged = (
                    p.variable(LOWEST, "top"),
                    p.variable(0.0, "total"),
                    p.filled("float32", vector, "merged"),
                )
                with p.loop((s.splits + _PARTS_AT_ONCE - 1) // _PARTS_AT_ONCE) as turn:
                    parts = [turn * _PARTS_AT_ONCE + offset for offset in range(_PARTS_AT_ONCE)]
                    loaded = [self._load_part(part, row, thread * vector) for part in parts]
                    for part, (part_top, part_total, sums) in zip(parts, loaded, strict=True):
                        new_top = p.let(tirx.max(top[0], part_top), "new_top")
                        old = p.let(weight(p, self._variant, top[0], new_top), "old_share")
                        new = p.let(
                            select(part < s.splits, weight(p, self._variant, part_top, new_top), 0.0), "new_share"
                        )
                        top[0], total[0] = new_top, total[0] * old + part_total * new
                        with p.unrolled(vector) as column:
                            merged[column] = merged[column] * old + sums[column] * new
                inverse = self.inverse(total[0])
                with p.unrolled(vector) as column:
                    merged[column] = merged[column] * inverse
                ptx.store_values(p, self._out, thread * vector, merged, vector, self._variant.dtype)

    def _load_part(self, part: Expr, row: Expr, index: Expr) -> tuple[Expr, Expr, Array]:
        """One part's maximum, total and sums. Past the last part, it reads the last one again."""
        p, s = self._p, self._s
        first_row = p.let(minimum(part, s.splits - 1) * self._rows)
        top, total = (p.let(self._statistics[2 * (first_row + row) + which]) for which in range(2))
        return (
            top,
            total,
            ptx.load_values(p, self._sums, first_row * s.head_dim + index, self._variant.merge_vector, "float32"),
        )

    def _transpose(self, words: Array, place: Expr) -> None:
        """The four lanes of a row trade words, so that each has 8 neighbouring columns and stores 16 bytes."""
        p = self._p
        for lanes, pairs in ((1, ((0, 1), (2, 3))), (2, ((0, 2), (1, 3)))):
            upper = p.let(tirx.NE(place & lanes, 0), "upper")
            for low, high in pairs:
                traded = ptx.shuffle(p, p.let(select(upper, words[low], words[high])), lanes)
                words[low], words[high] = select(upper, traded, words[low]), select(upper, words[high], traded)
