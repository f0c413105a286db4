"""The knobs of the `cpu_gemm` family, and how a setting divides a workload."""

import math
from typing import NamedTuple

from tuner.kernels.cpu import packing
from tuner.kernels.cpu.problem import Problem, problem_of
from tuner.kernels.cpu.vectors import UNITS, VectorUnit
from tuner.kernels.family import Footprint, Knobs, Plan, Planner, ceil_div, round_up
from tuner.ops.gated_matmul import GatedMatmul
from tuner.ops.lib.product import Product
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
_FEW_ROWS = 256
"""With more rows than this, packing the weights costs too little to be worth avoiding."""


class StaticParams(NamedTuple):
    problem: Problem
    lanes: int
    cores: int
    rows: int
    width: int
    """The sums that the micro-kernel holds."""
    blocks_m: int
    blocks_n: int
    depth: int
    """The channels in a block; every tap goes with them."""
    raster: int
    staged: bool
    packed: bool

    @property
    def columns(self) -> int:
        """The outputs across a panel."""
        return self.width // self.problem.products

    @property
    def panel_bytes(self) -> int:
        return self.packed * packing.panel_bytes(self.problem, self.width)

    @property
    def runs(self) -> tuple[int, int]:
        """How many runs of output rows there are, and how long. A channels-first store cannot cross images."""
        return _runs(self.problem)

    @property
    def strips(self) -> int:
        return self.runs[0] * ceil_div(self.runs[1], self.rows)

    @property
    def panels(self) -> int:
        return ceil_div(self.problem.n, self.columns)

    @property
    def block_size(self) -> tuple[int, int]:
        """The most strips and panels in a block."""
        return ceil_div(self.strips, self.blocks_m), ceil_div(self.panels, self.blocks_n)

    @property
    def sums_size(self) -> int:
        """A thread's scratch, in elements."""
        strips, panels = self.block_size if self.depth < self.problem.channels else (1, 1)
        return round_up(strips * panels * self.rows * self.width, 32)

    @property
    def offsets(self) -> tuple[int, int, int]:
        """Where the staged input and the panels start in the workspace, after the sums, and where it ends."""
        q = self.problem
        staged = 4 * self.cores * self.sums_size
        panels = staged + self.staged * packing.staged_bytes(q)
        return staged, panels, panels + (not q.constant_weights) * self.panel_bytes


def _runs(q: Problem) -> tuple[int, int]:
    return (1, q.images * q.pixels) if q.out.channel == 1 or q.interleavings else (q.images, q.pixels)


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
        f = StaticParams(q, unit.lanes, device.cores, rows, width, 1, 1, depth, raster, staged, packed)
        extents = (f.strips, f.panels)
        if min(extents) == 1 and raster != (f.panels > 1):
            return None
        blocks = [
            ceil_div(f.strips, max(1, knobs["tile_m"] // rows)),
            ceil_div(f.panels, max(1, knobs["tile_n"] // f.width)),
        ]
        if q.groups % device.cores:  # give every thread as many blocks
            blocks[raster] = min(extents[raster], round_up(blocks[raster], device.cores))
        f = f._replace(blocks_m=blocks[0], blocks_n=blocks[1])
        return Plan(f, {}, _footprint(f), f.offsets[2], q.constant_weights * f.panel_bytes)

    return plan


def _footprint(f: StaticParams) -> Footprint:
    q, count = f.problem, f.width // f.lanes
    m, n, k = q.phases * f.strips * f.rows, f.panels * f.width, math.prod(q.phase_kernel) * q.channels
    strips, panels = f.block_size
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
