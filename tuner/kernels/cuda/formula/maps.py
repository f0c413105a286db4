"""The family for formulas whose work is mostly a map: arithmetic on elements, broadcasts, gathers and copies."""

from tuner.kernels.cuda.formula import plans
from tuner.kernels.family import Family, Knobs, Plan, Planner
from tuner.ops.formula import Formula
from tuner.ops.formula.kinds import heaviest
from tuner.ops.formula.nests import nests
from warmtune._runtime.device import Device

_KNOBS = {"vector": (1, 2, 4, 8, 16), "thread_m": (1, 2, 4, 8), "stages": (1, 2, 4, 8), "threads": (64, 128, 256, 512)}
_MOST_ELEMENTS = 64


def _planner(formula: Formula, device: Device) -> Planner | None:
    every, main = nests(formula.equations, True), heaviest(formula.equations)
    if formula.lowered or main.code.inner:
        return None

    def plan(knobs: Knobs) -> Plan | None:
        threads, slots = knobs["threads"], knobs["stages"]
        fitted = plans.knob_tiling(main, knobs["vector"], knobs["thread_m"])
        if fitted is None or (slots > 1 and (slots * fitted.elements > _MOST_ELEMENTS or not fitted.allows(slots))):
            return None
        if threads * slots > max(2 * fitted.rows, _KNOBS["threads"][0]):
            return None
        return plans.plan_around(
            every, device, lambda nest: [plans.map_step(fitted, threads, slots)] if nest is main else None
        )

    return plan


FAMILY = Family("formula_map", 1, (Formula,), _KNOBS, _planner, plans.emit)
