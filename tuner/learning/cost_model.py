"""The XGBoost cost model. It predicts the log of a latency over its workload's best, so all workloads can train it."""

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import numpy as np
import xgboost

from tuner.arrays import Array
from tuner.records import PastSearch, Trial
from tuner.search.space import SearchSpace

WORST = math.log(8)
"""The largest log slowdown that is told apart. Slower trials and failures count as this."""
PARAMETERS = {"max_depth": 6, "eta": 0.12, "min_child_weight": 1, "max_bin": 64, "colsample_bynode": 0.5}
TREES = 120
LOCAL_PARAMETERS = {"max_depth": 4, "eta": 0.3, "min_child_weight": 0.3, "max_bin": 32, "lambda": 0.5}
LOCAL_TREES = 20
_UPDATE_TREES = 10
_MOST_TREES = 200
_MOST_LATER_WORKLOADS = 128
"""How many workloads stay in the training data besides those of the first fit, which are the starter history's."""
_ROWS_PER_WORKLOAD = 256
_REHEARSED_ROWS = 2000

Past = TypeVar("Past", bound=PastSearch)


def slowdowns(trials: Sequence[Trial]) -> Array:
    latencies = np.array([trial.latency_us or math.inf for trial in trials], np.float64)
    best = latencies.min(initial=1e30)
    return np.asarray(np.minimum(np.log(latencies / best), WORST))


def fit_local(rows: Array, targets: Array, baseline: Array) -> xgboost.Booster:
    """A small model of what one job's own trials show beyond the baseline."""
    return _train(LOCAL_PARAMETERS, rows, targets - baseline, _weights(targets), LOCAL_TREES)


def predict(booster: xgboost.Booster, rows: Array) -> Array:
    return np.asarray(booster.inplace_predict(rows, validate_features=False))


class CostModel(Generic[Past]):
    """Learns from the past searches that it is shown. New ones add a few trees, and those seen before cost nothing."""

    def __init__(self, space_of: Callable[[Past], SearchSpace], *, in_background: bool = False) -> None:
        """`space_of` gives the space that a past search ran in.

        When it learns in the background, a job takes the model as it stands, and its neighbours benefit later jobs.
        """
        self._space_of = space_of
        self._learner = ThreadPoolExecutor(1, "cost-model") if in_background else None
        self._lock = threading.Lock()
        self._booster: xgboost.Booster | None = None
        self._examples: dict[Hashable, tuple[Array, Array]] = {}
        self._trials_seen: dict[Hashable, int] = {}
        self._first_workloads = 0

    def at_hand(self, neighbours: Sequence[Past]) -> xgboost.Booster | None:
        """The model as it stands. Only if there is none does it learn from these searches first."""
        return self._booster or self.informed_by(neighbours)

    def informed_by(self, neighbours: Sequence[Past]) -> xgboost.Booster | None:
        """The model after learning from these searches. It is never changed afterwards, so jobs can share it."""
        if self._learner and (booster := self._booster):
            if any(map(self._is_news, neighbours)):
                self._learner.submit(self._learn, neighbours)
            return booster
        self._learn(neighbours)
        return self._booster

    def _learn(self, neighbours: Sequence[Past]) -> None:
        with self._lock:
            if not (fresh := [examples for neighbour in neighbours if (examples := self._admit(neighbour))]):
                return
            self._first_workloads = self._first_workloads or len(self._examples)
            for oldest in list(self._examples)[self._first_workloads : -_MOST_LATER_WORKLOADS]:
                del self._examples[oldest], self._trials_seen[oldest]
            rows, targets = map(np.concatenate, zip(*self._examples.values(), strict=True))
            new_rows, new_targets = map(np.concatenate, zip(*fresh, strict=True))
            if not self._booster or self._booster.num_boosted_rounds() >= _MOST_TREES or 2 * len(new_rows) > len(rows):
                self._booster = _train(PARAMETERS, rows, targets, _weights(targets), TREES)
                return
            # Some old rows go along, or the new trees would undo what those taught.
            step = len(rows) // _REHEARSED_ROWS + 1
            rows, targets = np.concatenate((new_rows, rows[::step])), np.concatenate((new_targets, targets[::step]))
            self._booster = _train(PARAMETERS, rows, targets, _weights(targets), _UPDATE_TREES, self._booster)

    def _is_news(self, neighbour: Past) -> bool:
        return len(neighbour.trials) > 1.25 * self._trials_seen.get(neighbour.key, 1)

    def _admit(self, neighbour: Past) -> tuple[Array, Array] | None:
        """Keep the neighbour's rows and targets, and give them, unless about as many of its trials were seen before."""
        key = neighbour.key
        if not self._is_news(neighbour):
            return None
        space = self._space_of(neighbour)
        trials = sorted(
            (t for t in neighbour.trials if not (space.is_stale(t) or t.disturbed)),
            key=lambda trial: trial.latency_us or math.inf,
        )
        if len(trials) > _ROWS_PER_WORKLOAD:
            fast = _ROWS_PER_WORKLOAD // 4
            trials = trials[:fast] + trials[fast :: math.ceil((len(trials) - fast) / (_ROWS_PER_WORKLOAD - fast))]
        trials = [trial for trial in trials if trial.config in space]
        if len(trials) < 2:
            return None
        self._trials_seen[key] = len(neighbour.trials)
        self._examples[key] = space.features([trial.config for trial in trials]), slowdowns(trials)
        return self._examples[key]


def _weights(targets: Array) -> Array:
    """Fast trials weigh more, since their order matters and that of the slow ones hardly does."""
    return np.asarray(np.exp(-2.5 * targets))


def _train(
    parameters: dict[str, Any],
    rows: Array,
    targets: Array,
    weights: Array,
    trees: int,
    start: xgboost.Booster | None = None,
) -> xgboost.Booster:
    # It uses one thread, as the other cores are compiling or being timed.
    data = xgboost.DMatrix(rows, targets, weight=weights, nthread=1)
    return xgboost.train({**parameters, "nthread": 1}, data, trees, xgb_model=start)
