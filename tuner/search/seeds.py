"""From the nearest past workloads to the configs that are tried first."""

import heapq
import math
from collections import Counter
from collections.abc import Sequence

from tuner.records import Config, Neighbour
from tuner.space import Space

COUNT = {"cuda": 16, "cpu": 6}
DISTANCE_PER_SLOWDOWN = 10.0
"""A config 10% slower than its workload's best counts like the best of a workload one unit further away."""
REPEAT_PENALTY = 0.3
"""Added for each seed that a neighbour has given, so that no one neighbour can mislead the whole start."""
PER_FORM = 2
_DEPTH = 24


def choose_seeds(space: Space, neighbours: Sequence[Neighbour]) -> dict[Config, Neighbour]:
    """The seeds, refitted and most promising first, with the neighbour that each came from."""
    bests = [
        sorted((trial.latency_us, trial.config) for trial in neighbour.trials if trial.latency_us)[:_DEPTH]
        for neighbour in neighbours
    ]
    heap = [(neighbour.distance, index, 0) for index, neighbour in enumerate(neighbours) if bests[index]]
    heapq.heapify(heap)
    seeds: dict[Config, Neighbour] = {}
    given: Counter[int] = Counter()
    forms: Counter[object] = Counter()
    while heap and len(seeds) < COUNT[space.device.kind]:
        _, index, rank = heapq.heappop(heap)
        config = space.refit(bests[index][rank][1])
        if (
            config
            and config not in seeds
            and (plan := space.plan(config))
            and forms[config.family, plan.form] < PER_FORM
        ):
            seeds[config] = neighbours[index]
            given[index] += 1
            forms[config.family, plan.form] += 1
        if rank + 1 < len(bests[index]):
            slowdown = math.log(bests[index][rank + 1][0] / bests[index][0][0])
            cost = neighbours[index].distance + DISTANCE_PER_SLOWDOWN * slowdown + REPEAT_PENALTY * given[index]
            heapq.heappush(heap, (cost, index, rank + 1))
    return seeds
