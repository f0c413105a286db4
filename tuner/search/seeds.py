"""From the nearest past workloads to the configs that are tried first."""

import math
from collections import Counter
from collections.abc import Sequence

import xgboost

from tuner.learning import cost_model
from tuner.learning.features import features
from tuner.records import Config, Neighbour
from tuner.search.space import Space

COUNT = 24
POOL = 160
_DEPTH = 24
_REFITTED = 2
"""Of a neighbour's fastest configs. Its others count only if they fit as they are."""
_DISTANCE_PER_SLOWDOWN = 10.0
"""A config 10% slower than its workload's best counts like the best of a workload one unit further away."""
_DISTANCE_PER_RANK = 0.15
"""So that no one neighbour can mislead the whole start."""
_PER_FORM = 3


def choose_seeds(
    space: Space, neighbours: Sequence[Neighbour], prior: xgboost.Booster | None
) -> dict[Config, Neighbour]:
    """The seeds, most promising first, with the neighbour that each came from.

    The nearest neighbour's best leads. The ranker orders the rest: it sees how a config's tiles fall on this shape.
    """
    pool = _pool(space, neighbours)
    configs = list(pool)
    if prior and len(configs) > 2:
        scores = cost_model.predict(prior, features(space, configs[1:]))
        configs[1:] = [configs[1 + place] for place in scores.argsort(kind="stable")]
    seeds: dict[Config, Neighbour] = {}
    forms: Counter[object] = Counter()
    for config in configs:
        if len(seeds) < COUNT and (plan := space.plan(config)) and forms[config.family, plan.static_params] < _PER_FORM:
            forms[config.family, plan.static_params] += 1
            seeds[config] = pool[config]
    return seeds


def _pool(space: Space, neighbours: Sequence[Neighbour]) -> dict[Config, Neighbour]:
    offers = []
    for index, neighbour in enumerate(neighbours):
        fastest = sorted((trial for trial in neighbour.trials if trial.latency_us), key=lambda t: t.latency_us or 0)
        for rank, trial in enumerate(fastest[:_DEPTH]):
            slowdown = math.log((trial.latency_us or 1) / (fastest[0].latency_us or 1))
            cost = neighbour.distance + _DISTANCE_PER_SLOWDOWN * slowdown + _DISTANCE_PER_RANK * rank
            offers.append((cost, index, rank, trial.config))
    pool: dict[Config, Neighbour] = {}
    for _, index, rank, config in sorted(offers)[:POOL]:
        if fitted := space.refit(config) if rank < _REFITTED else config if space.plan(config) else None:
            pool.setdefault(fitted, neighbours[index])
    return pool
