"""The XGBoost ranker. It predicts the log of a config's latency over its workload's best, so workloads pool."""

import math
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import xgboost

from tuner.learning.features import features
from tuner.records import Neighbour, Trial
from tuner.reference import Array
from tuner.search.space import Space

WORST = math.log(8)
"""How much slower still is of no interest. A failure counts as this."""
PARAMETERS = {"max_depth": 6, "eta": 0.12, "min_child_weight": 1, "max_bin": 64, "colsample_bynode": 0.5}
TREES = 120
LOCAL_PARAMETERS = {"max_depth": 4, "eta": 0.3, "min_child_weight": 0.3, "max_bin": 32, "lambda": 0.5}
LOCAL_TREES = 20
_UPDATE_TREES = 10
_MOST_TREES = 200
_MOST_WORKLOADS = 192
_ROWS_PER_WORKLOAD = 256
_REHEARSED_ROWS = 2000


def slowdowns(trials: Sequence[Trial]) -> Array:
    latencies = np.array([trial.latency_us or math.inf for trial in trials])
    best = latencies.min(initial=1e30)
    return np.asarray(np.minimum(np.log(latencies / best), WORST))


def fit_local(rows: Array, targets: Array, baseline: Array) -> xgboost.Booster:
    """A small model of what one job's own trials show beyond the baseline."""
    return _train(LOCAL_PARAMETERS, rows, targets - baseline, _weights(targets), LOCAL_TREES)


def predict(booster: xgboost.Booster, rows: Array) -> Array:
    return np.asarray(booster.inplace_predict(rows, validate_features=False))


class CostModel:
    """Trained on the history that passes through one tuner. New records add a few trees; old ones cost nothing."""

    def __init__(self, *, in_background: bool = False) -> None:
        """In the background, a job takes the model as it stands, and its neighbours benefit the jobs after it."""
        self._learner = ThreadPoolExecutor(1, "ranker") if in_background else None
        self._lock = threading.Lock()
        self._booster: xgboost.Booster | None = None
        self._examples: dict[tuple[str, str], tuple[Array, Array]] = {}
        self._trials_seen: dict[tuple[str, str], int] = {}

    def informed_by(self, neighbours: Sequence[Neighbour]) -> xgboost.Booster | None:
        """A model that is never changed afterwards, so that jobs can share it."""
        if self._learner and (booster := self._booster):
            if any(map(self._is_news, neighbours)):
                self._learner.submit(self._learn, neighbours)
            return booster
        self._learn(neighbours)
        return self._booster

    def _learn(self, neighbours: Sequence[Neighbour]) -> None:
        with self._lock:
            if not (fresh := [examples for neighbour in neighbours if (examples := self._admit(neighbour))]):
                return
            rows, targets = map(np.concatenate, zip(*self._examples.values(), strict=True))
            new_rows, new_targets = map(np.concatenate, zip(*fresh, strict=True))
            if not self._booster or self._booster.num_boosted_rounds() >= _MOST_TREES or 2 * len(new_rows) > len(rows):
                self._booster = _train(PARAMETERS, rows, targets, _weights(targets), TREES)
                return
            # Some old rows go along, or the new trees would undo what those taught.
            step = len(rows) // _REHEARSED_ROWS + 1
            rows, targets = np.concatenate((new_rows, rows[::step])), np.concatenate((new_targets, targets[::step]))
            self._booster = _train(PARAMETERS, rows, targets, _weights(targets), _UPDATE_TREES, self._booster)

    def _is_news(self, neighbour: Neighbour) -> bool:
        return len(neighbour.trials) > 1.25 * self._trials_seen.get((neighbour.workload.key, neighbour.device.id), 1)

    def _admit(self, neighbour: Neighbour) -> tuple[Array, Array] | None:
        """Its rows and targets, unless it has brought about as many trials before."""
        key = (neighbour.workload.key, neighbour.device.id)
        if not self._is_news(neighbour):
            return None
        space = Space(neighbour.workload, neighbour.device)
        trials = sorted(neighbour.trials, key=lambda trial: trial.latency_us or math.inf)
        if len(trials) > _ROWS_PER_WORKLOAD:
            fast = _ROWS_PER_WORKLOAD // 4
            trials = trials[:fast] + trials[fast :: math.ceil((len(trials) - fast) / (_ROWS_PER_WORKLOAD - fast))]
        trials = [trial for trial in trials if space.plan(trial.config)]
        if len(trials) < 2:
            return None
        self._trials_seen[key] = len(neighbour.trials)
        self._examples[key] = features(space, [trial.config for trial in trials]), slowdowns(trials)
        if len(self._examples) > _MOST_WORKLOADS:
            oldest = list(self._examples)[_MOST_WORKLOADS // 3]  # the first third stays: it holds the starter history
            del self._examples[oldest], self._trials_seen[oldest]
        return self._examples[key]


def _weights(targets: Array) -> Array:
    """The order matters among the fast configs, and hardly among the slow."""
    return np.asarray(np.exp(-2.5 * targets))


def _train(
    parameters: dict[str, Any],
    rows: Array,
    targets: Array,
    weights: Array,
    trees: int,
    start: xgboost.Booster | None = None,
) -> xgboost.Booster:
    # One thread: the other cores are compiling or being timed.
    data = xgboost.DMatrix(rows, targets, weight=weights, nthread=1)
    return xgboost.train({**parameters, "nthread": 1}, data, trees, xgb_model=start)
