"""A skinny matmul whose operands both run along k, as `register_m` × `register_n` dot products at once.

Such a product is bound by memory, so nothing is packed: the long operand is read once, in place and in its own type,
while the short one stays in cache. A few very long sums are served in any layout, one element at a time.
"""

import itertools
from typing import Any, NamedTuple

from tuner.kernels.cpu import vectors
from tuner.kernels.cpu.epilogue import Epilogue
from tuner.kernels.cpu.loops import loop, shared_loop, sweep
from tuner.kernels.cpu.problem import is_too_thin_to_pack, problem_of
from tuner.kernels.cpu.sizes import CompiledIn, join, split
from tuner.kernels.cpu.vectors import UNITS, splat
from tuner.kernels.family import Family, Footprint, Knobs, Plan, Planner, ceil_div
from tuner.kernels.program import Expr, Program, minimum, select
from tuner.ops.gated_matmul import GatedMatmul, weight_names
from tuner.ops.matmul import Matmul
from warmtune._runtime.device import Device
from warmtune._runtime.dtypes import size_in_bytes

KNOBS = {"register_m": (1, 2, 4, 8), "register_n": (1, 2, 3, 4, 8), "threaded": (0, 1)}
_SKINNY = 32
"""With both m and n above this, packing pays for itself."""


class Params(NamedTuple):
    dtype: str
    epilogue: tuple[str, ...]
    gate: str | None
    batch: int
    m: int
    n: int
    k: int
    lanes: int
    threads: int
    rows: int
    columns: int
    transpose_a: bool
    transpose_b: bool


_COMPILED_IN = CompiledIn(always=("lanes", "rows", "columns"), if_one=("threads",))


def _planner(w: Matmul | GatedMatmul, device: Device) -> Planner | None:
    if min(w.m, w.n) > _SKINNY:
        return None
    q, unit = problem_of(w), UNITS[device.arch]
    along_k = bool(q.a.channel == 1), bool(q.b.channel == 1)
    if not all(along_k) and not is_too_thin_to_pack(q):
        return None
    lanes = unit.lanes if all(along_k) else 1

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
        footprint = Footprint(threads, 1, registers, cached, ceil_div(w.k, lanes), flops, loaded, share)
        f = Params(
            q.dtype,
            q.epilogue,
            q.gate,
            q.groups,
            w.m,
            w.n,
            w.k,
            lanes,
            threads,
            rows,
            columns,
            not along_k[0],
            along_k[1],
        )
        return Plan(*split(f, _COMPILED_IN), footprint)

    return plan


def _emit(p: Program, static: Params, sizes: Any) -> None:
    f = join(static, sizes)
    a, weights, dtype = p.tensor("a"), [p.tensor(name) for name in weight_names(f.gate)], vectors.sum_type(f.dtype)
    epilogue, width = Epilogue(p, f.epilogue, f.dtype), f.columns * len(weights)
    down, across, wide = ceil_div(f.m, f.rows), ceil_div(f.n, f.columns), f.n > f.m
    order = select(wide, across, down), select(wide, down, across)
    with shared_loop(p, f.threads, f.batch, *order) as (_, (group, outer, inner)):
        row, column = select(wide, inner, outer) * f.rows, select(wide, outer, inner) * f.columns

        def starts(base: Expr, first: Expr, count: int, extent: Expr, step: Expr) -> list[Expr]:
            """Where each line starts. Lines past the end repeat the last one, and are never stored."""
            return [p.let(base + minimum(first + line, extent - 1) * step, "start") for line in range(count)]

        rows = starts(group * (f.m * f.k), row, f.rows, f.m, 1 if f.transpose_a else f.k)
        columns = starts(group * (f.n * f.k), column, f.columns, f.n, f.k if f.transpose_b else 1)
        a_step, b_step = f.m if f.transpose_a else 1, 1 if f.transpose_b else f.n
        size = f.rows * width
        held = {n: p.filled(vectors.vector_type(dtype, n), size, "held", splat(0, n, dtype)) for n in (f.lanes, 1)}
        for at, lanes in sweep(p, f.k, f.lanes):
            left = [p.let(vectors.load(a, start + at * a_step, lanes, f.dtype), "a") for start in rows]
            for j, (b, start) in enumerate(itertools.product(weights, columns)):
                right = p.let(vectors.load(b, start + at * b_step, lanes, f.dtype), "b")
                for i, value in enumerate(left):
                    held[lanes][i * width + j] = value * right + held[lanes][i * width + j]
        sums = p.array(dtype, size, "sums")
        for place in range(size):
            sums[place] = vectors.fold(p, held[f.lanes][place]) + (held[1][place] if f.lanes > 1 else 0)
        with loop(p, minimum(f.m - row, f.rows), "i") as i, loop(p, minimum(f.n - column, f.columns), "j") as j:
            value = sums[i * width + j]
            if f.gate:
                value = epilogue.gate(f.gate, value, sums[i * width + f.columns + j])
            epilogue.store(value, group * (f.m * f.n) + (row + i) * f.n + column + j, column + j)


FAMILY = Family("cpu_dot", 1, (Matmul, GatedMatmul), KNOBS, _planner, _emit)
