"""Keeps a CPU's trials comparable while its speed drifts.

Neighbours on a shared host, or heat, change a kernel's time by tens of percent for seconds on end, which is more than
good candidates differ by. The ratio of two kernels that take turns holds. So each candidate takes turns with a pacer,
an earlier kernel of the same workload, and its time is scaled to the speed at which the pacer was timed.
"""

import time
from typing import Any, NamedTuple

from tuner.execution.measuring.messages import Kernel, Sampler, Spoiled
from tuner.ops import Workload

_MOST_DRIFT = 1.75
"""No sample is scaled by more than this factor, so errors cannot add up from one pacer to the next."""
_SLOWEST_US = 30e3
"""No kernel slower than this becomes a pacer, since taking turns would cost more than compiling."""
_OUTPACED = 0.8
"""A kernel with this share of the pacer's latency replaces it.

That is seldom, since each change adds its own error to the scale.
"""
_IDLE_S = 60.0
"""A pacer outlives its job by this long, so that a job and its control share a scale."""


class Pacer(NamedTuple):
    module: Any
    kernel: Kernel
    latency_us: float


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


def paced(sample: Sampler, pace: Sampler, pacer_us: float) -> Sampler:
    """Scale each sample by the pacer's next one.

    A pacer that was interrupted would make the candidate seem fast. Then the sample stays as it was timed.
    """

    def one() -> float:
        (own_us,), (pace_us,) = sample(1), pace(1)
        if isinstance(own_us, Spoiled) or isinstance(pace_us, Spoiled) or pace_us > _MOST_DRIFT * pacer_us:
            return Spoiled(own_us)
        return own_us * min(pacer_us / pace_us, _MOST_DRIFT)

    return lambda count: [one() for _ in range(count)]
