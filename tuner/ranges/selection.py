"""Chooses a range's pieces from its survey, with few configs and few copies of the weights."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping

from tuner.kernels.space import KernelSpace
from tuner.ops.lib.ranged import Ranged, Sizes
from tuner.ranges.covering import Covering, RangeError
from tuner.ranges.paths import packing
from tuner.ranges.records import Piece
from tuner.ranges.sizes import ascending
from tuner.records import Config
from warmtune._runtime.device import Device

Latencies = dict[Config, float]

_TIES = {"cuda": 1.01, "cpu": 1.04}
"""The ratio of latencies below which two configs count as equally fast."""
_MOST_CONFIGS = {"cuda": 24, "cpu": 6}
"""Each config is compiled once more for the library."""
_COST_OF_A_PACKING = 1.1
"""A second copy of constant weights must make the range this much faster, in geometric mean."""
_UNTIMED_SLOWDOWN = 2.0
_RUNNERS_UP = 2
_MOST_GUESSES = 24


def ranked(latencies: Latencies) -> list[Config]:
    return sorted(latencies, key=lambda config: latencies[config])


def choose_pieces(
    ranged: Ranged,
    device: Device,
    timed: Mapping[Sizes, Latencies],
    guesses: Callable[[Sizes], Iterable[Config]],
    excluded: set[Config],
) -> tuple[Piece, ...]:
    """Give each size the best config that fits it, of those timed at the next larger size.

    A smaller size has no more tiles, so it meets no step in latency that the timing missed. `guesses` are for the sizes
    that none of those configs fits.
    """
    allowed = ({config: us for config, us in found.items() if config not in excluded} for found in timed.values())
    timed = {sizes: found for sizes, found in zip(timed, allowed, strict=True) if found}
    packings = _best_packings(ranged, device, timed)

    def adds_a_packing(sizes: Sizes) -> Callable[[Config], bool]:
        space = KernelSpace(ranged.at(sizes), device)
        return lambda config: packing(config, space.kernel(config)) not in packings

    for timed_at, found in timed.items():
        timed[timed_at] = {config: found[config] for config in itertools.filterfalse(adds_a_packing(timed_at), found)}
    winners = _few_winners({sizes: found for sizes, found in timed.items() if found}, device.kind)
    covering = Covering(ranged, device)
    for up_to in ascending({*winners, ranged.most}):
        others = sorted(ranked(timed.get(up_to, {})), key=lambda config: config not in winners.values())
        for config in dict.fromkeys(filter(None, (winners.get(up_to), *others[: 1 + _RUNNERS_UP]))):
            covering.add(up_to, config)
        while (sizes := covering.first_open(up_to)) is not None:
            hopeful = sorted((each for each in guesses(sizes) if each not in excluded), key=adds_a_packing(sizes))
            if not any(covering.add(up_to, config) for config in hopeful[:_MOST_GUESSES]):
                raise RangeError(f"no kernel serves {ranged.at(sizes).label} and the sizes around it on {device.id}")
    return covering.stored_pieces()


def _best_packings(ranged: Ranged, device: Device, timed: Mapping[Sizes, Latencies]) -> tuple[Hashable, ...]:
    """The one or two packings of the weights whose configs serve the range best."""
    slowdowns: dict[Hashable, dict[Sizes, float]] = defaultdict(dict)
    for sizes, found in timed.items():
        space = KernelSpace(ranged.at(sizes), device)
        for config in ranked(found):
            slowdowns[packing(config, space.kernel(config))].setdefault(sizes, found[config] / min(found.values()))

    def cost(chosen: tuple[Hashable, ...]) -> float:
        known = ([slowdowns[each][sizes] for each in chosen if sizes in slowdowns[each]] for sizes in timed)
        logs = [math.log(min(ratios, default=_UNTIMED_SLOWDOWN)) for ratios in known]
        return sum(logs) / len(logs) + len(chosen) * math.log(_COST_OF_A_PACKING)

    return min((each for count in (1, 2) for each in itertools.combinations(slowdowns, count)), key=cost, default=())


def _few_winners(timed: Mapping[Sizes, Latencies], kind: str) -> dict[Sizes, Config]:
    """A config for each size. If the winners are too many, ever slower configs count as tying with the best."""
    tie = _TIES[kind]
    while len(set((winners := _winners(timed, tie)).values())) > _MOST_CONFIGS[kind] and tie < _UNTIMED_SLOWDOWN:
        tie **= 1.5
    return winners


def _winners(timed: Mapping[Sizes, Latencies], tie: float) -> dict[Sizes, Config]:
    """Choose greedily, each time the config that ties with the best at the most sizes that are left."""
    close = {}
    for sizes, found in timed.items():
        best_us = min(found.values())
        close[sizes] = {config: us / best_us for config, us in found.items() if us <= tie * best_us}
    chosen, left = set[Config](), list(close.values())
    while left:
        scores: dict[Config, float] = defaultdict(float)
        for config, ratio in itertools.chain.from_iterable(ratios.items() for ratios in left):
            scores[config] += 1 / ratio
        chosen.add(winner := max(scores, key=lambda config: scores[config]))
        left = [ratios for ratios in left if winner not in ratios]
    return {sizes: next(each for each in ranked(ratios) if each in chosen) for sizes, ratios in close.items()}
