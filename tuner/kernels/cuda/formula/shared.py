"""Writes a nest as a kernel whose blocks pass tiles through shared memory: a transpose, or a contraction.

A block takes a patch of two groups of axes, `m` and `n`. Some nodes are *staged*: the block computes them together,
each thread where memory suits it, and leaves them in shared memory as float32 for the threads that need them.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tuner.kernels.cuda.formula.evaluator import CudaEvaluator, Tiles
from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.cuda.lib.launch import Position, launch
from tuner.kernels.family import ceil_div
from tuner.kernels.formula.arithmetic import neutral
from tuner.kernels.formula.evaluator import Point, crossed
from tuner.kernels.formula.planning import StepSizes
from tuner.kernels.program import Array, Expr, Program, every
from tuner.ops.formula.nests import Code, passes
from tuner.ops.lib.notation.nodes import Node


class Group(NamedTuple):
    """Some axes, taken as one."""

    axes: tuple[str, ...]
    vector: int
    """The neighbours along the last axis that a thread takes together."""
    size: int
    """The elements in a block's patch."""

    @property
    def vectors(self) -> int:
        return self.size // self.vector


class Staged(NamedTuple):
    """A node in shared memory. It lies in lines along one group, with a line for each element of another."""

    node: Node
    along: str
    """`m` or `n`."""
    runs_along: bool
    """Whether its loads run along the lines, rather than across them."""


class SharedSchedule(NamedTuple):
    code: Code
    m: Group
    n: Group
    k: Group
    """The inner axes. A transpose has none."""
    staged: tuple[Staged, ...]
    threads: int
    thread_m: int
    """In a contraction, the vectors of `m` that a thread takes. Those of `n` follow from the number of threads."""

    def line_words(self, staged: Staged) -> int:
        """A line is padded, so that threads which read or write across lines meet different banks."""
        group: Group = getattr(self, staged.along)
        return group.size + (group.vector if self.k.axes else 1)

    def staged_bytes(self, staged: Staged) -> int:
        return ceil_div(self.line_words(staged) * (self.k if self.k.axes else self.n).size, 4) * 16

    @property
    def shared_bytes(self) -> int:
        return sum(map(self.staged_bytes, self.staged))

    def emit(self, p: Program, sizes: StepSizes) -> None:
        _Writer(p, self, sizes).emit()


