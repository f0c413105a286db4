"""Times the points' best configs at the sizes between the points, to learn where each of them wins.

A tile count that fills the device well at one size can leave a third of it idle at the next, so the winner changes
far more often than there are points. The survey goes from a coarse grid to finer ones for as long as it has time.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any, NamedTuple

import xgboost

from tuner.execution.executor import LiveExecutor
from tuner.execution.pools import DevicePools
from tuner.kernels.space import KernelSpace
from tuner.learning import cost_model
from tuner.ops.lib.ranged import Ranged, Sizes
from tuner.ranges import sizes as spacing
from tuner.ranges.selection import Latencies, ranked
from tuner.records import Config
from tuner.search.space import ESTIMATE
from tuner.task import Neighbour
from warmtune._runtime.device import Device


class _Effort(NamedTuple):
    levels: int
    candidates: int
    """How many configs are timed at one size."""
    new_binaries: int
    """How many of those may need compiling."""


_EFFORTS = {"cuda": _Effort(4, 10, 3), "cpu": _Effort(2, 4, 0)}
_BEST_OF_A_POINT = 32
_PER_BINARY = 2
_FLAT = 1.05
"""Between two sizes whose latencies are within this ratio, and which have one winner, there is nothing to learn."""


class Survey:
    """The latencies of some configs at some sizes of a range. It starts with the points' own trials."""

    def __init__(self, ranged: Ranged, device: Device, points: Sequence[Neighbour], prior: xgboost.Booster | None):
        self._ranged, self._device, self._prior, self._effort = ranged, device, prior, _EFFORTS[device.kind]
        self.latencies: dict[Sizes, Latencies] = {}
        for point in points:
            space = KernelSpace.of(point)
            timed = {t.config: t.latency_us for t in reversed(point.trials) if t.latency_us and not space.is_stale(t)}
            best = [config for config in ranked(timed) if config in space][:_BEST_OF_A_POINT]
            sizes = tuple(getattr(point.workload, name) for name in ranged.range_names)
            self.latencies |= {sizes: {config: timed[config] for config in best}} if best else {}
        self._pool = list(dict.fromkeys(config for found in self.latencies.values() for config in found))
        self._surveyed: set[Sizes] = set()

    def run(self, pools: DevicePools, wait: Callable[[Future[Any]], Any], has_time: Callable[[], bool]) -> None:
        for level in range(self._effort.levels if self.latencies else 0):
            wanted = {*spacing.grid(self._ranged, level), *self.latencies} - self._surveyed
            with ExitStack() as stack:
                executors = {}
                for sizes in filter(self._is_worth_timing, spacing.ascending(wanted)):
                    if has_time():
                        space = KernelSpace(self._ranged.at(sizes), self._device)
                        executor = stack.enter_context(LiveExecutor(pools, space, pools.binaries))
                        builds = {config: executor.compile(config) for config in self._candidates(sizes, executor)}
                        executors[sizes] = executor, builds
                for sizes, (executor, builds) in executors.items():
                    if has_time():
                        self._time(sizes, executor, builds, wait)
                        executor.end_search()

    def best_guesses(self, sizes: Sizes) -> list[Config]:
        """The configs that fit these sizes, for one that no timed config fits: those near a winner, and then all."""
        space = KernelSpace(self._ranged.at(sizes), self._device)
        near = [config for config in self._near_winners(sizes, space) if config]
        return near + self._by_promise(space, [c for c in self._pool if c in space] if near else space.sample())

    def _nearest(self, sizes: Sizes) -> list[Latencies]:
        return [self.latencies[other] for other in sorted(self.latencies, key=lambda s: spacing.distance(s, sizes))]

    def _is_worth_timing(self, sizes: Sizes) -> bool:
        below = [other for other in self._surveyed if spacing.is_within(other, sizes)]
        above = [other for other in self._surveyed if spacing.is_within(sizes, other)]
        if not (below and above):
            return True
        low, high = (self.latencies[min(side, key=lambda s: spacing.distance(s, sizes))] for side in (below, above))
        winner = ranked(high)[0]
        return high[winner] > _FLAT * min(low.values()) or winner not in low

    def _near_winners(self, sizes: Sizes, space: KernelSpace) -> list[Config | None]:
        return [space.refit(ranked(found)[0]) for found in self._nearest(sizes)[: 2 * len(sizes)]]

    def _candidates(self, sizes: Sizes, executor: LiveExecutor) -> list[Config]:
        """The nearest sizes' winners, then the most promising of their adjacent configs and of the known ones."""
        space, effort = executor.space, self._effort
        chosen = list(dict.fromkeys(filter(None, self._near_winners(sizes, space))))
        runners_up = [config for found in self._nearest(sizes)[:2] for config in ranked(found)[1:2] if config in space]
        others = [config for config in self._pool if config in space]
        others += [step for config in chosen for step in space.adjacent(config)]
        builds, new_binaries = Counter(map(space.build, chosen)), effort.new_binaries
        for config in dict.fromkeys((*runners_up, *self._by_promise(space, others))):
            if len(chosen) >= effort.candidates:
                break
            if config not in chosen and builds[space.build(config)] < _PER_BINARY:
                is_new = not executor.has(config)
                if new_binaries >= is_new:
                    chosen.append(config)
                    builds[space.build(config)] += 1
                    new_binaries -= is_new
        return chosen

    def _by_promise(self, space: KernelSpace, configs: Sequence[Config]) -> list[Config]:
        if not configs:
            return []
        features = space.features(configs)
        scores = cost_model.predict(self._prior, features) if self._prior else features[:, ESTIMATE]
        return [configs[place] for place in scores.argsort(kind="stable")]

    def _time(
        self,
        sizes: Sizes,
        executor: LiveExecutor,
        builds: dict[Config, Future[Any]],
        wait: Callable[[Future[Any]], Any],
    ) -> None:
        found: Latencies = {}
        for config, build in builds.items():
            if wait(build).status == "ok":
                (measurement,) = wait(executor.measure(config, min(found.values(), default=None))).measurements
                found |= {config: measurement.latency_us} if measurement.latency_us else {}
        if found:
            self.latencies[sizes] = found
            self._surveyed.add(sizes)
            self._pool += [config for config in ranked(found)[:2] if config not in self._pool]
