"""Jobs on a real device, each from a chosen history and a chosen binary cache."""

import math
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from benchmarks.search.replayed import History, by_speed
from benchmarks.search.scoring import NEAR, Run
from benchmarks.search.survey import survey
from benchmarks.search.variants import Persistent
from tuner.execution.executor import LiveRig
from tuner.learning.starter import Starter
from tuner.records import Budget, Config, Neighbour, StrategyName, Task, Trial
from tuner.search.loop import Search
from tuner.search.space import Space
from tuner.tune import Tuner
from tuner.workload import Workload

_WORTH_RETIMING = 1.04 * NEAR


def gather(tuner: Tuner, workloads: Sequence[Workload], budget: Budget) -> History:
    """Ordinary jobs from an empty store, two at a time on a GPU."""
    start, device = time.monotonic(), tuner.local.device
    records: list[Neighbour] = []

    def tune(workload: Workload) -> None:
        trials: list[Trial] = []
        neighbours = tuple(Starter(list(records)).nearest(workload, device))
        tuner.run(Task(workload, budget=budget, neighbours=neighbours), trials.extend)
        records.append(Neighbour(workload, device, 0.0, by_speed(trials)))

    with ThreadPoolExecutor(2 if device.kind == "cuda" else 1) as threads:
        list(threads.map(tune, workloads))
    binaries = frozenset(path.name for path in tuner.workshop.binaries.glob("*.so"))
    return History.of(records, binaries, time.monotonic() - start)


class Subject:
    """A held-out workload, with each notable config's latency when timed apart from any search."""

    def __init__(self, tuner: Tuner, workload: Workload, budget: Budget) -> None:
        self._tuner, self._workshop, self._budget = tuner, tuner.workshop, budget
        self.space = Space(workload, tuner.local.device)
        self.retimed_us: dict[Config, float] = {}

    @property
    def best_us(self) -> float:
        return min(self.retimed_us.values(), default=math.inf)

    def include(self, configs: Sequence[Config]) -> None:
        """Let configs that are known from elsewhere set the reference."""
        with LiveRig(self._workshop, self.space, None) as rig:
            builds = {config: rig.compile(config) for config in configs if self.space.plan(config)}
            for config in [config for config, build in builds.items() if build.result().status == "ok"]:
                self._retime(rig, config)

    def include_all(self) -> None:
        """For a space that is small enough. No run then has to stop and time a config again."""
        with LiveRig(self._workshop, self.space, None) as rig:
            self.retimed_us = survey(rig)

    def search(self, history: History, strategy: StrategyName, seed: int, kind: type[Search] = Persistent) -> Run:
        """The product's own search runs until it stops; any other kind, until it arrives."""
        space = Space(self.space.workload, self.space.device)
        steps: list[tuple[float, float]] = []
        with self._cache(history) as folder, LiveRig(self._workshop, space, folder) as rig:
            start, best_us = time.monotonic(), math.inf
            search = kind(self._task(history, strategy, seed), space, rig, history.ranker, start)
            for batch in search.run():
                for trial in batch:
                    if trial.latency_us and trial.latency_us < best_us:
                        best_us = trial.latency_us
                        near = kind is not Search and best_us <= _WORTH_RETIMING * self.best_us
                        apart = near or trial.config in self.retimed_us
                        steps.append((trial.elapsed_s, self._retime(rig, trial.config) if apart else best_us))
                if kind is not Search and any(latency_us <= NEAR * self.best_us for _, latency_us in steps):
                    break
            seconds, trials = search.bench.elapsed_s, search.progress.trials
            rig.end_search()
            if kind is Search and steps:
                steps = [(steps[-1][0], self._retime(rig, search.progress.leaders[0][1]))]
        return Run(steps, seconds, len(trials), sum(trial.compile_s > 0 for trial in trials))

    def whole_job(self, history: History) -> Run:
        """With default settings, finals included."""
        trials: list[Trial] = []
        shared = self._workshop.binaries
        with self._cache(history) as folder:
            self._workshop.binaries = folder
            result = self._tuner.run(self._task(history, "xgboost", 0), trials.extend)
            self._workshop.binaries = shared
            assert result.winner is not None
            with LiveRig(self._workshop, self.space, folder) as rig:
                steps = [(result.seconds, self._retime(rig, result.winner.config))]
        return Run(steps, result.seconds, len(trials), sum(trial.compile_s > 0 for trial in trials))

    def _task(self, history: History, strategy: StrategyName, seed: int) -> Task:
        neighbours = tuple(history.records.nearest(self.space.workload, self.space.device))
        return Task(self.space.workload, strategy, self._budget, seed, neighbours=neighbours)

    def _retime(self, rig: LiveRig, config: Config) -> float:
        if config not in self.retimed_us:
            (found,) = rig.compare([rig.kernel(config, generic=True)]).result().measurements
            self.retimed_us[config] = found.latency_us or math.inf
        return self.retimed_us[config]

    @contextmanager
    def _cache(self, history: History) -> Iterator[Path]:
        """Only what the history left, so that no run is helped by another."""
        folder = Path(tempfile.mkdtemp(dir=self._workshop.scratch))
        for name in history.binaries:
            os.link(self._workshop.binaries / name, folder / name)
        yield folder
        shutil.rmtree(folder, ignore_errors=True)
