"""The stopping rules: whether the seeds agree, and an estimate of how much a search still stands to gain."""

from typing import NamedTuple

import numpy as np

from tuner.arrays import Array
from tuner.search.progress import Progress

AGREEING_SEEDS = 3
AGREEMENT = 1.05
_LEAST_DOUBT = 0.03
_CONTENDERS = 64
_DRAWS = np.random.default_rng(0).standard_normal((256, _CONTENDERS))


class Patience(NamedTuple):
    """A search ends after `least` trials without a gain if it expects less than `gain`, and after `most` anyway."""

    least: int
    most: int
    gain: float


def seeds_agree(progress: Progress) -> bool:
    """Whether several seeds came close to the best, which suggests that the history has foreseen this workload."""
    if progress.best_us is None:
        return False
    seeds_us = (trial.latency_us for trial in progress.trials if trial.origin == "seed" and trial.latency_us)
    return sum(latency_us <= AGREEMENT * progress.best_us for latency_us in seeds_us) >= AGREEING_SEEDS


def expected_gain(untried: Array, foreseen: Array, found: Array) -> float:
    """The share by which the best latency would fall if all the rest were tried.

    The arguments are logs of slowdowns: predicted for the untried configs, and predicted and found for the trials.
    The prediction error on the faster half of the trials is taken as the model's uncertainty, so a history that
    misleads keeps the search going.
    """
    if not untried.size:
        return 0.0
    fast = found <= np.median(found)
    doubt = max(float(np.std(found[fast] - foreseen[fast])), _LEAST_DOUBT)
    contenders = np.sort(untried)[:_CONTENDERS]
    outcomes = (contenders + doubt * _DRAWS[:, : contenders.size]).min(axis=1)
    return float(np.maximum(-outcomes, 0).mean())
