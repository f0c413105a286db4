"""The strategies and the seeding, on a space of knobs that has no workload, no device and far too many settings."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest

from tuner.learning.cost_model import CostModel
from tuner.records import Config, Trial
from tuner.search.progress import Progress
from tuner.search.seeds import choose_seeds
from tuner.search.space import SearchSpace
from tuner.search.strategies import make_strategy

KNOBS = "abcdefghijkl"


class Bowl(SearchSpace):
    """It has 10¹² settings, and those with an odd `a` are not valid."""

    def __init__(self, version=1):
        self.grids, self._version = {"bowl": dict.fromkeys(KNOBS, tuple(range(10)))}, version

    def fits(self, family, knobs):
        return knobs["a"] % 2 == 0

    def features(self, configs):
        return np.array([[0, *config.knobs.values()] for config in configs], np.float32)

    def version(self, family):
        return self._version


class Past(NamedTuple):
    key: str
    distance: float
    trials: tuple


def uniform(value):
    return Config.of("bowl", dict.fromkeys(KNOBS, value))


def timed(config, version=1, origin="random"):
    latency_us = 10.0 + sum((value - 4) ** 2 for value in config.knobs.values())
    return Trial(config, version, origin, "ok", latency_us, 0.0, compile_s=1.0)


@pytest.mark.parametrize("name", ["xgboost", "genetic"])
def test_a_strategy_beats_random_picks_in_a_space_too_large_to_list(name):
    space, progress = Bowl(), Progress()
    strategy = make_strategy(name, space, progress, 0, None, seeded=False)
    for _ in range(75):
        untried = (candidate for candidate in strategy.proposals() if candidate.config not in progress.taken)
        batch = list(itertools.islice(untried, 4))
        for candidate in batch:
            assert candidate.config in space
            progress.take(candidate)
            progress.record(timed(candidate.config, origin=candidate.origin))
    assert progress.best_us < 0.8 * min(timed(config).latency_us for config in space.sample(1)[:300])


def test_a_trial_of_another_version_is_a_weaker_seed():
    nearer, further = Past("nearer", 0.0, (timed(uniform(2), 1),)), Past("further", 1.0, (timed(uniform(6), 2),))
    assert list(choose_seeds(Bowl(version=1), [nearer, further], None)) == [uniform(2), uniform(6)]
    assert list(choose_seeds(Bowl(version=2), [nearer, further], None)) == [uniform(6), uniform(2)]


def test_trials_of_another_version_do_not_train_the_cost_model():
    past = Past("past", 0.0, tuple(timed(uniform(value)) for value in (2, 4, 6)))
    assert CostModel(lambda _: Bowl(version=1)).informed_by([past]) is not None
    assert CostModel(lambda _: Bowl(version=2)).informed_by([past]) is None
