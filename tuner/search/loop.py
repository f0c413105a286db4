"""The search loop, the same for a real device and a replayed one."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from tuner.cost_model import Ranker
from tuner.records import Neighbour, StopReason, Task, Trial
from tuner.search.bench import Bench, Rig
from tuner.search.genetic import Genetic
from tuner.search.guided import Guided
from tuner.search.progress import Candidate, Progress
from tuner.search.seeds import choose_seeds
from tuner.space import Space

_OVERTIME_TRIALS = 8
"""A job that is out of time with no working kernel may go on until it has had this many trials."""


class Strategy(Protocol):
    def wishes(self) -> Iterable[Candidate]:
        """What to try next, best first, and in the end everything. Asking commits to nothing."""

    def converged(self) -> bool:
        """Whether too little gain is left to expect."""


class Search:
    def __init__(self, task: Task, space: Space, rig: Rig, ranker: Ranker, started_s: float) -> None:
        self.task, self.space, self._ranker = task, space, ranker
        self.progress = Progress()
        resumed = [trial for trial in task.done if space.plan(trial.config) is not None]
        for trial in resumed:
            self.progress.take(Candidate(trial.config, trial.origin))
            self.progress.record(trial)
        self._max_trials = task.budget.max_trials - (len(task.done) - len(resumed))
        self.bench = Bench(rig, space, self.progress, started_s)
        self._neighbours: Sequence[Neighbour] = task.neighbours if task.history else ()
        self.seeds = choose_seeds(space, self._neighbours)
        self.stop_reason: StopReason = "exhausted"

    def run(self, cancelled: Callable[[], bool] = lambda: False) -> Iterator[list[Trial]]:
        """Yield the trials as they finish, and an empty list now and then while waiting."""
        bench, progress = self.bench, self.progress
        seeds = [Candidate(config, "seed") for config in self.seeds]
        if not self._spent(cancelled):
            bench.offer(seeds, self._trials_left, eager=True)  # they run while the space is listed and ranked
        strategy = self.strategy()
        while not (reason := self._spent(cancelled)):
            if bench.receptive:
                if progress.taken.issuperset(self.seeds) and strategy.converged():
                    reason = "converged"
                    break
                bench.offer(itertools.chain(seeds, strategy.wishes()), self._trials_left)
            if not bench.pending:
                break
            yield self._record(bench.collect())
        self.stop_reason = reason or "exhausted"
        yield self._record(bench.finished())

    def strategy(self) -> Strategy:
        if self.task.strategy == "genetic":
            return Genetic(self.space, self.progress, self.task.seed, seeded=bool(self.seeds))
        prior = self._ranker.informed_by(self._neighbours) if self._neighbours else None
        return Guided(self.space, self.progress, self.task.seed, prior)

    @property
    def _trials_left(self) -> int:
        return self._max_trials - len(self.progress.trials)

    def _record(self, trials: list[Trial]) -> list[Trial]:
        for trial in trials:
            self.progress.record(trial)
        return trials

    def _spent(self, cancelled: Callable[[], bool]) -> StopReason | None:
        if cancelled():
            return "cancelled"
        if self._trials_left <= 0:
            return "max_trials"
        has_had_a_chance = self.progress.leaders or len(self.progress.trials) >= _OVERTIME_TRIALS
        return "max_seconds" if has_had_a_chance and self.bench.elapsed_s >= self.task.budget.max_seconds else None