class _Writer:
    def __init__(self, p: Program, schedule: SharedSchedule, sizes: StepSizes) -> None:
        self._p, self._schedule, self._sizes = p, schedule, sizes
        self._evaluator = CudaEvaluator(p, schedule.code, sizes.all)
        self._groups = {"m": schedule.m, "n": schedule.n, "k": schedule.k}
        self._tiles = {name: self._tiled(group.axes, group.vector) for name, group in self._groups.items()}
        self._others = self._tiled([a for a in schedule.code.outer if a not in schedule.m.axes + schedule.n.axes], 1)

    def _tiled(self, axes: Sequence[str], vector: int) -> Tiles:
        return Tiles(self._p, self._evaluator, axes, dict.fromkeys(axes[-1:], vector), (), self._sizes)

    def emit(self) -> None:
        p, schedule = self._p, self._schedule
        patches = {name: Divisor(p, ceil_div(self._tiles[name].count, self._groups[name].vectors)) for name in "mn"}
        blocks = self._others.count * patches["m"].size * patches["n"].size
        with launch(p, blocks, schedule.threads, schedule.shared_bytes, resident=max(512 // schedule.threads, 1)) as at:
            rest, column = patches["n"].divmod(at.block)
            rest, row = patches["m"].divmod(rest)
            self._at: Position = at
            self._first = {"m": p.let(row * schedule.m.vectors), "n": p.let(column * schedule.n.vectors)}
            self._common = self._others.points(rest, exists=True)[0]
            starts = itertools.accumulate(map(schedule.staged_bytes, schedule.staged), initial=0)
            self._starts = {staged: at.shared + start for staged, start in zip(schedule.staged, starts, strict=False)}
            (self._contract if schedule.k.axes else self._transpose)()

    def _vector(self, name: str, number: Expr) -> tuple[list[Point], Expr]:
        """The points of one vector of the block's patch, and whether it exists."""
        tiles = self._tiles[name]
        return tiles.points(self._first[name] + number, exists=tiles.divides(self._groups[name].vectors))

    def _shared_out(self, fast: int, slow: int) -> list[tuple[Expr, Expr, Expr]]:
        """This thread's cells of a grid: each one's column and row, and whether it is the thread's to write."""
        p, threads = self._p, self._schedule.threads
        cells = []
        for turn in range(ceil_div(fast * slow, threads)):
            cell = self._at.thread + turn * threads
            row, column = p.divmod(cell % (fast * slow) if fast * slow < threads else cell, fast)
            cells.append((column, row, fast * slow >= threads or cell < fast * slow))
        return cells

    def _address(self, staged: Staged, line: Expr, place: Expr) -> Expr:
        return ptx.u32(self._starts[staged] + 4 * (line * self._schedule.line_words(staged) + place))

    def _transpose(self) -> None:
        p, schedule, evaluator = self._p, self._schedule, self._evaluator
        m, n = schedule.m, schedule.n
        cells = []
        for column, line, is_mine in self._shared_out(m.vectors, n.size):
            cells.append((column, line, is_mine, crossed(self._element("n", line)[0], self._vector("m", column)[0])))
        evaluator.compute(
            [staged.node for staged in schedule.staged], [point for *_, points in cells for point in points]
        )
        for staged, (column, line, is_mine, points) in itertools.product(schedule.staged, cells):
            for lane, point in enumerate(points):
                address = self._address(staged, line, column * m.vector + lane)
                ptx.predicated(p, "st.shared.b32", address, evaluator.value(staged.node, point), when=is_mine)
        ptx.sync_block(p)
        for column, place, is_mine in self._shared_out(n.vectors, m.size):
            (row, row_exists), (vector, exists) = self._element("m", place), self._vector("n", column)
            points = crossed(row, vector)
            for staged in schedule.staged:
                values = p.array("float32", n.vector, "staged")
                for lane, point in enumerate(points):
                    ptx.load_shared(p, [values[lane]], self._address(staged, column * n.vector + lane, place))
                    evaluator.assume(staged.node, point, values[lane])
            for store in schedule.code.stores:
                evaluator.store(store, points, every(is_mine, row_exists, exists))

    def _element(self, name: str, place: Expr) -> tuple[list[Point], Expr]:
        """One element of the patch along a group, as a list of one point, and whether it exists."""
        number, lane = self._p.divmod(place, self._groups[name].vector)
        (first, *_), exists = self._vector(name, number)
        axis = self._groups[name].axes[-1]
        moved = first.at[axis].plus(self._evaluator.algebra.variable(lane))
        return crossed(self._common, [Point({**first.at, axis: moved})]), exists

    def _contract(self) -> None:
        p, schedule, evaluator = self._p, self._schedule, self._evaluator
        team_m = schedule.m.vectors // schedule.thread_m
        team_n = schedule.threads // team_m
        lanes = dict(zip("mn", p.divmod(self._at.thread, team_n), strict=True))
        numbers = {
            name: [lanes[name] + turn * team for turn in range(self._groups[name].vectors // team)]
            for name, team in (("m", team_m), ("n", team_n))
        }
        mine = {name: [self._vector(name, number) for number in numbers[name]] for name in "mn"}
        along = {name: crossed(self._common, [point for points, _ in mine[name] for point in points]) for name in "mn"}
        outputs, (work,) = crossed(along["m"], along["n"]), passes(schedule.code)
        results = {each: p.filled("float32", len(outputs), "results", neutral(each)) for each in work.reductions}
        with p.loop(ceil_div(self._tiles["k"].count, schedule.k.vectors), "step") as step, evaluator.scope():
            self._first["k"] = p.let(step * schedule.k.vectors, "first")
            self._stage_operands()
            with p.loop(schedule.k.size, "line", rolled=len(outputs) > 32) as line, evaluator.scope():
                term, exists = self._element("k", line)
                for staged in schedule.staged:
                    values = self._operand(staged, line, numbers[staged.along])
                    for at, point in enumerate(crossed(along[staged.along], term)):
                        evaluator.assume(staged.node, point, values[at])
                with p.when(exists), evaluator.scope():
                    evaluator.compute(work.roots, points := crossed(outputs, term))
                    for (reduction, result), (at, point) in itertools.product(results.items(), enumerate(points)):
                        value = evaluator.value(reduction.args[0], point)
                        result[at] = evaluator.arithmetic.combine(reduction, value, result[at])
        for (reduction, result), (at, point) in itertools.product(results.items(), enumerate(outputs)):
            evaluator.assume(reduction, point, result[at])
        for store, (rows, rows_exist), (columns, exist) in itertools.product(
            schedule.code.stores, mine["m"], mine["n"]
        ):
            evaluator.store(store, crossed(crossed(self._common, rows), columns), every(rows_exist, exist))

    def _stage_operands(self) -> None:
        """All the loads are issued before the barrier at which the block has finished with the last step's."""
        p, evaluator, k = self._p, self._evaluator, self._schedule.k
        writes = []
        for staged in self._schedule.staged:
            group = self._groups[staged.along]
            order = 1 if staged.runs_along else -1
            fast, slow = [group.vectors, k.vectors][::order]
            for *cell, is_mine in self._shared_out(fast, slow):
                column, band = cell[::order]
                vector = crossed(self._common, self._vector(staged.along, column)[0])
                lines = [crossed([term], vector) for term in self._vector("k", band)[0]]
                evaluator.compute([staged.node], [point for line in lines for point in line])
                for at, line in enumerate(lines):
                    address = self._address(staged, band * k.vector + at, column * group.vector)
                    writes.append((address, [evaluator.value(staged.node, point) for point in line], is_mine))
        ptx.sync_block(p)
        for address, values, is_mine in writes:
            ptx.store_shared(p, address, values, is_mine)
        ptx.sync_block(p)

    def _operand(self, staged: Staged, line: Expr, numbers: Sequence[Expr]) -> Array:
        vector = self._groups[staged.along].vector
        values = self._p.array("float32", len(numbers) * vector, "operand")
        for turn, number in enumerate(numbers):
            ptx.load_shared(self._p, values.run(turn * vector, vector), self._address(staged, line, number * vector))
        return values
