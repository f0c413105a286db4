"""Divides the rows of a grouped product into tiles, on the device, so that no tile crosses the end of a group.

The rows that follow the last group form one more group, whose outputs are zeros.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tuner.kernels.cuda.lib import ptx
from tuner.kernels.family import ceil_div
from tuner.kernels.program import Expr, Program, every, maximum, minimum, select


class Group(NamedTuple):
    number: Expr
    start: Expr
    end: Expr
    """Its rows."""
    first_tile: Expr
    end_tile: Expr
    """Its rows of tiles."""


def most_tile_rows(m: Expr, groups: Expr, tile_m: int) -> Expr:
    """How many rows of tiles any `ends` can need. Each end inside a tile adds at most one."""
    return minimum(ceil_div(m, tile_m) + groups, m)


class RowGroups:
    """Create it outside the launch. Its methods are called by whole warps."""

    def __init__(self, p: Program, m: Expr, groups: Expr, tile_m: int) -> None:
        self._p, self._m, self._groups, self._tile_m, self._ends = p, m, groups, tile_m, p.tensor("ends")

    @contextmanager
    def scan(self, lane: Expr) -> Iterator[Group]:
        """Loop over the groups, one to a lane. Lanes past the last get empty groups.

        An end counts as at least the one before it and at most `m`, so no `ends` leads outside a tensor.
        """
        p = self._p
        rows_done, tiles_done = p.variable(0, "rows_done"), p.variable(0, "tiles_done")
        with p.loop(self._groups // 32 + 1, "turn") as turn:
            number, given = p.let(turn * 32 + lane, "group"), p.variable(self._m, "given")
            with p.when(number < self._groups):
                given[0] = minimum(self._ends[number], self._m)
            end = self._running(maximum(given[0], rows_done[0]), lane, maximum)
            start = p.let(select(lane > 0, ptx.shuffle(p, end, lane + 31, "idx"), rows_done[0]), "start")
            tiles = p.let(ceil_div(end - start, self._tile_m), "tiles")
            end_tile = p.let(tiles_done[0] + self._running(tiles, lane, operator.add), "end_tile")
            yield Group(number, start, end, end_tile - tiles, end_tile)
            rows_done[0], tiles_done[0] = (ptx.shuffle(p, value, 31, "idx") for value in (end, end_tile))

    def find(self, tile_row: Expr, lane: Expr) -> tuple[Expr, Expr, Expr]:
        """The group of a row of tiles, the tile's first row and the group's end. A spare tile has no rows."""
        p = self._p
        found = p.filled("int32", 3, "found")
        with self.scan(lane) as group, p.when(every(group.first_tile <= tile_row, tile_row < group.end_tile)):
            found[0], found[2] = group.number, group.end
            found[1] = group.start + (tile_row - group.first_tile) * self._tile_m
        with p.unrolled(3) as at, p.unrolled(5) as bit:
            found[at] = maximum(found[at], ptx.shuffle(p, found[at], 1 << bit))
        return found[0], found[1], found[2]

    def _running(self, value: Expr, lane: Expr, combine: Callable[[Any, Any], Expr]) -> Expr:
        """Each lane's value, combined with those of all the lanes before it."""
        p, total = self._p, self._p.variable(value, "running")
        with p.unrolled(5) as bit:
            earlier = ptx.shuffle(p, total[0], lane + 32 - (1 << bit), "idx")
            total[0] = select(lane >= 1 << bit, combine(total[0], earlier), total[0])
        return total[0]
