"""Writes a nest as a kernel in which each thread keeps its tiles in registers: a map, or reductions over rows.

A *row* is one tile of the outer axes. Its inner tiles are dealt out in turn to the threads that share it. If they fit
the threads' registers, they are read once and serve every pass. Otherwise each pass streams them again.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tuner.kernels.cuda.formula.evaluator import CudaEvaluator, Tiles
from tuner.kernels.cuda.formula.exchange import Exchange, Team
from tuner.kernels.cuda.lib import hopper
from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.cuda.lib.launch import launch
from tuner.kernels.family import ceil_div
from tuner.kernels.formula.arithmetic import choose, neutral
from tuner.kernels.formula.evaluator import Point, crossed, distinct
from tuner.kernels.formula.planning import StepSizes
from tuner.kernels.program import Expr, Program, every
from tuner.ops.formula.nests import PART, Code, Pass, outer_stores, passes

Slot = tuple[list[Point], Expr]
"""The points of one inner tile, and whether it exists."""


class RegisterSchedule(NamedTuple):
    code: Code
    tile: tuple[tuple[str, int], ...]
    whole: tuple[str, ...]
    """The axes that one tile covers."""
    team: Team
    slots: int
    """The tiles that a thread holds at a time."""
    full_slots: int
    """How many of those exist for every thread, at any size that this schedule serves."""
    streams: bool
    in_parts: bool
    """Whether several blocks take a row, and each stores its own partial results."""
    shared_bytes: int
    resident: int

    def emit(self, p: Program, sizes: StepSizes) -> None:
        if self.code.inner:
            _Reduction(p, self, sizes).emit()
        else:
            _emit_map(p, self, sizes)


def _emit_map(p: Program, schedule: RegisterSchedule, sizes: StepSizes) -> None:
    evaluator, threads = CudaEvaluator(p, schedule.code, sizes.all), schedule.team.threads
    tiles = Tiles(p, evaluator, schedule.code.outer, dict(schedule.tile), schedule.whole, sizes)
    in_block = schedule.slots * threads
    with launch(p, ceil_div(tiles.count, in_block), threads, resident=schedule.resident) as at:
        first = p.let(at.block * in_block + at.thread, "first")
        slots = [tiles.points(first + slot * threads, exists=tiles.divides(in_block)) for slot in range(schedule.slots)]
        evaluator.compute(schedule.code.stores, [point for points, _ in slots for point in points])
        for points, exists in slots:
            for store in schedule.code.stores:
                evaluator.store(store, points, exists)


class _Reduction:
    def __init__(self, p: Program, schedule: RegisterSchedule, sizes: StepSizes) -> None:
        self._p, self._schedule, code = p, schedule, schedule.code
        self._evaluator = CudaEvaluator(p, code, sizes.all)
        self._outer, self._inner = (
            Tiles(p, self._evaluator, axes, dict(schedule.tile), schedule.whole, sizes) for axes in code[:2]
        )
        self._parts = sizes["parts"] if schedule.in_parts else schedule.team.cluster
        self._sharers = p.let(self._parts * schedule.team.row_threads, "sharers")
        self._steps = p.let(ceil_div(self._inner.count, self._sharers * schedule.slots), "steps")

    def emit(self) -> None:
        p, schedule, team, evaluator = self._p, self._schedule, self._schedule.team, self._evaluator
        bands = p.let(ceil_div(self._outer.count, team.rows), "bands")
        # A cluster's blocks have to be neighbours. Otherwise neighbours take the same part, which is adjacent memory.
        divisor = Divisor(p, bands if schedule.in_parts else team.cluster)
        blocks = bands * self._parts
        with launch(
            p, blocks, team.threads, schedule.shared_bytes, cluster=team.cluster, resident=schedule.resident
        ) as at:
            band, part = divisor.divmod(at.block)[:: -1 if schedule.in_parts else 1]
            self._exchange = Exchange(p, evaluator.arithmetic, team, at)
            row = band * team.rows + self._exchange.row
            points, self._row_exists = self._outer.points(row, exists=self._outer.divides(team.rows))
            self._rows = crossed([Point({PART: evaluator.algebra.variable(part)})], points)
            self._first = p.let(part * team.row_threads + self._exchange.member, "first")
            self._held = [] if schedule.streams else self._slots(0)
            every_pass = passes(schedule.code)
            for each in every_pass:
                self._pass(each, is_last=each is every_pass[-1])
            is_first = every(self._row_exists, (self._exchange.member if schedule.in_parts else self._first) == 0)
            if stores := outer_stores(schedule.code):
                with p.when(is_first), evaluator.scope():
                    for store in stores:
                        evaluator.store(store, self._rows)
            if team.cluster > 1:  # Shared memory has to outlive its readers.
                hopper.arrive_cluster(p, publish=False)
                hopper.await_cluster(p)

    def _slots(self, step: Expr) -> list[Slot]:
        schedule, sharers, count = self._schedule, self._sharers, self._inner.count
        is_known = isinstance(count, int) and isinstance(sharers, int)
        slots = []
        for slot in range(schedule.slots):
            last = (self._steps - 1) * schedule.slots + slot
            is_full = slot < schedule.full_slots or (is_known and (last + 1) * sharers <= count)
            number = self._first + (step * schedule.slots + slot) * sharers
            slots.append(self._inner.points(number, exists=is_full))
        return slots

    @contextmanager
    def _visit(self) -> Iterator[Sequence[Slot]]:
        """Go through the thread's share of its row."""
        if not self._schedule.streams:
            yield self._held
            return
        with self._p.loop(self._steps, "step") as step, self._evaluator.scope():
            yield self._slots(step)

    def _pass(self, work: Pass, *, is_last: bool) -> None:
        p, evaluator, arithmetic = self._p, self._evaluator, self._evaluator.arithmetic
        results = [
            (reduction, row, p.variable(neutral(reduction), "result"))
            for reduction in work.reductions
            for row in distinct(reduction, self._rows)
        ]
        if self._schedule.streams:
            evaluator.hoist(work.roots, self._rows)
        with self._visit() as slots:
            evaluator.compute(work.roots, crossed(self._rows, [point for points, _ in slots for point in points]))
            for points, exists in slots:
                for store in work.stores:
                    evaluator.store(store, crossed(self._rows, points), every(self._row_exists, exists))
            for reduction, row, result in results:
                shares = []
                for points, exists in slots:
                    terms = (evaluator.value(reduction.args[0], point) for point in crossed([row], points))
                    shares.append(
                        arithmetic.keep(choose(exists, arithmetic.combine(reduction, *terms), neutral(reduction)))
                    )
                result[0] = arithmetic.combine(reduction, *shares, *[result[0]] * self._schedule.streams)
        if results:
            self._exchange.total([(reduction, result) for reduction, _, result in results], for_all=not is_last)
        for reduction, row, result in results:
            evaluator.assume(reduction, row, result[0])
