"""Shares one budget among a model's workloads. It loads no TVM.

Every workload first gets one search. The most representative workloads go first, so that their results seed the rest.
The remaining budget goes to the searches that were cut short, in proportion to their stake. A workload's stake is the
time that the model could still gain from it: count × latency × headroom.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tuner.devices.roofline import floor_us
from tuner.ops import Workload
from tuner.records import Budget
from warmtune._runtime.device import Device

_FIRST_ROUND_SHARE = 0.7
_LEAST = Budget(max_trials=1, max_seconds=1.0)
"""The budget that a workload gets even when none is left, since any checked kernel beats a default schedule."""
_RETRY_GROWTH = 4
_MOST_SEARCHES = 3
_LEAST_HEADROOM = 0.05
_LAUNCH_US = 2.0
_SEEDING_REACH = 6.0
"""The distance between workloads beyond which one's configs are of little use as seeds for the other."""
_ASSUMED_FLOPS_PER_US = 1e5
"""The speed assumed for a device whose peak is unknown. Only the ratios between workloads matter."""


@dataclass(frozen=True)
class Standing:
    """The progress of tuning one workload of a model."""

    workload: Workload
    count: int
    searches: int = 0
    """The number of searches that were started for this model."""
    running: bool = False
    latency_us: float | None = None
    cut_short_at: Budget | None = None
    """The trials and seconds that its last search took, if its budget ran out before it was done."""


def next_searches(
    standings: Sequence[Standing], device: Device, left: Budget, lanes: int, *, refine: bool = True
) -> list[tuple[int, Budget]]:
    """Choose the searches to start now, and return each one's position in `standings` and its budget.

    `lanes` is the number of searches that can run at once. `left` holds the wall-clock seconds that remain, and the
    trials that are neither spent nor given to a running search.
    """
    stakes = np.array([stake_us(standing, device) for standing in standings])
    idle = [i for i, s in enumerate(standings) if not s.running]
    room = lanes - (len(standings) - len(idle))
    unstarted = [i for i in idle if standings[i].latency_us is None and not standings[i].searches]
    if unstarted:
        # Half of the budget is shared evenly, since an unmeasured stake is a guess and small layers need a kernel too.
        shares = (stakes / stakes[unstarted].sum() + 1 / len(unstarted)) / 2 * _FIRST_ROUND_SHARE
        order = _representatives(standings, stakes, unstarted, room)
        return [(i, _portion(left, shares[i], lanes, _LEAST)) for i in order]

    cut_short = {i: s.cut_short_at for i in idle if (s := standings[i]).cut_short_at and s.searches < _MOST_SEARCHES}
    searches = [
        (i, Budget(_RETRY_GROWTH * (last.max_trials + 1), _RETRY_GROWTH * (last.max_seconds + 1)))
        for i, last in cut_short.items()
        if standings[i].latency_us is None
    ]
    hopeful = sorted((i for i in cut_short if standings[i].latency_us and refine), key=lambda i: -stakes[i])
    while hopeful and left.max_trials > 0 and left.max_seconds > _LEAST.max_seconds:
        total = stakes[hopeful].sum()
        portions = ((i, _portion(left, stakes[i] / total, lanes, Budget(0, 0.0))) for i in reversed(hopeful))
        thin = next((i for i, portion in portions if not _is_worthwhile(portion, cut_short[i])), None)
        if thin is None:
            searches += [(i, _portion(left, stakes[i] / total, lanes, Budget(0, 0.0))) for i in hopeful]
            break
        hopeful.remove(thin)
    return searches[: max(room, 0)]


def stake_us(standing: Standing, device: Device) -> float:
    """Estimate the time that further tuning of this workload could save the model: count × latency × headroom.

    Headroom is the share of the latency that lies above the roofline. Before any measurement it is taken to be half.
    """
    roofline_us = floor_us(device, standing.workload)
    if standing.latency_us is None:
        return standing.count * ((roofline_us or standing.workload.flops / _ASSUMED_FLOPS_PER_US) + _LAUNCH_US)
    return standing.count * standing.latency_us * max(1 - roofline_us / standing.latency_us, _LEAST_HEADROOM)


def _portion(left: Budget, share: float, lanes: int, least: Budget) -> Budget:
    seconds = left.max_seconds * min(share * lanes, 1.0)
    return Budget(max(int(left.max_trials * share), least.max_trials), max(round(float(seconds), 2), least.max_seconds))


def _is_worthwhile(budget: Budget, last: Budget) -> bool:
    """Return whether this budget justifies another search.

    A search starts from the previous search's best configs, so a far shorter one would only time those again.
    """
    return 2 * budget.max_trials > last.max_trials and 2 * budget.max_seconds > last.max_seconds + _LEAST.max_seconds


def _representatives(standings: Sequence[Standing], stakes: np.ndarray, among: list[int], count: int) -> list[int]:
    """Choose `count` workloads whose results will best seed the others.

    The choice is greedy. Each pick most reduces the distance, weighted by stake, from the waiting workloads to their
    nearest searched one.
    """
    coordinates = (standing.workload.coordinates for standing in standings)
    points = np.array(list(itertools.zip_longest(*coordinates, fillvalue=0.0))).T
    kinds = np.array([standing.workload.group for standing in standings])
    squares = (points**2).sum(axis=1)
    distances = np.sqrt(np.maximum(squares[:, None] + squares - 2 * points @ points.T, 0))
    nearness = np.where(kinds[:, None] == kinds, np.maximum(_SEEDING_REACH - distances, 0), 0)[:, among]
    served = np.delete(nearness, among, axis=0).max(axis=0, initial=0)
    chosen: list[int] = []
    for _ in range(min(count, len(among))):
        gains = {i: np.maximum(nearness[i] - served, 0) @ stakes[among] for i in among if i not in chosen}
        chosen.append(max(gains, key=lambda i: gains[i]))
        served = np.maximum(served, nearness[chosen[-1]])
    return chosen
