"""Chooses the configs that are tried first, from the trials of the nearest past searches."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import xgboost

from tuner.learning import cost_model
from tuner.records import Config, PastSearch
from tuner.search.space import SearchSpace

COUNT = 24
POOL = 160
_DEPTH = 24
_REFITTED = 2
"""How many of a neighbour's fastest configs are refitted. Its others count only if they fit as they are."""
_DISTANCE_PER_SLOWDOWN = 10.0
"""A config 10% slower than its workload's best counts like the best of a workload one unit further away."""
_DISTANCE_PER_RANK = 0.15
"""Each place down a neighbour's ranking adds this, so that no one neighbour can supply all the seeds."""
_DISTANCE_IF_STALE = 1.5
"""What is added for a trial that was disturbed, or that timed another version of its family."""
_PER_BUILD = 3
_LEAST_BUILT = 8

Past = TypeVar("Past", bound=PastSearch)


def choose_seeds(
    space: SearchSpace,
    neighbours: Sequence[Past],
    prior: xgboost.Booster | None,
    has_binary: Callable[[Config], bool] = lambda _: False,
) -> dict[Config, Past]:
    """The seeds, most promising first, with the neighbour that each came from.

    The closest neighbour's fastest config is tried first. The cost model sorts the other seeds, since it sees how a
    config's tiles fall on this shape. Only a few seeds may compile to the same code. If few of them have
    a binary, weaker ones that do are added, since they cost next to nothing.
    """
    pool = _pool(space, neighbours)
    configs = list(pool)
    if prior and len(configs) > 2:
        scores = cost_model.predict(prior, space.features(configs[1:]))
        configs[1:] = [configs[1 + place] for place in scores.argsort(kind="stable")]
    seeds: dict[Config, Past] = {}
    builds: Counter[Hashable] = Counter()
    for config in configs:
        if len(seeds) < COUNT and builds[build := space.build(config)] < _PER_BUILD:
            builds[build] += 1
            seeds[config] = pool[config]
    lacking = _LEAST_BUILT - sum(1 for _ in itertools.islice(filter(has_binary, seeds), _LEAST_BUILT))
    built = (config for config in configs if config not in seeds and has_binary(config))
    return seeds | {config: pool[config] for config in itertools.islice(built, lacking)}


def _pool(space: SearchSpace, neighbours: Sequence[Past]) -> dict[Config, Past]:
    """The neighbours' fast configs that are valid here, those of the nearest and the fastest first."""
    offers = []
    for index, neighbour in enumerate(neighbours):
        fastest = sorted((trial for trial in neighbour.trials if trial.latency_us), key=lambda t: t.latency_us or 0)
        for rank, trial in enumerate(fastest[:_DEPTH]):
            slowdown = math.log((trial.latency_us or 1) / (fastest[0].latency_us or 1))
            cost = neighbour.distance + _DISTANCE_PER_SLOWDOWN * slowdown + _DISTANCE_PER_RANK * rank
            offers.append(
                (cost + _DISTANCE_IF_STALE * (space.is_stale(trial) or trial.disturbed), index, rank, trial.config)
            )
    pool: dict[Config, Past] = {}
    for _, index, rank, config in sorted(offers)[:POOL]:
        if fitted := space.refit(config) if rank < _REFITTED else config if config in space else None:
            pool.setdefault(fitted, neighbours[index])
    return pool
