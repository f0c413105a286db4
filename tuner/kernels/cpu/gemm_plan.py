"""The knobs of the `cpu_gemm` family, and how a setting divides a workload."""

import functools
import math
from typing import NamedTuple

from tuner.kernels.cpu import packing
from tuner.kernels.cpu.loops import is_one
from tuner.kernels.cpu.problem import Problem, Strides, is_too_thin_to_pack, problem_of
from tuner.kernels.cpu.sizes import CompiledIn, split
from tuner.kernels.cpu.vectors import UNITS, VectorUnit
from tuner.kernels.family import Footprint, Knobs, Plan, Planner, ceil_div, round_up
from tuner.kernels.windows import Interleaving
from tuner.ops.gated_matmul import GatedMatmul
from tuner.ops.lib.product import Product
from tuner.ops.matmul import Matmul
from warmtune._runtime.device import Device

KNOBS = {
    "register_m": (1, 2, 3, 4, 5, 6, 7, 8),
    "register_n": (1, 2, 3, 4),
    "tile_m": (8, 48, 256),
    "tile_n": (32, 128, 512),
    "tile_k": (16, 256, 1024, 8192),
    "raster": (0, 1),
    "stage_input": (0, 1),
    "pack_weights": (0, 1),
}
_SUMS_IN_FLIGHT = 8
"""How many independent sums keep a core busy: it has two multiply-add pipes, each four cycles deep."""
_UNROLL = 4
_FEW_ROWS = 256
"""With more rows than this, packing the weights costs too little to be worth avoiding."""


class Params(NamedTuple):
    """A setting, fitted to a workload. It holds the results of divisions, so that no loop of a generic build has to."""

    problem: Problem
    lanes: int
    rows: int
    width: int
    """With `rows`, the sums that the micro-kernel holds."""
    depth: int
    """The channels in a block; every tap goes with them."""
    turns: int
    """The blocks of channels."""
    unroll: int
    raster: int
    staged: bool
    packed: bool
    evenly_spaced: bool
    """Whether the inputs of any two neighbouring rows of outputs are the same distance apart."""
    strips_in_run: int
    panels: int
    blocks_m: int = 1
    blocks_n: int = 1
    strips_in_block: int = 1
    """The most that a block has."""
    sums_size: int = 0
    """A thread's scratch, in elements."""
    threads: int = 1
    staging_threads: int = 1
    packing_threads: int = 1

    @property
    def columns(self) -> int:
        """The outputs across a panel."""
        return self.width // self.problem.products

    @property
    def panel_bytes(self) -> int:
        return packing.panel_bytes(self.problem, self.width) if self.packed else 0

    @property
    def runs(self) -> tuple[int, int]:
        """How many runs of output rows there are, and how long. A channels-first store cannot cross images."""
        return _runs(self.problem)

    @property
    def strips(self) -> int:
        return self.runs[0] * self.strips_in_run

    @property
    def offsets(self) -> tuple[int, int, int]:
        """Where the staged input and the panels start in the workspace, after the sums, and where it ends."""
        staged = 4 * self.threads * self.sums_size
        panels = staged + (packing.staged_bytes(self.problem) if self.staged else 0)
        return staged, panels, panels + (0 if self.problem.constant_weights else self.panel_bytes)


@functools.cache
def _compiled_in(*, has_phases: bool, one_thread: bool) -> CompiledIn:
    """Beside a threaded product, a copy's threads are an argument, so that small and large operands share a binary."""
    always = ["lanes", "rows", "width", "unroll"]
    if has_phases:
        always += ["problem.kernel", "problem.stride", "problem.dilation", "problem.padding"]
        always += [f"problem.interleavings.{axis}.{name}" for axis in range(3) for name in Interleaving._fields[1:]]
    if_one = ["problem.kernel", "problem.a.channel", "problem.b.image", "problem.b.channel", "problem.out.channel"]
    if one_thread:
        if_one += ["threads", "staging_threads", "packing_threads"]
    return CompiledIn(tuple(always), tuple(if_one))


def _runs(q: Problem) -> tuple[int, int]:
    return (1, q.images * q.pixels) if is_one(q.out.channel) or q.interleavings else (q.images, q.pixels)


def input_steps(q: Problem, *, staged: bool) -> tuple[Strides, Strides]:
    """The steps in the input, or in its staged copy, from output to output and from tap to tap."""
    strides = packing.staged_strides(q) if staged else q.a
    axes = [(step, q.staged(axis) if staged else q.padded(axis)) for axis, step in enumerate(strides.axes)]
    outputs = strides._replace(axes=tuple(step * axis.stride for step, axis in axes))
    return outputs, strides._replace(axes=tuple(step * axis.dilation for step, axis in axes))


def _is_evenly_spaced(q: Problem, *, staged: bool) -> bool:
    outputs, extents = input_steps(q, staged=staged)[0], (q.images, *q.out_size)
    return all(
        extents[axis] == 1 or step == outputs.x * math.prod(extents[axis + 1 :])
        for axis, step in enumerate((outputs.image, *outputs.axes[:-1]))
    )


