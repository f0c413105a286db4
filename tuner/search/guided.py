"""The `xgboost` strategy: rank the whole space, try the top, and correct the ranking by what was found."""

from collections.abc import Iterator

import numpy as np
import xgboost

from tuner import cost_model
from tuner.features import ESTIMATE, features
from tuner.search.progress import Candidate, Progress
from tuner.space import Space

EXPLORATION = 0.08
DESCENT = 0.25
PATIENCE = (96, 48)
_FIRST_FIT = 8
_REFIT_GROWTH = 1.2


class Guided:
    def __init__(self, space: Space, progress: Progress, seed: int, prior: xgboost.Booster | None) -> None:
        self._space, self._progress, self._seed = space, progress, seed
        self._rng = np.random.default_rng(abs(seed))
        self._places = {config: place for place, config in enumerate(space.configs)}
        self._rows = features(space, space.configs)
        self._informed = prior is not None
        estimate = self._rows[:, ESTIMATE]
        self._baseline = cost_model.predict(prior, self._rows) if prior else estimate - estimate.min()
        self._scores = self._baseline
        self._order = np.argsort(self._scores + self._rng.normal(0, 0.01 if prior else 0.2, len(estimate))).tolist()
        self._shuffled = np.argsort(estimate + self._rng.normal(0, 0.5, len(estimate))).tolist()
        self._fitted_trials = 0

    def wishes(self) -> Iterator[Candidate]:
        self._refit()
        progress, configs = self._progress, self._space.configs
        taken = progress.origins.total()
        if progress.origins["random"] < int(EXPLORATION * taken):
            untried = (configs[place] for place in self._shuffled if configs[place] not in progress.taken)
            if config := next(untried, None):
                yield Candidate(config, "random")
        if progress.leaders and (room := int(DESCENT * taken) - progress.origins["local"]) > 0:
            steps = [step for step in self._space.adjacent(progress.leaders[0][1]) if step not in progress.taken]
            for step in sorted(steps, key=lambda step: self._scores[self._places[step]])[:room]:
                yield Candidate(step, "local")
        for place in self._order:
            yield Candidate(configs[place], "model")

    def converged(self) -> bool:
        return bool(self._progress.leaders) and self._progress.stale_trials >= PATIENCE[self._informed]

    def _refit(self) -> None:
        trials = self._progress.trials
        if len(trials) >= max(_FIRST_FIT, _REFIT_GROWTH * self._fitted_trials):
            self._fitted_trials = len(trials)
            places = [self._places[trial.config] for trial in trials]
            targets = cost_model.slowdowns(trials)
            local = cost_model.fit_local(self._rows[places], targets, self._baseline[places], 0)
            self._scores = self._baseline + cost_model.predict(local, self._rows)
            self._order = np.argsort(self._scores + self._rng.normal(0, 0.01, len(self._scores))).tolist()
