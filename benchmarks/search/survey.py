"""Every config of a workload, timed so that a host whose speed drifts favours none."""

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Sequence

from tuner.execution.executor import LiveExecutor
from tuner.records import Config

_HEAT = 8
_ROUNDS = ((None, 1), (64, 2), (24, 6))
"""How many of the fastest go on, and for how many passes. Each round's timings replace the earlier, luckier ones."""
_DUELS = 24


def survey(executor: LiveExecutor) -> dict[Config, float]:
    """The latencies of the configs that work. Each comes from heats in which it took turns with one yardstick."""
    builds = {config: executor.compile(config) for config in executor.space.sample()}
    field = [config for config, build in builds.items() if build.result().status == "ok"]
    shuffler, yardstick = random.Random(0), next(config for config in field if _heat(executor, [config]))
    relative = dict.fromkeys(field, math.inf)
    for count, passes in _ROUNDS:
        field = [config for config in sorted(relative, key=relative.__getitem__)[:count] if config != yardstick]
        ratios: dict[Config, list[float]] = defaultdict(list)
        yardstick_us: list[float] = []
        for _ in range(passes):
            shuffler.shuffle(field)
            for start in range(0, len(field), _HEAT):
                samples = _heat(executor, [yardstick, *field[start : start + _HEAT]])
                yardstick_us += (paces := samples.pop(yardstick))
                for config, latencies in samples.items():
                    ratios[config] += (latency / pace for latency, pace in zip(latencies, paces, strict=True))
        relative |= {yardstick: 1.0} | {config: statistics.median(found) for config, found in ratios.items()}
        scale_us = relative[fastest := min(relative, key=relative.__getitem__)] * statistics.median(yardstick_us)
        relative, yardstick = {config: ratio / relative[fastest] for config, ratio in relative.items()}, fastest
    return {config: ratio * scale_us for config, ratio in relative.items() if ratio < math.inf}


def slowdown(executor: LiveExecutor, config: Config, best: Config) -> float:
    """A config's latency over the best one's, from many turns. The survey times most configs too briefly to say."""
    if config == best:
        return 1.0
    for each in (config, best):
        executor.compile(each).result()
    heats = (_heat(executor, [config, best]) for _ in range(_DUELS))
    ratios = (own / other for heat in heats for own, other in zip(heat[config], heat[best], strict=True))
    return max(statistics.median(ratios), 1.0)


def _heat(executor: LiveExecutor, configs: Sequence[Config]) -> dict[Config, tuple[float, ...]]:
    found = executor.compare([executor.kernel(config, generic=True) for config in configs]).result().measurements
    return {config: each.samples_us for config, each in zip(configs, found, strict=True) if each.status == "ok"}
