"""The configs that fit one workload on one device."""

import functools
import itertools
import math
from collections.abc import Iterator

from tuner.kernels import families
from tuner.kernels.family import Plan
from tuner.records import Config
from tuner.workload import Workload
from warmtune._runtime.device import Device

_REFIT_TRIES = 300


class Space:
    """Nothing is enumerated until `configs` is read, so a search can try its seeds first."""

    def __init__(self, workload: Workload, device: Device) -> None:
        self.workload, self.device = workload, device
        planners = {name: family.planner(workload, device) for name, family in families(device.kind).items()}
        self._planners = {name: planner for name, planner in planners.items() if planner is not None}
        self.families = {name: families(device.kind)[name] for name in self._planners}
        """Those that serve the workload."""
        self._plans: dict[Config, Plan | None] = {}

    def plan(self, config: Config) -> Plan | None:
        """None unless the config is in the space."""
        if config not in self._plans:
            family, knobs = self.families.get(config.family), config.knobs
            known = (
                family is not None
                and knobs.keys() == family.knobs.keys()
                and all(value in family.knobs[name] for name, value in knobs.items())
            )
            self._plans[config] = self._planners[config.family](knobs) if known else None
        return self._plans[config]

    @functools.cached_property
    def configs(self) -> tuple[Config, ...]:
        """Every valid config, in a fixed order."""
        plans = {config: plan for name in self.families for config, plan in self._list(name)}
        self._plans.update(plans)
        return tuple(plans)

    def refit(self, config: Config) -> Config | None:
        """The valid config that is the fewest knob steps from one made for another shape, device or family version."""
        if self.plan(config) is not None:
            return config
        if (family := self.families.get(config.family)) is None:
            return None
        knobs = config.knobs
        start = Config.of(family.name, {name: _closest(row, knobs.get(name)) for name, row in family.knobs.items()})
        queue, seen = [start], {start}
        for candidate in queue:
            if self.plan(candidate) is not None:
                return candidate
            if len(queue) < _REFIT_TRIES:
                queue += (fresh := [step for step in self._steps(candidate) if step not in seen])
                seen.update(fresh)
        return None

    def adjacent(self, config: Config) -> list[Config]:
        """The valid configs that differ by one step of one knob."""
        return [step for step in self._steps(config) if self.plan(step) is not None]

    def _list(self, name: str) -> Iterator[tuple[Config, Plan]]:
        """Most settings are refused at a glance, so making a dict for each would cost more than planning them."""
        rows, planner = self.families[name].knobs, self._planners[name]
        inner, *outer = sorted(rows, key=lambda knob: -len(rows[knob]))
        for values in itertools.product(*(rows[knob] for knob in outer)):
            knobs = dict(zip(outer, values, strict=True))
            for value in rows[inner]:
                knobs[inner] = value
                if (plan := planner(knobs)) is not None:
                    yield Config.of(name, knobs), plan

    def _steps(self, config: Config) -> Iterator[Config]:
        """Steps down come first: what does not fit is usually too large."""
        rows, settings = self.families[config.family].knobs, config.settings
        for direction in (-1, 1):
            for i, (name, value) in enumerate(settings):
                if 0 <= (place := rows[name].index(value) + direction) < len(rows[name]):
                    yield Config(config.family, (*settings[:i], (name, rows[name][place]), *settings[i + 1 :]))


def _closest(values: tuple[int, ...], wanted: int | None) -> int:
    if wanted is None:
        return values[0]
    return min(values, key=lambda value: abs(math.asinh(value) - math.asinh(wanted)))
