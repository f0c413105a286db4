"""What a search has tried so far. The loop writes it and the strategy reads it."""

import bisect
import math
from collections import Counter
from typing import NamedTuple

from tuner.records import Config, Origin, Trial

_REAL_GAIN = 0.015
"""The share by which a trial must beat the best to count as a gain. A smaller step is as likely to be noise."""
CHEAP_TRIAL = {True: 0.3, False: 0.5}
"""The weight of a trial that needed no compiling, where compiling overlaps with timing and where it does not.

At 1, a burst of them could end a search before its first build.
"""


class Candidate(NamedTuple):
    config: Config
    origin: Origin


class Progress:
    def __init__(self, cheap_trial: float = CHEAP_TRIAL[True]) -> None:
        self._cheap_trial = cheap_trial
        self.trials: list[Trial] = []
        self.taken: set[Config] = set()
        """The configs that are measured, being compiled or measured, or ruled out."""
        self.origins: Counter[Origin] = Counter()
        self.leaders: list[tuple[float, Config]] = []
        """Each trial that worked, fastest first."""
        self.stale_trials = 0.0
        """The trials since the last real gain. Those that needed no compiling count less."""
        self._mark_us = math.inf

    @property
    def best_us(self) -> float | None:
        return self.leaders[0][0] if self.leaders else None

    def take(self, candidate: Candidate) -> None:
        self.taken.add(candidate.config)
        self.origins[candidate.origin] += 1

    def record(self, trial: Trial) -> None:
        self.trials.append(trial)
        self.stale_trials += 1 if trial.compile_s else self._cheap_trial
        if trial.latency_us is not None:
            bisect.insort(self.leaders, (trial.latency_us, trial.config))
            if trial.latency_us < self._mark_us * (1 - _REAL_GAIN):
                self._mark_us, self.stale_trials = trial.latency_us, 0.0
