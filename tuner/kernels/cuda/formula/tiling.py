"""Chooses the tile of a nest that one GPU thread takes at a time."""

import functools
import math

from tuner.kernels.formula import planning
from tuner.kernels.formula.planning import MOST_UNROLLED, SHORT_AXIS, Tile
from tuner.ops.formula.nests import Nest
from tuner.ops.lib.notation.nodes import is_reduction

SECTOR_BYTES = 32
_VECTOR_BYTES = range(8, 33)
"""The widths that are worth timing, where the axis allows them."""


class Tiling:
    """A nest with a tile for each thread, and all that follows from those two alone."""

    def __init__(self, nest: Nest, tile: Tile) -> None:
        self.nest = nest
        self.tile = {axis: size for axis, size in tile.items() if size > 1}
        counts = {axis: extent // tile.get(axis, 1) for axis, extent in nest.extents.items()}
        self.counts = {axis: count for axis, count in counts.items() if count > 1}
        """The number of tiles along each axis that has several."""
        self.whole = tuple(axis for axis in counts if axis not in self.counts)
        self.rows = math.prod(counts[axis] for axis in nest.code.outer)
        self.length = math.prod(counts[axis] for axis in nest.code.inner)
        """The tiles in a row."""
        self.elements = math.prod(tile.values())
        self.operations = planning.operations(nest, tile)
        self.requested_bytes = planning.requested_bytes(nest, tile, SECTOR_BYTES)
        along = [axis for axis in nest.accesses[0].axes if axis in self.counts]
        self.runs_along_rows = bool(along) and along[0] in nest.code.inner
        """Whether the next tile in memory belongs to the same row."""
        self.words = sum(
            math.prod(tile.get(axis, 1) for axis in node.indices) * (1 if node.kind == "float" else 2)
            for node in filter(is_reduction, nest.nodes)
        )
        """The 32-bit words of a thread's partial results."""

    def allows(self, slots: int) -> bool:
        """Whether the code for this many tiles at once is short enough. That for one element always is."""
        return slots * self.elements == 1 or slots * self.operations <= MOST_UNROLLED


@functools.lru_cache(maxsize=4096)
def tiling(nest: Nest, vector: int, across: int) -> Tiling:
    """Up to `vector` elements along the leading access, `across` along a second axis, and a small window whole."""
    tile, left = dict[str, int](), vector
    for axis in nest.accesses[0].axes:
        if (extent := nest.extents.get(axis)) is None or left == 1:
            break
        tile[axis] = extent if extent <= min(SHORT_AXIS, vector) else math.gcd(extent, left)
        left //= math.gcd(tile[axis], left)
        if tile[axis] < extent:
            break
    tile |= planning.window_tile(nest, tile)
    if across > 1 and (second := planning.second_axis(nest, tile)):
        extent = nest.extents[second]
        tile[second] = extent if extent <= across else math.gcd(extent, across)
    found = Tiling(nest, tile)
    if found.allows(1):
        return found
    return tiling(nest, max(vector // 2, 1), 1) if vector * across > 1 else Tiling(nest, {})


@functools.lru_cache(maxsize=4096)
def knob_tiling(nest: Nest, vector: int, across: int) -> Tiling | None:
    """None where a smaller knob gives the same tile, or where the vector is needlessly narrow or far too wide."""
    found, vector_bytes = tiling(nest, vector, across), vector * nest.accesses[0].item_bytes
    smaller = [tiling(nest, vector // 2, across)] if vector > 1 else []
    smaller += [tiling(nest, vector, across // 2)] if across > 1 else []
    if vector_bytes > _VECTOR_BYTES[-1] or any(each.tile == found.tile for each in smaller):
        return None
    could_be_wider = tiling(nest, 2 * vector, 1).elements > tiling(nest, vector, 1).elements
    return None if vector_bytes < _VECTOR_BYTES[0] and could_be_wider else found


@functools.lru_cache(maxsize=4096)
def retiled(nest: Nest, model: Tiling) -> Tiling:
    """A nest with the tile of another that has the same extents."""
    return Tiling(nest, model.tile)
