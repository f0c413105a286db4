"""A skinny matmul whose operands both run along k, as `register_m` × `register_n` dot products at once.

Such a product is bound by memory, so nothing is packed: the long operand is read once, in place and in its own type,
while the short one stays in cache.
"""

import itertools
from typing import Any, NamedTuple

from tuner.kernels.cpu import vectors
from tuner.kernels.cpu.epilogue import Epilogue
from tuner.kernels.cpu.loops import loop, shared_loop, sweep
from tuner.kernels.cpu.problem import Problem, problem_of
from tuner.kernels.cpu.vectors import UNITS, splat
from tuner.kernels.family import Family, Footprint, Knobs, Plan, Planner, ceil_div
from tuner.kernels.program import Expr, Program, minimum
from tuner.ops.gated_matmul import GatedMatmul, weight_names
from tuner.ops.matmul import Matmul
from warmtune._runtime.device import Device
from warmtune._runtime.dtypes import size_in_bytes

KNOBS = {"register_m": (1, 2, 4, 8), "register_n": (1, 2, 3, 4, 8), "threaded": (0, 1)}
_SKINNY = 32
"""With both m and n above this, packing pays for itself."""


class StaticParams(NamedTuple):
    problem: Problem
    lanes: int
    threads: int
    rows: int
    columns: int


def _planner(w: Matmul | GatedMatmul, device: Device) -> Planner | None:
    if min(w.m, w.n) > _SKINNY:
        return None
    q, unit = problem_of(w), UNITS[device.arch]
    if q.a.channel != 1 or q.b.channel != 1:
        return None

    def plan(knobs: Knobs) -> Plan | None:
        rows, columns = knobs["register_m"], knobs["register_n"]
        width = columns * q.products
        registers = rows * width + min(rows, width) + 1
        tiles = q.groups * ceil_div(w.m, rows) * ceil_div(w.n, columns)
        threads = min(device.cores, tiles) if knobs["threaded"] else 1
        if rows >= 2 * w.m or columns > w.n or registers > unit.registers or (knobs["threaded"] and threads == 1):
            return None
        flops, loaded = 2.0 * tiles * rows * width * w.k, tiles * (rows + width) * w.k * size_in_bytes(w.dtype)
        cached = min(w.m, w.n) * w.k * size_in_bytes(w.dtype)
        share = min(1.0, rows * width / 8, rows * width / (rows + width))
        footprint = Footprint(threads, 1, registers, cached, ceil_div(w.k, unit.lanes), flops, loaded, share)
        return Plan(StaticParams(q, unit.lanes, threads, rows, columns), {}, footprint)

    return plan


def _emit(p: Program, f: StaticParams, _sizes: Any) -> None:
    q, dtype = f.problem, vectors.sum_type(f.problem.dtype)
    a, weights = p.tensor("a"), [p.tensor(name) for name in weight_names(q.gate)]
    epilogue, width = Epilogue(p, q.epilogue, q.dtype), f.columns * q.products
    counts = (ceil_div(q.pixels, f.rows), ceil_div(q.n, f.columns))
    wide = q.n > q.pixels
    with shared_loop(p, f.threads, q.groups, *(counts[::-1] if wide else counts)) as (_, (group, outer, inner)):
        row, column = (inner if wide else outer) * f.rows, (outer if wide else inner) * f.columns

        def starts(base: Expr, first: Expr, count: int, extent: int) -> list[Expr]:
            """Where each line starts. Lines past the end repeat the last one, and are never stored."""
            return [p.let(base + minimum(first + line, extent - 1) * q.k, "start") for line in range(count)]

        rows = starts(group * q.a.group, row, f.rows, q.pixels)
        columns = starts(group * q.b.group, column, f.columns, q.n)
        size = f.rows * width
        held = {n: p.filled(vectors.vector_type(dtype, n), size, "held", splat(0, n, dtype)) for n in (f.lanes, 1)}
        for at, lanes in sweep(p, q.k, f.lanes):
            left = [p.let(vectors.load(a, start + at, lanes, q.dtype), "a") for start in rows]
            for j, (b, start) in enumerate(itertools.product(weights, columns)):
                right = p.let(vectors.load(b, start + at, lanes, q.dtype), "b")
                for i, value in enumerate(left):
                    held[lanes][i * width + j] = value * right + held[lanes][i * width + j]
        sums = p.array(dtype, size, "sums")
        for place in range(size):
            sums[place] = vectors.fold(p, held[f.lanes][place]) + held[1][place]
        with loop(p, minimum(q.pixels - row, f.rows), "i") as i, loop(p, minimum(q.n - column, f.columns), "j") as j:
            value = sums[i * width + j]
            if q.gate:
                value = epilogue.gate(q.gate, value, sums[i * width + f.columns + j])
            epilogue.store(value, group * q.out.group + (row + i) * q.n + column + j, column + j)


FAMILY = Family("cpu_dot", 1, (Matmul, GatedMatmul), KNOBS, _planner, _emit, generic=False)
