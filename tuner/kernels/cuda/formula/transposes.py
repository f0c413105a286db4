"""The family for maps that read along one axis and write along another. Tiles are turned in shared memory."""

import math

from tuner.kernels.cuda.formula import plans
from tuner.kernels.cuda.formula.shared import Group, SharedSchedule, Staged
from tuner.kernels.family import Family, Footprint, Knobs, Plan, Planner, ceil_div, oversized
from tuner.kernels.formula.planning import MOST_UNROLLED, Step, operations
from tuner.ops.formula import Formula
from tuner.ops.formula.kinds import crosswise_loads, heaviest, kind_of
from tuner.ops.formula.nests import nests
from warmtune._runtime.device import Device

_TILES = (8, 16, 32, 64, 128, 256)
_KNOBS = {"tile_m": _TILES, "tile_n": _TILES, "threads": (64, 128, 256, 512)}
_THREAD_ELEMENTS = range(4, 33)


def _planner(formula: Formula, device: Device) -> Planner | None:
    if formula.lowered or kind_of(nest := heaviest(formula.equations)) != "transpose":
        return None
    store, loads = nest.accesses[0], [load for load in crosswise_loads(nest) if load.node.kind == "float"]
    if not loads:
        return None
    staged = tuple(Staged(load.node, "m", True) for load in loads if load.axes[0] == loads[0].axes[0])
    axes = (loads[0].axes[0], store.axes[0])
    vectors = [math.gcd(nest.extents[each.axes[0]], 16 // each.item_bytes, _TILES[0]) for each in (loads[0], store)]
    counts = dict(nest.extents) | {
        axis: nest.extents[axis] // vector for axis, vector in zip(axes, vectors, strict=True)
    }
    element_operations = operations(nest, {})

    def plan(knobs: Knobs) -> Plan | None:
        sizes, threads = (knobs["tile_m"], knobs["tile_n"]), knobs["threads"]
        if any(oversized(size, nest.extents[axis], _TILES) for axis, size in zip(axes, sizes, strict=True)):
            return None
        m, n = (Group((axis,), vector, size) for axis, vector, size in zip(axes, vectors, sizes, strict=True))
        schedule, elements = (
            SharedSchedule(nest.code, m, n, Group((), 1, 1), staged, threads, 1),
            m.size * n.size // threads,
        )
        if elements not in _THREAD_ELEMENTS or elements < max(vectors) or elements * element_operations > MOST_UNROLLED:
            return None
        if schedule.shared_bytes > plans.MOST_SHARED_BYTES:
            return None
        patches = math.prod(ceil_div(nest.extents[axis], size) for axis, size in zip(axes, sizes, strict=True))
        blocks = patches * nest.count(axis for axis in nest.extents if axis not in axes)
        waste = blocks * m.size * n.size / nest.count(nest.extents)
        narrow = max(64 / (min(sizes) * store.item_bytes), 1)
        footprint = Footprint(
            blocks, threads, 24 + elements, schedule.shared_bytes, 2, nest.flops * waste, nest.nbytes * narrow
        )
        steps = [Step(nest, schedule, counts, footprint)]
        return plans.plan_around(nests(formula.equations, True), device, lambda each: steps if each is nest else None)

    return plan


FAMILY = Family("formula_transpose", 1, (Formula,), _KNOBS, _planner, plans.emit)
