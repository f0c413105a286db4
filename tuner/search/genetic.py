"""The `genetic` strategy: a steady-state population of the fastest trials, which starts from the seeds."""

import random
from collections.abc import Iterator

from tuner.learning.features import ESTIMATE, features
from tuner.records import Config
from tuner.search.progress import Candidate, Progress
from tuner.search.space import Space

POPULATION = 12
FOUNDERS = 14
"""Random configs that start a population which has no seeds."""
IMMIGRATION = 0.2
CROSSOVER = 0.5
JITTER = 0.2
PATIENCE = {True: 72, False: 128}
"""With seeds and without: the trials since the last gain that end a search."""
_BROOD = 64
_TRIALS_PER_BROOD = 8


class Genetic:
    def __init__(self, space: Space, progress: Progress, seed: int, *, seeded: bool) -> None:
        self._space, self._progress, self._seeded = space, progress, seeded
        self._rng = random.Random(seed)
        self._random_picks = self._shuffle()
        self._brood: list[Config] = []
        self._bred_at = 0

    def proposals(self) -> Iterator[Candidate]:
        progress = self._progress
        random_picks = (Candidate(config, "random") for config in self._random_picks if config not in progress.taken)
        due = max(int(IMMIGRATION * progress.origins.total()), 0 if self._seeded else FOUNDERS)
        yield from (pick for _, pick in zip(range(due - progress.origins["random"]), random_picks, strict=False))
        if progress.leaders:
            self._brood = [child for child in self._brood if child not in progress.taken]
            if not self._brood or len(progress.trials) >= self._bred_at + _TRIALS_PER_BROOD:
                self._brood, self._bred_at = self._breed(), len(progress.trials)
            yield from (Candidate(child, "genetic") for child in self._brood)
        yield from random_picks

    def converged(self) -> bool:
        return bool(self._progress.leaders) and self._progress.stale_trials >= PATIENCE[self._seeded]

    def _shuffle(self) -> list[Config]:
        """At random, but the plausible by first principles sooner, and every family's first member soonest."""
        estimates = features(self._space, self._space.configs)[:, ESTIMATE].tolist()
        draws = sorted(
            zip((value + self._rng.gauss(0, JITTER) for value in estimates), self._space.configs, strict=True)
        )
        firsts = {config.family: config for _, config in reversed(draws)}
        return sorted((config for _, config in draws), key=lambda config: config is not firsts[config.family])

    def _breed(self) -> list[Config]:
        population = [config for _, config in self._progress.leaders[:POPULATION]]
        fitness = [1 / (rank + 1) for rank in range(len(population))]
        brood: dict[Config, None] = {}
        for _ in range(2 * _BROOD):
            mother, father = self._rng.choices(population, fitness, k=2)
            child = self._cross(mother, father) if self._rng.random() < CROSSOVER else mother
            while child in self._progress.taken and self._rng.random() < 0.75:
                child = self._mutate(child)
            if child not in self._progress.taken:
                brood[child] = None
            if len(brood) == _BROOD:
                break
        return list(brood)

    def _cross(self, mother: Config, father: Config) -> Config:
        """Knobs of one name mean one thing, so parents of different families cross too."""
        his = father.knobs
        genes = tuple((name, self._rng.choice((value, his.get(name, value)))) for name, value in mother.settings)
        child = Config(mother.family, genes)
        return child if self._space.plan(child) else mother

    def _mutate(self, config: Config) -> Config:
        rows = self._space.families[config.family].knobs
        for _ in range(4):
            knobs = config.knobs
            for name in self._rng.sample(list(knobs), min(self._rng.choice((1, 1, 2)), len(knobs))):
                place = rows[name].index(knobs[name]) + self._rng.choice((-2, -1, -1, -1, 1, 1, 1, 2))
                knobs[name] = rows[name][min(max(place, 0), len(rows[name]) - 1)]
            if (mutant := Config.of(config.family, knobs)) != config and self._space.plan(mutant):
                return mutant
        return config
