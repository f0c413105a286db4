"""The running softmax of a warp's 16 rows, on scores that lie as tensor cores leave them.

`mma.sync` and `wgmma` agree on that layout. A thread has two rows, 8 apart, and two neighbouring columns of every 8. So
element `i` of its scores is in row `i // 2 % 2` and in the `i // 4`th group of columns, and four lanes share a row.
"""

import math

from tuner.kernels.cuda.attention.problem import Variant
from tuner.kernels.cuda.attention.tiles import Tile, Tiles
from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.vectors import Vectors
from tuner.kernels.program import Array, Expr, Program, const, select
from tuner.kernels.tir import tirx

LOG2_E = math.log2(math.e)
LOWEST = -3.4028234663852886e38
"""Where a running maximum starts. It is finite, so that a row whose scores are all -inf gets weights of 0, not NaN."""
_HEADROOM = 5.0
"""The running maximum moves only for a score this far above it, so that the sums seldom need rescaling."""


def minus_infinity(p: Program) -> Expr:
    return ptx.float_from_bits(p, const(0xFF800000, "uint32"))


def weight(p: Program, variant: Variant, score: Expr, top: Expr) -> Expr:
    """The exponential of a score, less the maximum.

    Scores are kept in units of ln 2, which saves a multiplication. With a mask they are not, as masks often hold a
    type's lowest value, which that scaling would turn into -inf.
    """
    return ptx.approximate(p, "ex2", (score - top) * LOG2_E if variant.mask_rows else score - top)


class Softmax:
    """The state of one tile. `first_row` is that of the warp, within the tile."""

    def __init__(self, tiles: Tiles, tile: Tile, first_row: Expr, lane: Expr) -> None:
        p = self._p = tiles.p
        self._tiles, self._tile, self._variant, self._count = tiles, tile, tiles.variant, tiles.tile_n // 2
        self.rows = [tiles.row(tile, first_row + lane // 4 + 8 * half) for half in range(2)]
        self._column = p.let(lane % 4 * 2, "column")
        self._scale = p.let(tiles.scale if self._variant.mask_rows else tiles.scale * LOG2_E, "scale")
        self.tops, self._totals = p.filled("float32", 2, "tops", LOWEST), p.filled("float32", 2, "totals")
        self._factors = p.array("float32", 2, "factors")

    def fetch_mask(self, key: Expr) -> list[Vectors]:
        """Start loading the mask for the block that begins at `key`. Call it early, and give the result to `update`."""
        p, vector, fetched = self._p, self._variant.mask_vector, []
        for row in self.rows[: self._variant.mask_rows]:
            values = Vectors(p, self._variant.mask_dtype, vector, self._count // 2 // vector, "mask")
            source, left = self._tiles.mask(self._tile, row, key + self._column), self._tiles.s.kv_len - key
            with p.unrolled(values.slots) as slot:
                column = slot * vector // 2 * 8 + slot * vector % 2
                values.load(slot, source + column, column < left - self._column)
            fetched.append(values)
        return fetched

    def update(self, scores: Array, key: Expr, mask: list[Vectors]) -> None:
        """Turn a block's raw scores into weights, in place. Call `rescale` before they are multiplied by the values."""
        p = self._p
        if mask:
            addends = [each.widened() for each in mask]
            for half in range(2):
                with p.unrolled(self._count // 2) as at:
                    place = at // 2 * 4 + 2 * half + at % 2
                    scores[place] = scores[place] * self._scale + addends[half % len(addends)][at]
        self._hide_unseen_keys(scores, key)
        tops = self._fold(scores, tirx.max)
        for half in range(2):
            top = self._across_row(tops[half], tirx.max)
            top = p.let(top if mask else top * self._scale, "top")
            top = p.let(select(top > self.tops[half] + _HEADROOM, top, self.tops[half]), "top")
            self._factors[half] = weight(p, self._variant, self.tops[half], top)
            self.tops[half] = top
        with p.unrolled(self._count) as at:
            score = scores[at] if mask else scores[at] * self._scale
            scores[at] = weight(p, self._variant, score, self.tops[at // 2 % 2])
        for half, total in enumerate(self._fold(scores, tirx.Add)):
            self._totals[half] = self._totals[half] * self._factors[half] + total

    def rescale(self, sums: Array, count: int) -> None:
        """Bring the sums of earlier blocks to the latest maximum."""
        with self._p.when(tirx.min(self._factors[0], self._factors[1]) < 1.0), self._p.unrolled(count) as at:
            sums[at] = sums[at] * self._factors[at // 2 % 2]

    def round_weights(self, scores: Array, weights: Array) -> None:
        """Pack the weights as the left operand of the second product: four words for every 16 keys."""
        with self._p.unrolled(self._count // 2) as at:
            ptx.pack_pair(self._p, weights[at], scores[2 * at], scores[2 * at + 1], self._variant.dtype)

    def totals(self) -> list[Expr]:
        """The sum of each row's weights. Until now each lane has summed only its own columns."""
        return [self._across_row(self._totals[half], tirx.Add) for half in range(2)]

    def _hide_unseen_keys(self, scores: Array, key: Expr) -> None:
        """Only blocks on an edge need this. It selects rather than adds, since a key that is not valid may be NaN."""
        p, tiles, tile = self._p, self._tiles, self._tile
        on_edge = key + tiles.tile_n > tiles.end(tile.length, tile.first_query)
        if self._variant.windowed:
            last_start = tiles.start(tile.length, tile.first_query + tiles.s.tile_queries - 1)
            on_edge = tirx.Or(tirx.convert(on_edge), tirx.convert(key < last_start))
        with p.when(on_edge):
            hidden = minus_infinity(p)
            for half, row in enumerate(self.rows):
                start, end = (
                    p.let(edge(tile.length, row.query) - key - self._column) for edge in (tiles.start, tiles.end)
                )
                with p.unrolled(self._count // 2) as at:
                    place, column = at // 2 * 4 + 2 * half + at % 2, at // 2 * 8 + at % 2
                    seen = tirx.And(column >= start, column < end) if self._variant.windowed else column < end
                    scores[place] = select(seen, scores[place], hidden)

    def _fold(self, scores: Array, combine: Expr) -> list[Expr]:
        """Combine a thread's elements of each row, in four chains so that one step need not wait for the last."""
        chains = self._p.array("float32", 4, "chains")
        with self._p.unrolled(4) as chain:
            chains[chain] = scores[chain]
        with self._p.unrolled(self._count - 4) as at:
            chains[at % 4] = combine(chains[at % 4], scores[at + 4])
        return [combine(chains[2 * half], chains[2 * half + 1]) for half in range(2)]

    def _across_row(self, value: Expr, combine: Expr) -> Expr:
        for lanes in (1, 2):
            value = self._p.let(value)
            value = combine(value, ptx.shuffle(self._p, value, lanes))
        return self._p.let(value)
