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
from benchmarks.search.survey import slowdown, survey
from benchmarks.search.variants import Persistent
from tuner.execution.executor import LiveExecutor
from tuner.kernels.space import KernelSpace
from tuner.learning.starter import Starter
from tuner.ops import Workload
from tuner.records import Budget, Config, StrategyName, Trial
from tuner.search.loop import Search
from tuner.task import Neighbour, Task
from tuner.tune import Tuner

_WORTH_RETIMING = 1.04 * NEAR


def gather(tuner: Tuner, workloads: Sequence[Workload], budget: Budget) -> History:
    """Build a history by running ordinary jobs on an empty store, two at a time on a GPU."""
    start, device = time.monotonic(), tuner.local.device
    records: list[Neighbour] = []

    def tune(workload: Workload) -> None:
        trials: list[Trial] = []
        neighbours = tuple(Starter(list(records)).nearest(workload, device))
        tuner.run(Task(workload, budget=budget, neighbours=neighbours), trials.extend)
        records.append(Neighbour(workload, device, 0.0, by_speed(trials)))

    with ThreadPoolExecutor(2 if device.kind == "cuda" else 1) as threads:
        list(threads.map(tune, workloads))
    return History.of(records, _cached(tuner), time.monotonic() - start)


def new_install(tuner: Tuner, idle_s: float, binaries: Path | None) -> History:
    """The starter history, with what the tuner compiles in so many idle seconds, and a copy of any other binaries."""
    start = time.monotonic()
    if binaries:
        shutil.copytree(binaries, tuner.pools.binaries, dirs_exist_ok=True)
    tuner.precompile(lambda: time.monotonic() - start < idle_s)
    return History.of(Starter.packaged(tuner.local.device.kind).records, _cached(tuner), time.monotonic() - start)


def _cached(tuner: Tuner) -> frozenset[str]:
    return frozenset(path.name for path in tuner.pools.binaries.glob("*.so"))


class Subject:
    """A held-out workload, with each notable config's latency when timed apart from any search."""

    def __init__(self, tuner: Tuner, workload: Workload, budget: Budget) -> None:
        self._tuner, self._pools, self._budget = tuner, tuner.pools, budget
        self.space = KernelSpace(workload, tuner.local.device)
        self.retimed_us: dict[Config, float] = {}

    @property
    def best_us(self) -> float:
        return min(self.retimed_us.values(), default=math.inf)

    def include(self, configs: Sequence[Config]) -> None:
        """Let configs that are known from elsewhere set the reference."""
        with LiveExecutor(self._pools, self.space, None) as executor:
            builds = {config: executor.compile(config) for config in configs if config in self.space}
            for config in [config for config, build in builds.items() if build.result().status == "ok"]:
                self._retime(executor, config)

    def include_all(self) -> None:
        """Time every config of a space that is small enough, so that no run has to stop and time a config again."""
        with LiveExecutor(self._pools, self.space, None) as executor:
            self.retimed_us = survey(executor)

    def search(self, history: History, strategy: StrategyName, seed: int, kind: type[Search] = Persistent) -> Run:
        """The product's own search runs until it stops; any other kind, until it arrives."""
        space = KernelSpace(self.space.workload, self.space.device)
        steps: list[tuple[float, float]] = []
        with self._cache(history) as folder, LiveExecutor(self._pools, space, folder) as executor:
            start, best_us = time.monotonic(), math.inf
            executor.stage()
            search = kind(self._task(history, strategy, seed), space, executor, history.cost_model, start)
            for batch in search.run():
                for trial in batch:
                    if trial.latency_us and trial.latency_us < best_us:
                        best_us = trial.latency_us
                        near = kind is not Search and best_us <= _WORTH_RETIMING * self.best_us
                        apart = near or trial.config in self.retimed_us
                        steps.append((trial.elapsed_s, self._retime(executor, trial.config) if apart else best_us))
                if kind is not Search and any(latency_us <= NEAR * self.best_us for _, latency_us in steps):
                    break
            seconds, trials = search.scheduler.elapsed_s, search.progress.trials
            executor.end_search()
            if kind is Search and steps:
                steps = [(steps[-1][0], self._final_us(executor, search.progress.leaders[0][1]))]
        return Run(steps, seconds, len(trials), sum(trial.compile_s > 0 for trial in trials))

    def whole_job(self, history: History) -> Run:
        """Run a job with default settings, its final selection included."""
        trials: list[Trial] = []
        shared = self._pools.binaries
        with self._cache(history) as folder:
            self._pools.binaries = folder
            result = self._tuner.run(self._task(history, "xgboost", 0), trials.extend)
            self._pools.binaries = shared
            assert result.winner is not None
            phases = ", ".join(f"{name} {seconds:.2f}" for name, seconds in result.phases_s.items())
            disturbed = sum(trial.disturbed for trial in trials)
            print(f"{self.space.workload.label}: {len(trials)} trials, {disturbed} disturbed; {phases}", flush=True)
            with LiveExecutor(self._pools, self.space, folder) as executor:
                steps = [(result.seconds, self._final_us(executor, result.winner.config))]
        return Run(steps, result.seconds, len(trials), sum(trial.compile_s > 0 for trial in trials))

    def _task(self, history: History, strategy: StrategyName, seed: int) -> Task:
        neighbours = tuple(history.records.nearest(self.space.workload, self.space.device))
        return Task(self.space.workload, strategy, self._budget, seed, neighbours=neighbours)

    def _final_us(self, executor: LiveExecutor, config: Config) -> float:
        """A CPU's speed drifts, so there a search's last word is timed in turns with the best known config."""
        if self.space.device.kind == "cuda":
            return self._retime(executor, config)
        return self.best_us * slowdown(executor, config, min(self.retimed_us, key=self.retimed_us.__getitem__))

    def _retime(self, executor: LiveExecutor, config: Config) -> float:
        if config not in self.retimed_us:
            (found,) = executor.compare([executor.kernel(config, generic=True)]).result().measurements
            self.retimed_us[config] = found.latency_us or math.inf
        return self.retimed_us[config]

    @contextmanager
    def _cache(self, history: History) -> Iterator[Path]:
        """A binary cache with only what the history left, so that no run is helped by another."""
        folder = Path(tempfile.mkdtemp(dir=self._pools.scratch))
        for name in history.binaries:
            os.link(self._pools.binaries / name, folder / name)
        yield folder
        shutil.rmtree(folder, ignore_errors=True)
