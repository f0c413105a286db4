"""A plain search, for when there is no service: some random configs, and then those nearest to the fastest."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from warmtune._studies.question import Outcome, Question, Settings, identity

RANDOM_TRIALS = 16
PATIENCE = 24
"""The search ends when this many trials after the random ones have not beaten the best."""
_SAMPLED = 2048


class PlainSearch:
    def __init__(self, question: Question) -> None:
        self._question = question
        self._pool = list(question.configs or sample(question.space or {}, _SAMPLED))
        random.Random(0).shuffle(self._pool)

    def propose(self, outcomes: Sequence[Outcome], count: int) -> list[Settings]:
        """Give up to `count` configs that have not been tried, or none if the search has ended."""
        candidates: Iterable[Settings] = self._pool
        working = [(outcome.latency_us, place) for place, outcome in enumerate(outcomes) if outcome.latency_us]
        if working and len(outcomes) >= RANDOM_TRIALS:
            _, place = min(working)
            if len(outcomes) > max(place, RANDOM_TRIALS) + PATIENCE:
                return []
            best = outcomes[place].config
            candidates = sorted([*self._steps(best), *self._pool], key=lambda config: _distance(best, config))
        tried = {identity(outcome.config) for outcome in outcomes}
        untried = {key: config for config in candidates if (key := identity(config)) not in tried}
        return list(untried.values())[: max(0, min(count, self._question.max_trials - len(outcomes)))]

    def _steps(self, config: Settings) -> Iterator[Settings]:
        """Give the configs of a space that differ in one knob. A sample would miss most of them."""
        for name, values in (self._question.space or {}).items():
            yield from ({**config, name: value} for value in values)


def sample(space: Mapping[str, Sequence[Any]], most: int) -> list[dict[str, Any]]:
    """List a space, or if it is larger than `most`, always the same random part of it. The first values come first."""
    sizes = [len(values) for values in space.values()]
    rows: Iterable[tuple[int, ...]] = itertools.product(*map(range, sizes))
    if math.prod(sizes) > most:
        rng = random.Random(0)
        rows = sorted({(0,) * len(sizes), *(tuple(map(rng.randrange, sizes)) for _ in range(most - 1))})
    return [{name: space[name][place] for name, place in zip(space, row, strict=True)} for row in rows]


def _distance(one: Settings, other: Settings) -> float:
    return sum(_gap(one.get(name), other.get(name)) for name in one.keys() | other.keys())


def _gap(one: Any, other: Any) -> float:
    if isinstance(one, int | float) and isinstance(other, int | float):
        return abs(math.asinh(one) - math.asinh(other))
    return float(one != other)
