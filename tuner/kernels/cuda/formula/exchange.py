"""Combines the partial results of the threads that share a row: within a warp, then a block, then a cluster.

The order is fixed, so every run gives the same bits, and so does every thread of the row.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tuner.kernels.cuda.formula.evaluator import from_words, to_words
from tuner.kernels.cuda.lib import hopper, ptx
from tuner.kernels.cuda.lib.launch import Position
from tuner.kernels.formula.arithmetic import Arithmetic
from tuner.kernels.program import Array, Expr, Program
from tuner.ops.lib.notation.nodes import Node

_WARP = 32


class Team(NamedTuple):
    """How a block's threads are dealt out to rows."""

    threads: int
    row_threads: int
    """The threads of one block that share a row."""
    adjacent: bool
    """Whether a row's threads are neighbours. Otherwise, neighbouring threads take neighbouring rows."""
    cluster: int
    """The blocks that share a row through their shared memory."""

    @property
    def rows(self) -> int:
        return self.threads // self.row_threads

    @property
    def lanes(self) -> int:
        """A row's threads in one warp."""
        return min(self.row_threads, _WARP) if self.adjacent else max(_WARP // self.rows, 1)

    @property
    def warps(self) -> int:
        """The warps that have threads of one row."""
        return self.row_threads // self.lanes

    def shared_bytes(self, words: int) -> int:
        """What the exchanges need, if each thread has this many 32-bit words of partial results in all."""
        return 4 * words * self.rows * (self.warps * (self.warps > 1) + (self.cluster > 1))


Partial = tuple[Node, Array]
"""A reduction, and the variable that holds a thread's result for it."""


class Exchange:
    """A thread's place in its team."""

    def __init__(self, p: Program, arithmetic: Arithmetic, team: Team, at: Position) -> None:
        self._p, self._arithmetic, self._team, self._free = p, arithmetic, team, at.shared
        high, low = p.divmod(at.thread, team.row_threads if team.adjacent else team.rows)
        self.row, self.member = (high, low) if team.adjacent else (low, high)
        if team.rows == 1:
            self.row = 0
        self._warp, self._lane = p.divmod(self.member, team.lanes)

    def total(self, partials: Sequence[Partial], *, for_all: bool) -> None:
        """Replace each partial result by its row's total. Without `for_all`, only a row's first thread gets it."""
        p, team = self._p, self._team
        self._across_lanes(partials, team.lanes)
        if team.warps > 1:
            boards = self._post(partials, team.warps, self._warp, self._lane == 0)
            ptx.sync_block(p)
            with p.when((for_all and team.cluster == 1) or self._warp == 0):
                self._collect(partials, boards, team.warps, remote=False)
        if team.cluster > 1:
            boards = self._post(partials, 1, 0, self.member == 0)
            hopper.arrive_cluster(p)
            hopper.await_cluster(p)
            with p.when(for_all or team.warps == 1 or self._warp == 0):
                self._collect(partials, boards, team.cluster, remote=True)

    def _across_lanes(self, partials: Sequence[Partial], lanes: int) -> None:
        for bit in range(lanes.bit_length() - 1):
            distance = (1 if self._team.adjacent else self._team.rows) << bit
            for reduction, result in partials:
                words = [ptx.shuffle(self._p, word, distance) for word in to_words(result[0])]
                result[0] = self._arithmetic.combine(reduction, result[0], self._p.let(from_words(words, result.dtype)))

    def _post(self, partials: Sequence[Partial], entries: int, entry: Expr, when: Expr) -> list[list[Expr]]:
        """Write the results to fresh shared memory. Gives, for each word of each, where its row's entries start."""
        boards: list[list[Expr]] = [[] for _ in partials]
        for starts, (_, result) in zip(boards, partials, strict=True):
            for word in to_words(result[0]):
                starts.append(self._p.let(self._free + 4 * self.row, "board"))
                address = ptx.u32(starts[-1] + 4 * self._team.rows * entry)
                ptx.predicated(self._p, "st.shared.b32", address, word, when=when)
                self._free = self._p.let(self._free + 4 * self._team.rows * entries, "free")
        return boards

    def _collect(
        self, partials: Sequence[Partial], boards: Sequence[Sequence[Expr]], entries: int, *, remote: bool
    ) -> None:
        """A row's lanes share out its entries, and then combine what they found."""
        p, lanes = self._p, min(self._team.lanes, entries)
        first = p.divmod(self._lane, lanes)[1]
        for (reduction, result), starts in zip(partials, boards, strict=True):
            found = p.array(result.dtype, entries // lanes, "found")
            with p.unrolled(entries // lanes) as turn:
                entry, words = first + turn * lanes, p.array("uint32", len(starts), "words").run(0, len(starts))
                for word, start in zip(words, starts, strict=True):
                    if remote:
                        hopper.load_remote(p, [word], start, entry)
                    else:
                        ptx.load_shared(p, [word], start + 4 * self._team.rows * entry)
                found[turn] = from_words(words, result.dtype)
            with p.unrolled(entries // lanes - 1) as turn:
                found[0] = self._arithmetic.combine(reduction, found[0], found[turn + 1])
            result[0] = found[0]
        self._across_lanes(partials, lanes)
