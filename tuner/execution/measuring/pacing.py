"""Keeps a CPU's trials comparable while its speed varies.

Other work on a shared host slows single runs of a kernel and never speeds one up, so a trial's latency is its least
sample. Such work, or heat, also changes the speed for seconds on end, by more than good candidates differ. So each
candidate takes turns with a pacer, an earlier kernel of the same workload, whose recent samples give the scale.
"""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tuner.execution.measuring.messages import Kernel, Sampler, Spoiled
from tuner.ops import Workload

_STAGES = ((1, 1.8), (2, 1.25), (2, 1.1), (2, 1.0), (2, 1.0), (2, 1.0))
"""For each stage: the samples that it adds, and the multiple of the best latency beyond which the timing ends."""
_LIMIT_S = 0.02
_RECORD_LIMIT_S = 0.1
"""A kernel that seems to be the new best gets more time, so that a slow moment of the pacer does not set the record."""
_RECENT_S = 0.25
_MOST_DRIFT = 2.5
"""No latency is scaled by more than this factor, so errors cannot add up from one pacer to the next."""
_SLOWEST_US = 30e3
"""No kernel slower than this becomes a pacer, since taking turns would cost more than it is worth."""
_OUTPACED = 0.8
"""A kernel with this share of the pacer's latency replaces it.

That is seldom, since each change adds its own error to the scale.
"""
_IDLE_S = 60.0
"""A pacer outlives its job by this long, so that a job and its control share a scale."""


@dataclass
class Pacer:
    module: Any
    kernel: Kernel
    latency_us: float
    _recent: deque[tuple[float, float]] = field(default_factory=deque)
    """When each recent sample that was not spoiled was taken, and its latency."""

    def note(self, samples: Sequence[float]) -> None:
        now_s = time.monotonic()
        self._recent += ((now_s, sample) for sample in samples if not isinstance(sample, Spoiled))
        while self._recent and self._recent[0][0] < now_s - _RECENT_S:
            self._recent.popleft()

    def scaled(self, latency_us: float) -> float:
        """What a latency would have been when the pacer was first timed.

        A pacer that is being interrupted would make it seem short. Then it stays as it was timed, and is spoiled.
        """
        drift = min((sample for _, sample in self._recent), default=float("inf")) / self.latency_us
        if isinstance(latency_us, Spoiled) or drift > _MOST_DRIFT:
            return Spoiled(latency_us)
        return latency_us / max(drift, 1 / _MOST_DRIFT)


class Pacers:
    def __init__(self) -> None:
        self._kept: dict[Workload, tuple[Pacer, float]] = {}

    def of(self, workload: Workload) -> Pacer | None:
        self._kept = {key: kept for key, kept in self._kept.items() if time.monotonic() - kept[1] < _IDLE_S}
        return self._kept[workload][0] if workload in self._kept else None

    def offer(self, workload: Workload, timed: Pacer) -> None:
        """Consider a kernel that has passed its checks, and was not disturbed, as the workload's pacer."""
        pacer = self.of(workload)
        if pacer is None or timed.latency_us < _OUTPACED * pacer.latency_us:
            pacer = timed
        if pacer.latency_us < _SLOWEST_US:
            self._kept[workload] = (pacer, time.monotonic())


def paced_us(sample: Sampler, best_us: float | None, pacing: tuple[Pacer, Sampler] | None) -> float:
    """A candidate's latency on a CPU. The timing ends early if it is clearly slower than the best."""
    start = time.monotonic()
    samples: list[float] = []
    for count, margin in _STAGES:
        samples += sample(count)
        latency_us = min(samples, key=lambda each: (isinstance(each, Spoiled), each))
        if pacing:
            pacer, pace = pacing
            pacer.note(pace(count))
            latency_us = pacer.scaled(latency_us)
        limit_s = _RECORD_LIMIT_S if len(samples) == 1 or latency_us < (best_us or 0) else _LIMIT_S
        if (best_us and latency_us > margin * best_us) or time.monotonic() - start > limit_s:
            break
    return latency_us
