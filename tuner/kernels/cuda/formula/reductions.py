"""The family for formulas whose work is mostly reductions: along rows, across them, or over windows."""

import functools

from tuner.kernels.cuda.formula import plans
from tuner.kernels.family import Family, Knobs, Plan, Planner, ceil_div
from tuner.kernels.formula.planning import Step
from tuner.ops.formula import Formula
from tuner.ops.formula.kinds import cost, heaviest
from tuner.ops.formula.nests import Nest, nests
from warmtune._runtime.device import Device

_KNOBS = {
    "fuse": (0, 1),
    "vector": (1, 2, 4, 8, 16),
    "thread_m": (1, 2, 4),
    "threads": (64, 128, 256, 512, 1024),
    "row_threads": (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024),
    "split_k": (1, 2, 4, 8, 16, 32, 64, 128, 256, 512),
}
_FULL_DEVICE = 2048
"""The threads that fill a multiprocessor."""


def _planner(formula: Formula, device: Device) -> Planner | None:
    if formula.lowered or not heaviest(formula.equations).code.inner:
        return None

    @functools.cache
    def tiled(fuse: int, vector: int, across: int) -> plans.Tiling | None:
        every = nests(formula.equations, bool(fuse))
        if not fuse and [nest.code for nest in every] == [nest.code for nest in nests(formula.equations, True)]:
            return None
        return plans.knob_tiling(max((nest for nest in every if nest.code.inner), key=cost), vector, across)

    def plan(knobs: Knobs) -> Plan | None:
        vector, across = knobs["vector"], knobs["thread_m"]
        if (main := tiled(knobs["fuse"], vector, across)) is None:
            return None
        shape = threads, row_threads, parts = knobs["threads"], knobs["row_threads"], knobs["split_k"]
        if row_threads > threads or not _is_sensible(main, device, threads, row_threads, parts):
            return None
        if (steps := plans.reduction_steps(main, device, *shape)) is None:
            return None

        def tuned(nest: Nest) -> list[Step] | None:
            if nest is main.nest or (nest.code.inner, nest.extents) != (main.nest.code.inner, main.nest.extents):
                return steps if nest is main.nest else None
            return plans.reduction_steps(plans.tiling(nest, vector, across), device, *shape)

        return plans.plan_around(nests(formula.equations, bool(knobs["fuse"])), device, tuned)

    return plan


def _is_sensible(fitted: plans.Tiling, device: Device, threads: int, row_threads: int, parts: int) -> bool:
    """Whether a team is worth timing. One thread to a row in the smallest block passes if nothing else does."""
    rows, sharers, full = threads // row_threads, row_threads * parts, _FULL_DEVICE * device.cores
    if sharers >= 2 * fitted.length or (rows >= 2 * fitted.rows and threads > _KNOBS["threads"][0]):
        return False
    if fitted.runs_along_rows and (
        (rows > 1 and threads > 256) or (row_threads < 8 and fitted.length > 16 * row_threads)
    ):
        return False
    if not fitted.runs_along_rows and (rows < min(2, fitted.rows) or (threads > 256 and row_threads == 1)):
        return False
    if parts == 1:
        return True
    # A row is split to fill the device, or so that it fits the registers.
    share = ceil_div(fitted.length, sharers)
    holds = fitted.nest.passes > 1 and parts <= plans.LARGEST_CLUSTER and share * fitted.elements >= 12
    return threads >= 128 and share > 1 and (holds or fitted.rows * sharers <= 2 * full)


FAMILY = Family("formula_reduce", 1, (Formula,), _KNOBS, _planner, plans.emit)
