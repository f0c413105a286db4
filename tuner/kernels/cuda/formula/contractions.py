"""The family for reductions whose terms pair each row of one operand with each of another, as distances do."""

import math

from tuner.kernels.cuda.formula import plans
from tuner.kernels.cuda.formula.shared import Group, SharedSchedule, Staged
from tuner.kernels.family import Family, Footprint, Knobs, Plan, Planner, ceil_div, oversized
from tuner.kernels.formula.planning import MOST_UNROLLED, Step, operations
from tuner.ops.formula import Formula
from tuner.ops.formula.kinds import heaviest, kind_of
from tuner.ops.formula.nests import Nest, nests, passes
from tuner.ops.lib.notation.nodes import Node, walk
from warmtune._runtime.device import Device

_TILES = (16, 32, 64, 128)
_DEPTHS = (8, 16, 32)
_KNOBS = {"tile_m": _TILES, "tile_n": _TILES, "tile_k": _DEPTHS, "thread_m": (2, 4, 8), "thread_n": (2, 4, 8)}
_WIDEST_VECTOR = 4
_THREADS = range(64, 257)
_MOST_RESULTS = 64


def _sides(nest: Nest) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    """The outer axes that only one operand has, and those that only the other has. The second run along the output."""
    outer, inner, _ = nest.code
    loads = [access for access in nest.accesses if access.node.op == "load" and set(access.axes) & set(inner)]
    m = tuple(axis for axis in outer if axis not in loads[0].axes)
    others = (tuple(axis for axis in outer if axis not in load.axes and axis not in m) for load in loads)
    if not (n := next(filter(None, others), ())):
        return None
    along = next(access.axes for access in nest.accesses if access.node.op == "store")
    rank = {axis: -at for at, axis in enumerate(along)}
    m, n = (tuple(sorted(axes, key=lambda axis: rank.get(axis, -len(along)))) for axes in (m, n))
    return (n, m) if along[0] in m else (m, n)


def _operands(nest: Nest, m: tuple[str, ...], n: tuple[str, ...]) -> tuple[Staged, ...]:
    """The largest parts of the terms that have inner axes, and lack all those of one side."""

    def is_operand(node: Node) -> bool:
        lacks_a_side = not set(node.indices) & set(m) or not set(node.indices) & set(n)
        return node.kind == "float" and lacks_a_side and bool(set(node.indices) & set(nest.code.inner))

    staged = []
    for node in filter(is_operand, walk(passes(nest.code)[0].roots, is_operand)):
        lead = next((access.axes for access in nest.accesses if access.node in walk([node])), ())
        staged.append(
            Staged(node, "n" if set(node.indices) & set(n) else "m", not set(lead[:1]) & set(nest.code.inner))
        )
    return tuple(staged)


def _planner(formula: Formula, device: Device) -> Planner | None:
    if formula.lowered or kind_of(nest := heaviest(formula.equations)) != "contraction" or nest.passes > 1:
        return None
    ((reductions, inner_stores),) = passes(nest.code)
    if inner_stores or any(each.kind != "float" for each in reductions) or (sides := _sides(nest)) is None:
        return None
    if not (staged := _operands(nest, *sides)):
        return None
    groups = dict(zip("mnk", (*sides, nest.code.inner), strict=True))
    element_operations = operations(nest, {})

    def plan(knobs: Knobs) -> Plan | None:
        shares = {"m": knobs["thread_m"], "n": knobs["thread_n"], "k": _WIDEST_VECTOR}
        m, n, k = (
            Group(axes, math.gcd(nest.extents[axes[-1]], shares[name], _WIDEST_VECTOR), knobs[f"tile_{name}"])
            for name, axes in groups.items()
        )
        threads, results = m.size // shares["m"] * n.size // shares["n"], shares["m"] * shares["n"]
        if (
            threads not in _THREADS
            or results * len(reductions) > _MOST_RESULTS
            or results * element_operations > MOST_UNROLLED
        ):
            return None
        if any(oversized(each.size, nest.count(each.axes), _DEPTHS if each is k else _TILES) for each in (m, n, k)):
            return None
        schedule = SharedSchedule(nest.code, m, n, k, staged, threads, shares["m"] // m.vector)
        if schedule.shared_bytes > min(plans.MOST_SHARED_BYTES, 256 * threads):
            return None
        rows, columns, steps = (ceil_div(nest.count(each.axes), each.size) for each in (m, n, k))
        blocks = nest.count(nest.code.outer) // nest.count(m.axes + n.axes) * rows * columns
        flops = nest.flops * blocks * m.size * n.size / nest.count(nest.code.outer)
        registers, share = 40 + results * len(reductions), results / (results + shares["m"] + shares["n"])
        footprint = Footprint(
            blocks,
            threads,
            registers,
            schedule.shared_bytes,
            steps,
            flops,
            blocks * steps * schedule.shared_bytes,
            share,
        )
        counts = dict(nest.extents) | {each.axes[-1]: nest.extents[each.axes[-1]] // each.vector for each in (m, n, k)}
        tuned = [Step(nest, schedule, counts, footprint)]
        return plans.plan_around(nests(formula.equations, True), device, lambda each: tuned if each is nest else None)

    return plan


FAMILY = Family("formula_contract", 1, (Formula,), _KNOBS, _planner, plans.emit)
