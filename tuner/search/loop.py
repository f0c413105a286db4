"""The search loop, the same for a real device and a replayed one."""

import functools
import itertools
from collections.abc import Callable, Iterator

from tuner.learning.cost_model import CostModel
from tuner.records import StopReason, Trial
from tuner.search.progress import CHEAP_TRIAL, Candidate, Progress
from tuner.search.scheduler import Executor, TrialScheduler
from tuner.search.seeds import choose_seeds
from tuner.search.space import SearchSpace
from tuner.search.stopping import seeds_agree
from tuner.search.strategies import REQUIRED_SEEDS, Strategy, make_strategy
from tuner.task import Neighbour, Task

FIRST_BUILDS = {"xgboost": 6, "genetic": 14}
"""How many seeds may start compiling at once. Seeds beyond the required ones are tried only if they start then."""
_FIRST_TRIALS = 8
_OVERTIME_TRIALS = 8
"""A job that is out of time with no working kernel may go on until it has had this many trials."""


class Search:
    """One job's search: first its seeds, then its strategy's proposals, until it converges or its budget is spent."""

    def __init__(
        self, task: Task, space: SearchSpace, executor: Executor, cost_model: CostModel[Neighbour], started_s: float
    ) -> None:
        self.task, self.space = task, space
        self.progress = Progress(CHEAP_TRIAL[executor.overlaps])
        resumed = [trial for trial in task.done if trial.config in space]
        for trial in resumed:
            self.progress.take(Candidate(trial.config, trial.origin))
            self.progress.record(trial)
        self._max_trials = task.budget.max_trials - (len(task.done) - len(resumed))
        self.scheduler = TrialScheduler(executor, space, self.progress, started_s)
        self._overlaps, self._cost_model = executor.overlaps, cost_model
        self._neighbours = task.neighbours if task.history else ()
        prior = cost_model.at_hand(self._neighbours) if self._neighbours else None
        self._seeds = choose_seeds(space, self._neighbours, prior, self.scheduler.has_binary)
        self._required_seeds = list(self._seeds)[: REQUIRED_SEEDS[task.strategy]]
        self.stop_reason: StopReason = "exhausted"

    def run(self, cancelled: Callable[[], bool] = lambda: False) -> Iterator[list[Trial]]:
        """Yield the trials as they finish, and an empty list now and then while waiting."""
        scheduler, progress = self.scheduler, self.progress
        seeds = [Candidate(config, "seed") for config in self._seeds]
        yield from self._start_seeds(seeds, cancelled)
        strategy = self.strategy()
        while not (reason := self._spent(cancelled)):
            if scheduler.receptive:
                if progress.taken.issuperset(self._required_seeds) and self.has_converged(strategy):
                    reason = "converged"
                    break
                scheduler.offer(
                    itertools.chain(seeds[: len(self._required_seeds)], strategy.proposals()), self._trials_left
                )
            if not scheduler.pending:
                break
            yield self._record(scheduler.collect())
        self.stop_reason = reason or "exhausted"
        yield self._record(scheduler.finished())

    def strategy(self) -> Strategy:
        task, prior = self.task, self._cost_model.informed_by(self._neighbours) if self._neighbours else None
        return make_strategy(task.strategy, self.space, self.progress, task.seed, prior, seeded=bool(self._seeds))

    def has_converged(self, strategy: Strategy) -> bool:
        """Seeds cannot speak for a family that neither the neighbours nor this job have tried."""
        tried = self._families_of_neighbours.union(trial.config.family for trial in self.progress.trials)
        return strategy.converged(seeds_agree=tried >= self.space.grids.keys() and seeds_agree(self.progress))

    @functools.cached_property
    def _families_of_neighbours(self) -> set[str]:
        trials = (trial for near in self._neighbours for trial in near.trials)
        return {trial.config.family for trial in trials if not self.space.is_stale(trial)}

    def _start_seeds(self, seeds: list[Candidate], cancelled: Callable[[], bool]) -> Iterator[list[Trial]]:
        """Time the first seeds that have a binary, since listing and ranking the space takes longer than that.

        Beside a GPU, the other seeds compile and run meanwhile. Some compilers are left for what the ranking turns up.
        """
        scheduler, enough = self.scheduler, len(self.progress.trials) + _FIRST_TRIALS
        if self._overlaps and not self._spent(cancelled):
            scheduler.offer(seeds, self._trials_left, most_builds=FIRST_BUILDS[self.task.strategy], eager=True)
        while not self._spent(cancelled):
            if not self._overlaps and scheduler.receptive and len(self.progress.trials) < enough:
                built = (seed for seed in seeds if scheduler.has_binary(seed.config))
                scheduler.offer(built, self._trials_left)
            if not scheduler.timing or (self._overlaps and len(self.progress.trials) >= enough):
                return
            yield self._record(scheduler.collect())

    def neighbours_used(self) -> list[Neighbour]:
        """The neighbours whose seeds have been tried or will be, nearest first."""
        used = (
            self._seeds[seed] for seed in self._seeds if seed in self.progress.taken or seed in self._required_seeds
        )
        return sorted({id(neighbour): neighbour for neighbour in used}.values(), key=lambda near: near.distance)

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
        return "max_seconds" if has_had_a_chance and self.scheduler.elapsed_s >= self.task.budget.max_seconds else None
