"""Plans every formula for a CPU. The knobs go to the nest that takes the most time, and to those like it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tuner.kernels.cpu.formula.kernel import CpuSchedule
from tuner.kernels.cpu.loops import threads_for
from tuner.kernels.cpu.vectors import UNITS
from tuner.kernels.family import Family, Footprint, Knobs, Plan, Planner, ceil_div
from tuner.kernels.formula import planning
from tuner.kernels.formula.planning import MOST_UNROLLED, SHORT_AXIS, Step, StepSizes
from tuner.kernels.program import Program
from tuner.ops.formula import Formula
from tuner.ops.formula.kinds import cost, crosswise_loads, heaviest
from tuner.ops.formula.nests import Nest, nests, split
from warmtune._runtime.device import Device

_KNOBS = {
    "fuse": (0, 1),
    "vector_axis": (0, 1),
    "register_m": (1, 2, 4, 8),
    "register_n": (1, 2, 4, 8),
    "split_k": (1, 8, 64, 512),
    "threaded": (0, 1),
}
_LINE_BYTES = 64
_TASK_ELEMENTS = 1024
_TASKS_A_THREAD = 4
_MOST_VECTORS = 16
_SURELY_THREADED = 2**20
"""The elements from which one thread is not worth timing."""


class _Choice(NamedTuple):
    vector_axis: int
    register_m: int
    register_n: int
    split_k: int
    threaded: int


def _lane_axes(nest: Nest, lanes: int) -> list[str]:
    """The axes that could run along the lanes: first those along memory, if they can fill a vector."""
    lead = [axis for axis in nest.accesses[0].axes if axis in nest.extents]
    others = [access.axes[0] for access in nest.accesses if access.axes and access.axes[0] in nest.extents]
    axes = dict.fromkeys(
        [*lead[:1], *(lead if nest.count(lead[:1]) < lanes else others), *reversed(list(nest.extents))]
    )
    return sorted(axes, key=lambda axis: -min(nest.extents[axis], lanes)) or [""]


def _steps(nest: Nest, device: Device, choice: _Choice) -> list[Step] | None:
    """None where the choice does not fit, or repeats another."""
    lanes = UNITS[device.arch].lanes
    if choice.vector_axis >= len(axes := _lane_axes(nest, lanes)):
        return None
    along, lead = axes[choice.vector_axis], nest.accesses[0].axes
    faster = lead[: lead.index(along)] if along in lead else ()
    tile = {axis: nest.extents[axis] for axis in faster[:1] if nest.extents[axis] <= SHORT_AXIS}
    tile |= planning.window_tile(nest, {along: lanes, **tile})
    if planning.operations(nest, tile) * lanes > MOST_UNROLLED:
        tile = {}
    if choice.register_m > 1:
        across = planning.second_axis(nest, [along, *tile])
        if across is None or nest.extents[across] % choice.register_m:
            return None
        tile[across] = choice.register_m
    vectors, operations = (
        choice.register_m * choice.register_n,
        planning.operations(nest, tile | {along: choice.register_n}),
    )
    if vectors > _MOST_VECTORS or (vectors > 1 and 4 * operations > MOST_UNROLLED):
        return None
    if choice.register_n > 1 and choice.register_n * lanes > nest.count([along]):
        return None
    group = tile | {along: lanes * choice.register_n}
    counts = {axis: extent // group.get(axis, 1) for axis, extent in nest.extents.items()}
    outer, inner, _ = nest.code
    parts, later = choice.split_k, list[Step]()
    if parts > 1:
        if not planning.can_split(nest) or 8 * parts > max(counts[axis] for axis in inner):
            return None
        first, second = split(nest, parts)
        if first.extents != nest.extents:
            return None
        nest, later = first, _default_steps(second, device)
    tasks = parts * math.prod(counts[axis] for axis in outer if axis != along)
    groups = counts[along] if along in outer else 1
    threads = min(device.cores, tasks * max(groups, 1)) if choice.threaded else 1
    chunk = max(min(_TASK_ELEMENTS // group[along], ceil_div(groups, ceil_div(_TASKS_A_THREAD * threads, tasks))), 1)
    if choice.threaded and threads == 1:
        return None
    schedule = CpuSchedule(
        nest.code,
        tuple(nest.extents.items()),
        tuple(tile.items()),
        along,
        lanes,
        choice.register_n,
        chunk,
        parts,
        threads,
    )
    steps = math.prod(max(counts[axis], 1) for axis in inner) // parts
    loaded_bytes = planning.requested_bytes(nest, group, _LINE_BYTES) * (1 if lead[:1] == (along,) else 2)
    kept_bytes = nest.nbytes // nest.count(outer) * nest.passes
    footprint = Footprint(
        threads,
        1,
        vectors,
        kept_bytes,
        steps,
        nest.flops,
        loaded_bytes,
        nest.count([along]) / (ceil_div(nest.count([along]), lanes) * lanes),
    )
    return [Step(nest, schedule, {}, footprint), *later]


@functools.lru_cache(maxsize=1024)
def _default_steps(nest: Nest, device: Device) -> list[Step]:
    """The first that fits of some choices that suit most nests. The last fits any."""
    threaded = int(threads_for(nest.count(nest.extents), device.cores) > 1)
    sizes = [(8, 1)] * bool(not nest.code.inner and crosswise_loads(nest)) + [(1, 4), (1, 2), (1, 1)]
    choices = (_Choice(0, m, n, 1, each) for each in (threaded, 0) for m, n in sizes)
    return next(filter(None, (_steps(nest, device, choice) for choice in choices)))


def _planner(formula: Formula, device: Device) -> Planner | None:
    if formula.lowered:
        return None
    codes = [[nest.code for nest in nests(formula.equations, fuse)] for fuse in (False, True)]

    def plan(knobs: Knobs) -> Plan | None:
        fuse, choice = bool(knobs["fuse"]), _Choice(*(knobs[name] for name in _Choice._fields))
        if not fuse and codes[0] == codes[1]:
            return None
        every = nests(formula.equations, fuse)
        main = heaviest(formula.equations) if fuse else max((nest for nest in every if nest.code.inner), key=cost)
        if (steps := _steps(main, device, choice)) is None:
            return None
        if (
            not choice.threaded
            and main.count(main.extents) >= _SURELY_THREADED
            and _steps(main, device, choice._replace(threaded=1))
        ):
            return None
        planned = []
        for nest in every:
            is_alike = (nest.code.inner, nest.extents) == (main.code.inner, main.extents)
            tuned = steps if nest is main else _steps(nest, device, choice) if is_alike else None
            planned += tuned or _default_steps(nest, device)
        return planning.whole_plan(planned)

    return plan


def _emit(p: Program, schedules: Sequence[CpuSchedule], sizes: Any) -> None:
    for number, schedule in enumerate(schedules):
        schedule.emit(p, StepSizes(sizes, number))


FAMILY = Family("cpu_formula", 1, (Formula,), _KNOBS, _planner, _emit, generic=False)