def _register_tiles(m: int, n: int, products: int, unit: VectorUnit) -> set[tuple[int, int]]:
    """For each width, the two tallest tiles that fit the registers and the matrix."""
    tiles = set()
    for count in KNOBS["register_n"]:
        tallest = min((unit.registers - count - 1) // count, m, KNOBS["register_m"][-1])
        if count % products == 0 and (count // products - 1) * unit.lanes < n:
            tiles |= {(rows, count) for rows in (tallest, tallest - 1) if rows == tallest or m > tallest > 1}
    most = max(rows * count for rows, count in tiles)
    return {(rows, count) for rows, count in tiles if rows * count >= min(most, _SUMS_IN_FLIGHT)}


def planner(workload: Product | GatedMatmul, device: Device) -> Planner | None:
    q, unit = problem_of(workload), UNITS[device.arch]
    if isinstance(workload, Matmul | GatedMatmul) and is_too_thin_to_pack(q):
        return None
    m = q.images * q.pixels
    tiles = _register_tiles(_runs(q)[1], q.n, q.products, unit)
    # A value past the first that covers the whole extent would give the same kernel again.
    limits = {
        name: next((value for value in KNOBS[name] if value >= extent), KNOBS[name][-1])
        for name, extent in (("tile_m", m), ("tile_n", q.n * q.products), ("tile_k", q.k))
    }
    must_stage = q.dtype != "float32" or any(q.padding) or bool(q.interleavings)
    must_pack = q.constant_weights or q.gate or q.interleavings
    stagings = (1,) if must_stage else (0,) if q.a.channel == 1 else (0, 1)
    evenly_spaced = [_is_evenly_spaced(q, staged=staged) for staged in (False, True)]

    def plan(knobs: Knobs) -> Plan | None:
        rows, count, raster = knobs["register_m"], knobs["register_n"], knobs["raster"]
        if (rows, count) not in tiles or knobs["stage_input"] not in stagings:
            return None
        if any(knobs[name] > limit for name, limit in limits.items()):
            return None
        width, staged, packed = count * unit.lanes, knobs["stage_input"] == 1, knobs["pack_weights"] == 1
        if not (packed or (q.b.image == 1 and q.n >= width and m <= _FEW_ROWS and not must_pack)):
            return None
        if packed and knobs["tile_k"] < min(limits["tile_k"], KNOBS["tile_k"][1]):  # only strided weights gain from it
            return None
        depth = min(q.channels, round_up(ceil_div(knobs["tile_k"], q.taps), 16))
        unroll = next(u for u in range(_UNROLL, 0, -1) if q.channels % u == depth % u == 0)
        micro_kernel = (unit.lanes, rows, width, depth, ceil_div(q.channels, depth), unroll)
        counts = ceil_div(_runs(q)[1], rows), ceil_div(q.n * q.products, width)
        f = Params(q, *micro_kernel, raster, staged, packed, evenly_spaced[staged], *counts)
        if min(f.strips, f.panels) == 1 and raster != (f.panels > 1):
            return None
        f = _in_blocks(f, knobs["tile_m"], knobs["tile_n"], device.cores)
        compiled_in = _compiled_in(has_phases=bool(q.interleavings), one_thread=f.threads == 1)
        return Plan(*split(f, compiled_in), _footprint(f), f.offsets[2], q.constant_weights * f.panel_bytes)

    return plan


def _in_blocks(f: Params, tile_m: int, tile_n: int, cores: int) -> Params:
    """Divide the strips and the panels into blocks, and those among the threads."""
    q, extents = f.problem, (f.strips, f.panels)
    blocks = [ceil_div(extents[0], max(1, tile_m // f.rows)), ceil_div(extents[1], max(1, tile_n // f.width))]
    if q.groups % cores:  # give every thread as many blocks
        blocks[f.raster] = min(extents[f.raster], round_up(blocks[f.raster], cores))
    strips, panels = map(ceil_div, extents, blocks)
    return f._replace(
        blocks_m=blocks[0],
        blocks_n=blocks[1],
        strips_in_block=strips,
        sums_size=round_up((strips * panels if f.turns > 1 else 1) * f.rows * f.width, 32),
        threads=min(cores, q.groups * q.phases * math.prod(blocks)),
        staging_threads=packing.staging_threads(q, cores) if f.staged else 1,
        packing_threads=packing.packing_threads(q, f.width, cores) if f.packed else 1,
    )


def _footprint(f: Params) -> Footprint:
    q, count = f.problem, f.width // f.lanes
    m, n, k = q.phases * f.strips * f.rows, f.panels * f.width, math.prod(q.phase_kernel) * q.channels
    strips, panels = f.strips_in_block, ceil_div(f.panels, f.blocks_n)
    steps = f.depth * math.prod(q.phase_kernel)
    copied = f.offsets[2] - f.offsets[0]
    return Footprint(
        blocks=q.groups * q.phases * f.blocks_m * f.blocks_n,
        threads=1,
        registers=f.rows * count + count + 1,
        shared_bytes=4 * steps * (strips * f.rows + panels * f.width),
        steps=k,
        flops=2.0 * q.groups * m * n * k,
        loaded_bytes=4.0 * q.groups * (k * (m * f.blocks_n + n * f.blocks_m) + m * n * ceil_div(k, steps)) + copied,
        peak_share=min(1.0, f.rows * count / _SUMS_IN_FLIGHT, f.rows * count / (f.rows + count)),
        launches=1 + f.staged + (f.packed and not q.constant_weights),
    )
