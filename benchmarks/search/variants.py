"""Searches that differ from the product's in one part."""

import random
from collections.abc import Iterable
from typing import NamedTuple

from tuner.search.loop import Search
from tuner.search.progress import Candidate
from tuner.search.strategies import Strategy


class _Shuffled(NamedTuple):
    candidates: list[Candidate]

    def proposals(self) -> Iterable[Candidate]:
        return self.candidates

    def converged(self, *, seeds_agree: bool = False) -> bool:
        return False


class Persistent(Search):
    """It never stops early, so that a time to arrive is not cut short by giving up."""

    def has_converged(self, strategy: Strategy) -> bool:
        return False


class Blind(Search):
    """Uniform random search."""

    def strategy(self) -> Strategy:
        configs = random.Random(self.task.seed).sample(self.space.sample(), len(self.space.sample()))
        return _Shuffled([Candidate(config, "random") for config in configs])
