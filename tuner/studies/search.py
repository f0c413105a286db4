"""A study's search. It is rebuilt from the stored trials for each request, so any process can go on with it."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import xgboost

from tuner.learning.cost_model import CostModel, predict
from tuner.records import Config, Origin, StopReason, StrategyName, Trial
from tuner.search.progress import Candidate, Progress
from tuner.search.seeds import choose_seeds
from tuner.search.stopping import Patience
from tuner.search.strategies import REQUIRED_SEEDS, Strategy, make_strategy
from tuner.studies.knobs import Settings
from tuner.studies.space import VERSION, KnobSpace, Subject

PATIENCE = {True: Patience(8, 12, 0.02), False: Patience(24, 32, 0.005)}
"""When a study ends, with history and without. Its trials cost far more than a job's, so it ends sooner."""
FIRST_ROUND = 8
_LEAST_ROUND = 2


@dataclass(frozen=True)
class PastStudy:
    """An earlier study of the same kernel, with its trials put in terms of the present study's knobs."""

    key: str
    distance: float
    trials: tuple[Trial, ...]
    space: KnobSpace


def recall(space: KnobSpace, key: str, subject: Subject, timings: Iterable[tuple[Settings, float | None]]) -> PastStudy:
    """Describe an earlier study to a new one. A trial with a value that the new one lacks counts as stale."""
    trials = []
    for settings, latency_us in timings:
        config, is_exact = space.knobs.closest(settings)
        trials.append(timed(config, latency_us, version=VERSION if is_exact else VERSION + 1))
    return PastStudy(key, space.subject.distance(subject), tuple(trials), space.on(subject))


def timed(config: Config, latency_us: float | None, origin: Origin = "random", version: int = VERSION) -> Trial:
    """A trial as the search needs it. All kinds of failure are alike to it."""
    return Trial(config, version, origin, "ok" if latency_us else "crash", latency_us, elapsed_s=0.0)


def new_cost_model() -> CostModel[PastStudy]:
    return CostModel(lambda past: past.space)


def opening(
    space: KnobSpace, neighbours: Sequence[PastStudy], prior: xgboost.Booster | None, strategy: StrategyName
) -> dict[Config, PastStudy | None]:
    """The configs that a study tries first, each with the neighbour that it came from, if any.

    The cost model's favourites resemble each other, so they are all slow when it is wrong. The neighbours' fastest
    configs are therefore chosen without it. It fills the round, and sorts all but the closest neighbour's fastest.
    """
    chosen: dict[Config, PastStudy | None] = {}
    chosen |= itertools.islice(choose_seeds(space, neighbours, None).items(), REQUIRED_SEEDS[strategy])
    if not chosen or prior is None:
        return chosen
    configs = list(dict.fromkeys([*chosen, *space.sample()]))
    ranking = [configs[place] for place in predict(prior, space.features(configs)).argsort(kind="stable")]
    favourites = [config for config in ranking if config not in chosen][: max(FIRST_ROUND - len(chosen), 0)]
    first, *others = list(chosen) + favourites
    return {config: chosen.get(config) for config in (first, *sorted(others, key=ranking.index))}


class StudySearch:
    """Says what a study should try next, and whether it has ended."""

    def __init__(
        self,
        space: KnobSpace,
        strategy: StrategyName,
        max_trials: int,
        seeds: Sequence[Config],
        prior: xgboost.Booster | None,
        trials: Sequence[Trial],
        pending: Sequence[Candidate] = (),
    ) -> None:
        """`trials` are in the order in which they were told. The `pending` configs were offered and not yet told."""
        self._space, self._strategy_name, self._max_trials = space, strategy, max_trials
        self._seeds, self._prior, self._pending = seeds, prior, len(pending)
        self._patience = PATIENCE[bool(seeds) and prior is not None]
        self._progress = Progress(cheap_trial=1.0)
        for trial in trials:
            self._progress.take(Candidate(trial.config, trial.origin))
            self._progress.record(trial)
        for candidate in pending:
            self._progress.take(candidate)

    def stop_reason(self) -> StopReason | None:
        """Why the study has ended, or None if it goes on. It does not converge while a config is pending."""
        told = len(self._progress.trials)
        if told >= self._space.knobs.size:
            return "exhausted"
        if told >= self._max_trials:
            return "max_trials"
        return "converged" if not self._pending and self._has_converged() and not self._unknown_steps() else None

    def propose(self, count: int) -> list[Candidate]:
        """Up to `count` new configs. It gives no more than are sure to be needed, however many are asked for."""
        progress = self._progress
        count = min(count, self._max_trials - len(progress.taken))
        steps = [Candidate(config, "local") for config in self._unknown_steps()]
        if self._has_converged():
            return steps[: max(count, 0)]
        needed = max(math.ceil(self._patience.least - progress.stale_trials), _LEAST_ROUND)
        room = min(count, needed - self._pending)
        seeds = [Candidate(config, "seed") for config in self._seeds]
        chosen: list[Candidate] = []
        for candidate in itertools.chain(seeds, steps, self._strategy.proposals()):
            if len(chosen) >= room:
                break
            if candidate.config not in progress.taken:
                progress.take(candidate)
                chosen.append(candidate)
        return chosen

    def _has_converged(self) -> bool:
        progress = self._progress
        may_end = progress.stale_trials >= self._patience.least and progress.taken.issuperset(self._seeds)
        return may_end and self._strategy.converged()

    def _unknown_steps(self) -> list[Config]:
        """The single steps from the best config to a value that its knob has had in no trial.

        A history of smaller shapes never favours a larger tile, so a study could otherwise end without trying one.
        """
        progress = self._progress
        tried = {setting for config in progress.taken for setting in config.settings}
        steps = self._space.adjacent(progress.leaders[0][1]) if progress.leaders else []
        return [step for step in steps if not tried.issuperset(step.settings)]

    @functools.cached_property
    def _strategy(self) -> Strategy:
        # The random seed moves on, so that a space that is too large to list is sampled anew in each round.
        seed = len(self._progress.trials)
        name, patience = self._strategy_name, self._patience
        return make_strategy(
            name, self._space, self._progress, seed, self._prior, seeded=bool(self._seeds), patience=patience
        )
