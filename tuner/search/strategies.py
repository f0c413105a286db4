"""What a strategy is, and how one is chosen by its name."""

from collections.abc import Iterable
from typing import Protocol

import xgboost

from tuner.records import StrategyName
from tuner.search.genetic import Genetic
from tuner.search.guided import Guided
from tuner.search.progress import Candidate, Progress
from tuner.search.space import SearchSpace
from tuner.search.stopping import Patience

REQUIRED_SEEDS = {"xgboost": 4, "genetic": 12}
"""How many seeds are tried before anything that the strategy proposes, even if they must wait for a compiler."""


class Strategy(Protocol):
    """Proposes configs. It is told the results through the `Progress` that it was made with."""

    def proposals(self) -> Iterable[Candidate]:
        """What to try next, best first, and in the end everything that it knows of. Asking commits to nothing."""

    def converged(self, *, seeds_agree: bool = False) -> bool:
        """Whether too little gain is left to expect. It takes less to be sure of that if the job's seeds agree."""


def make_strategy(
    name: StrategyName,
    space: SearchSpace,
    progress: Progress,
    seed: int,
    prior: xgboost.Booster | None,
    *,
    seeded: bool,
    patience: Patience | None = None,
) -> Strategy:
    """`seed` is the random seed, `prior` the cost model that history gave, and `seeded` whether it gave any configs.

    The default `patience` suits jobs, whose trials are cheap.
    """
    if name == "genetic":
        return Genetic(space, progress, seed, seeded=seeded, patience=patience)
    return Guided(space, progress, seed, prior, patience)
