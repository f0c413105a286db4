"""Matmul, and convolution as implicit GEMM, around a register micro-kernel.

Weights are packed into panels a few vectors wide. The micro-kernel keeps `register_m` rows of one panel's outputs in
registers; each step loads one row of the panel and broadcasts one input element for each output row. Inputs are read
where they lie, through strides, so a convolution needs no im2col copy; padding, a narrow type or `stage_input` has them
copied once first. A thread works on blocks of `tile_m` × `tile_n` outputs, `tile_k` steps at a time, so that the part
of a panel in use stays in L1 and the block's inputs in L2. `raster` says which way the blocks run, and so whether the
threads share out the inputs (0) or the weights (1).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tuner.device import Device
from tuner.kernels.cpu import packing, vectors
from tuner.kernels.cpu.epilogue import Epilogue
from tuner.kernels.cpu.loops import loop, share, shared_loop, sweep, unravel
from tuner.kernels.cpu.problem import Problem, problem_of
from tuner.kernels.cpu.vectors import UNITS, VectorUnit, span, splat
from tuner.kernels.family import Family, Footprint, Knobs, Plan, ceil_div, round_up
from tuner.kernels.program import Array, Expr, Program, minimum
from tuner.workload import Rowwise, Workload

KNOBS = {
    "register_m": (1, 2, 3, 4, 5, 6, 7, 8),
    "register_n": (1, 2, 3, 4),
    "tile_m": (8, 48, 256),
    "tile_n": (32, 128, 512),
    "tile_k": (256, 1024, 8192),
    "raster": (0, 1),
    "stage_input": (0, 1),
}
_SUMS_IN_FLIGHT = 8
"""Two multiply-add pipes, each four cycles deep."""
_UNROLL = 4


class Form(NamedTuple):
    problem: Problem
    lanes: int
    cores: int
    rows: int
    width: int
    """The outputs that the micro-kernel holds."""
    blocks_m: int
    blocks_n: int
    depth: int
    """The channels in a block; every tap goes with them."""
    raster: int
    staged: bool

    @property
    def runs(self) -> tuple[int, int]:
        """How many runs of output rows there are, and how long. A channels-first store cannot cross images."""
        q = self.problem
        return (1, q.images * q.pixels) if q.out.channel == 1 else (q.images, q.pixels)

    @property
    def strips(self) -> int:
        return self.runs[0] * ceil_div(self.runs[1], self.rows)

    @property
    def panels(self) -> int:
        return ceil_div(self.problem.n, self.width)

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
        """In the workspace, after the sums: where the staged input starts, where the panels do, and the end."""
        q = self.problem
        staged = 4 * self.cores * self.sums_size
        panels = staged + self.staged * packing.staged_bytes(q)
        return staged, panels, panels + (not q.constant_weights) * packing.panel_bytes(q, self.width)


def _register_tiles(m: int, n: int, unit: VectorUnit) -> set[tuple[int, int]]:
    """For each width, the two tallest tiles that fit the registers and the matrix."""
    tiles = set()
    for count in KNOBS["register_n"]:
        tallest = min((unit.registers - count - 1) // count, m, KNOBS["register_m"][-1])
        if (count - 1) * unit.lanes < n:
            tiles |= {(rows, count) for rows in (tallest, tallest - 1) if rows == tallest or m > tallest > 1}
    most = max(rows * count for rows, count in tiles)
    return {(rows, count) for rows, count in tiles if rows * count >= min(most, _SUMS_IN_FLIGHT)}


def _planner(workload: Workload, device: Device) -> Callable[[Knobs], Plan | None] | None:
    if isinstance(workload, Rowwise):
        return None
    q, unit = problem_of(workload), UNITS[device.arch]
    m = q.images * q.pixels
    tiles = _register_tiles(m if q.out.channel == 1 else q.pixels, q.n, unit)
    # A value past the first that covers the whole extent would give the same kernel again.
    limits = {
        name: next((value for value in KNOBS[name] if value >= extent), KNOBS[name][-1])
        for name, extent in (("tile_m", m), ("tile_n", q.n), ("tile_k", q.k))
    }
    must_stage = q.dtype != "float32" or any(q.padding)
    stagings = (1,) if must_stage else (0,) if q.a.channel == 1 else (0, 1)

    def plan(knobs: Knobs) -> Plan | None:
        rows, count, raster = knobs["register_m"], knobs["register_n"], knobs["raster"]
        if (rows, count) not in tiles or knobs["stage_input"] not in stagings:
            return None
        if any(knobs[name] > limit for name, limit in limits.items()):
            return None
        depth = min(q.channels, round_up(ceil_div(knobs["tile_k"], q.taps), 16))
        f = Form(q, unit.lanes, device.cores, rows, count * unit.lanes, 1, 1, depth, raster, knobs["stage_input"] == 1)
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
        return Plan(f, {}, _footprint(f), f.offsets[2], q.constant_weights * packing.panel_bytes(q, f.width))

    return plan


def _footprint(f: Form) -> Footprint:
    q, count = f.problem, f.width // f.lanes
    m, n = f.strips * f.rows, f.panels * f.width
    strips, panels = f.block_size
    steps = f.depth * q.taps
    copied = f.offsets[2] - f.offsets[0]
    return Footprint(
        blocks=q.groups * f.blocks_m * f.blocks_n,
        threads=1,
        registers=f.rows * count + count + 1,
        shared_bytes=4 * steps * (strips * f.rows + panels * f.width),
        steps=q.k,
        flops=2.0 * q.groups * m * n * q.k,
        loaded_bytes=4.0 * q.groups * (q.k * (m * f.blocks_n + n * f.blocks_m) + m * n * ceil_div(q.k, steps)) + copied,
        peak_share=min(1.0, f.rows * count / _SUMS_IN_FLIGHT, f.rows * count / (f.rows + count)),
        launches=1 + f.staged + (not q.constant_weights),
    )


def _emit(p: Program, f: Form, _sizes: Any) -> None:
    q = f.problem
    dtype = vectors.sum_type(q.dtype)
    sums = p.tensor("workspace", dtype)
    a = p.tensor("workspace", dtype, f.offsets[0]) if f.staged else p.tensor("a")
    if f.staged:
        packing.stage_input(p, q, a, f.lanes, f.cores)
    if q.constant_weights:
        with p.preparing():
            packing.pack_panels(p, q, p.tensor("packed", dtype), f.width, f.depth, f.lanes, f.cores)
        b = p.tensor("packed", dtype)
    else:
        b = p.tensor("workspace", dtype, f.offsets[1])
        packing.pack_panels(p, q, b, f.width, f.depth, f.lanes, f.cores)
    epilogue = Epilogue(p, q.epilogue, q.dtype)
    turns = ceil_div(q.channels, f.depth)

    order = (f.blocks_n, f.blocks_m) if f.raster else (f.blocks_m, f.blocks_n)
    with shared_loop(p, f.cores, q.groups, *order) as (thread, (group, outer, inner)):
        first_strip, strips = share(p, inner if f.raster else outer, f.blocks_m, f.strips)
        first_panel, panels = share(p, outer if f.raster else inner, f.blocks_n, f.panels)
        with loop(p, turns, "turn") as turn, loop(p, panels, "panel") as j, loop(p, strips, "strip") as i:
            run, strip = unravel(p, first_strip + i, f.runs[0], f.strips // f.runs[0])
            tile = _Tile(group, run, p.let(strip * f.rows, "row"), p.let(first_panel + j, "panel"))
            place = (j * f.block_size[0] + i) * (f.rows * f.width) if turns > 1 else 0
            saved = p.let(thread * f.sums_size + place, "saved")
            held = p.filled(
                vectors.vector_type(dtype, f.lanes), f.rows * f.width // f.lanes, "held", splat(0, f.lanes, dtype)
            )
            with p.when(turn > 0), p.unrolled(f.rows * f.width // f.lanes) as at:
                held[at] = sums[span(saved + at * f.lanes, f.lanes)]
            _multiply(p, f, tile, p.let(turn * f.depth, "channel"), a, b, held)
            with p.unrolled(f.rows * f.width // f.lanes) as at:
                sums[span(saved + at * f.lanes, f.lanes)] = held[at]
            with p.when(turn >= turns - 1):
                _finish(p, f, tile, sums, saved, epilogue)


class _Tile(NamedTuple):
    group: Expr
    run: Expr
    row: Expr
    """The first, counted from the start of the run."""
    panel: Expr


def _multiply(p: Program, f: Form, tile: _Tile, channel: Expr, a: Array, b: Array, held: Array) -> None:
    """Add the products of one block of channels, from `channel` on, to `held`."""
    q, count = f.problem, f.width // f.lanes
    strides = packing.staged_strides(q) if f.staged else q.a
    down, across = strides.y * q.stride[0], strides.x * q.stride[1]
    evenly_spaced = (q.out_size[0] == 1 or down == across * q.out_size[1]) and (
        q.images == 1 or strides.image == across * q.pixels
    )
    starts = []
    for row in range(f.rows):
        # Rows past the end repeat the last one, and are never stored.
        pixel = tile.row + row if row < (f.runs[1] % f.rows or f.rows) else minimum(tile.row + row, f.runs[1] - 1)
        pixel += tile.run * f.runs[1]
        if evenly_spaced:
            offset = pixel * across
        else:
            image, y, x = unravel(p, pixel, q.images, *q.out_size)
            offset = image * strides.image + y * down + x * across
        starts.append(p.let(tile.group * strides.group + channel * strides.channel + offset, "start"))
    length = p.let(packing.block_length(q, channel, f.depth), "length")
    panel = p.let(((tile.group * f.panels + tile.panel) * q.k + channel * q.taps) * f.width, "weights")
    unroll = next(u for u in range(_UNROLL, 0, -1) if q.channels % u == f.depth % u == 0)
    with (
        loop(p, q.kernel[0], "y") as y,
        loop(p, q.kernel[1], "x") as x,
        loop(p, length // unroll, "c") as outer,
        p.unrolled(unroll) as inner,
    ):
        c = outer * unroll + inner
        step = p.let(panel + ((y * q.kernel[1] + x) * length + c) * f.width, "step")
        tap = p.let(y * (q.dilation[0] * strides.y) + x * (q.dilation[1] * strides.x) + c * strides.channel, "tap")
        weights = [p.let(b[span(step + column * f.lanes, f.lanes)], "b") for column in range(count)]
        for row, start in enumerate(starts):
            value = p.let(splat(a[start + tap], f.lanes), "a")
            for column, weight in enumerate(weights):
                held[row * count + column] = value * weight + held[row * count + column]


def _finish(p: Program, f: Form, tile: _Tile, sums: Array, saved: Expr, epilogue: Epilogue) -> None:
    q = f.problem
    first = p.let(tile.panel * f.width, "column")
    rows = p.let(minimum(f.runs[1] - tile.row, f.rows), "rows") if f.runs[1] % f.rows else f.rows
    columns = p.let(minimum(q.n - first, f.width), "columns") if q.n % f.width else f.width
    corner = tile.group * q.out.group + tile.run * q.out.image + tile.row * q.out.x + first * q.out.channel
    corner, channel = p.let(corner, "corner"), p.let(tile.group * q.bias_stride + first, "channel")
    if q.out.channel == 1:
        with loop(p, rows, "row") as row:
            for at, lanes in sweep(p, columns, f.lanes):
                epilogue.store(sums[span(saved + row * f.width + at, lanes)], corner + row * q.out.x + at, channel + at)
        return
    with loop(p, columns, "column") as column:
        for at, lanes in sweep(p, rows, 4):
            values = sums[span(saved + at * f.width + column, lanes, f.width)]
            epilogue.store(values, corner + column * q.out.channel + at, channel + column, along_channels=False)


FAMILY = Family("cpu_gemm", 1, "cpu", KNOBS, _planner, _emit, generic=False)
