"""How many samples a kernel gets, and whether they can be trusted."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tuner.execution.measuring.messages import Sampler

if TYPE_CHECKING:
    from tuner.execution.measuring.buffers import Hardware

_RACE = ((1, 1.5), (2, 1.1), (4, 0.0))
"""For each stage: the samples that it adds, and the multiple of the best latency beyond which the race ends."""
_RACE_LIMIT_S = 0.2
_TURNS = range(3, 21)
_TURNS_LIMIT_S = 0.25
_SLOW_CANARY = 1.3
_UNSTEADY = 1.2


def race(sample: Sampler, best_us: float | None) -> list[float]:
    """Sample one kernel, and stop early if it is clearly slower than the best, which alone needs a precise timing."""
    start = time.monotonic()
    samples: list[float] = []
    for count, margin in _RACE:
        samples += sample(count)
        if (best_us and min(samples) > margin * best_us) or time.monotonic() - start > _RACE_LIMIT_S:
            break
    return samples


def take_turns(samplers: Sequence[Sampler]) -> list[list[float]]:
    """Sample kernels in turns, so that drift in clocks or heat affects all alike.

    The first place rotates among them.
    """
    start = time.monotonic()
    samples: list[list[float]] = [[] for _ in samplers]
    for turn in range(_TURNS.stop):
        for place in range(len(samplers)):
            index = (turn + place) % len(samplers)
            samples[index] += samplers[index](1)
        if turn + 1 >= _TURNS.start and time.monotonic() - start > _TURNS_LIMIT_S:
            break
    return samples


class Canary:
    """Notices that something else is using the device: a fixed piece of work slows down, or samples scatter."""

    def __init__(self, hardware: "Hardware") -> None:
        self._hardware = hardware
        self._quiet_us: deque[float] = deque(maxlen=1024)

    def watch(self, timing: Callable[[], list[list[float]]]) -> tuple[list[list[float]], bool]:
        """The samples, taken again if they were disturbed, and whether they still are."""
        first = timing()
        if not self._disturbed(first):
            return first, False
        second = timing()
        if not self._disturbed(second):
            return second, False
        return min(first, second, key=lambda timings: sum(map(statistics.median, timings))), True

    def _disturbed(self, timings: list[list[float]]) -> bool:
        canary_us = self._hardware.canary_us()
        self._quiet_us.append(canary_us)
        return (
            canary_us > _SLOW_CANARY * min(self._quiet_us)
            or any(statistics.median(samples) > _UNSTEADY * min(samples) for samples in timings)
            or self._hardware.contended()
        )
