"""How many samples a kernel gets, and whether they can be trusted."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence

from tuner.execution.measuring.messages import Measurement, Sampler, Spoiled

_RACE = ((1, 1.5), (2, 1.1), (4, 0.0))
"""For each stage: the samples that it adds, and the multiple of the best latency beyond which the race ends."""
_RACE_LIMIT_S = 0.2
_TURNS = range(3, 21)
_TURNS_LIMIT_S = 0.25
_SLOW_CANARY = 1.3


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


def watch(
    timing: Callable[[], list[list[float]]], floors_us: Sequence[float], contended: Callable[[], bool], scatter: float
) -> list[Measurement]:
    """Time some kernels, and again if any was disturbed. `floors_us` has the least possible latency of each."""

    def attempt() -> list[Measurement]:
        timings, is_contended = timing(), contended()
        return [_judged(*kernel, scatter, is_contended=is_contended) for kernel in zip(timings, floors_us, strict=True)]

    def badness(found: list[Measurement]) -> tuple[int, float]:
        return sum(each.disturbed for each in found), sum(each.latency_us or 0 for each in found)

    first = attempt()
    return min(first, attempt(), key=badness) if any(each.disturbed for each in first) else first


def _judged(samples: Sequence[float], least_us: float, scatter: float, *, is_contended: bool) -> Measurement:
    """A timing is disturbed if half its samples are spoiled or impossible, or if they scatter.

    A spoiled sample is only an upper bound, so the least sample takes its place.
    """
    unusable = sum(isinstance(sample, Spoiled) or sample < least_us for sample in samples)
    possible = [sample for sample in samples if sample >= least_us] or [least_us]
    kept = tuple(float(min(possible) if isinstance(sample, Spoiled) else sample) for sample in possible)
    scatters = statistics.median(kept) > scatter * sorted(kept)[len(kept) // 4]
    return Measurement("ok", kept, "", is_contended or scatters or 2 * unusable >= len(samples))


class Canary:
    """Notices that something else is using a GPU, because a fixed piece of work slows down."""

    def __init__(self) -> None:
        self._recent_us: deque[float] = deque(maxlen=1024)

    def is_slow(self, canary_us: float) -> bool:
        self._recent_us.append(canary_us)
        return canary_us > _SLOW_CANARY * min(self._recent_us)
