"""Depthwise convolution, with a vector's lanes on neighbouring channels.

A task copies the input for `tile_height` output rows of `register_n` vectors of channels into scratch that stays in
cache, widened and with its zero border. `register_m` outputs of a row then build up in registers with no test for an
edge; a filter row is unrolled, so that neighbouring outputs share their loads. A conv1d has one long row, and
there a task takes `tile_height` times `register_m` of its outputs.
"""

from typing import Any, NamedTuple

from tuner.kernels.cpu import vectors
from tuner.kernels.cpu.epilogue import Epilogue
from tuner.kernels.cpu.loops import is_one, loop, shared_loop, sweep
from tuner.kernels.cpu.problem import Problem, problem_of
from tuner.kernels.cpu.sizes import CompiledIn, join, split
from tuner.kernels.cpu.vectors import UNITS, span, splat
from tuner.kernels.family import Family, Footprint, Knobs, Plan, Planner, ceil_div, round_up
from tuner.kernels.program import Array, Expr, Program, every, minimum, select
from tuner.kernels.tir import tirx
from tuner.ops.conv1d import Conv1d
from tuner.ops.conv2d import Conv2d
from warmtune._runtime.device import Device

KNOBS = {"register_m": (2, 4, 7, 8), "register_n": (1, 2, 4), "tile_height": (4, 16, 64), "raster": (0, 1)}
_LONGEST_UNROLLED = 11
_MOST_COPIED_A_TAP = 64
"""The most elements that are copied for each tap.

With wider gaps nearly all would go unread, and `cpu_gemm` skips them.
"""


class Params(NamedTuple):
    problem: Problem
    lanes: int
    threads: int
    pixels: int
    width: int
    """The channels of a task."""
    band: int
    """The output rows of a task."""
    raster: int
    length: int
    """The outputs that a task takes from each of its rows."""
    ragged: bool
    """Whether the last task has fewer channels."""

    @property
    def segments(self) -> int:
        return ceil_div(self.problem.out_size[1], self.length)

    @property
    def blocks(self) -> int:
        return ceil_div(self.problem.groups, self.width)

    @property
    def bands(self) -> int:
        return ceil_div(self.problem.out_size[0], self.band)

    @property
    def pitch(self) -> int:
        """The pixels in a row of scratch."""
        pitch: int = self.problem.seen(1, round_up(self.length, self.pixels))
        return pitch

    @property
    def scratch_size(self) -> int:
        """The elements of a thread's scratch, which holds the input and then one row of sums."""
        return round_up((self.problem.seen(0, self.band) + 1) * self.pitch * self.width, 32)

    @property
    def weight_bytes(self) -> int:
        return round_up(4 * self.blocks * self.width * self.problem.taps, 64)


_COMPILED_IN = CompiledIn(
    always=("lanes", "pixels", "width", "problem.kernel", "problem.stride", "problem.dilation"),
    if_one=("threads", "problem.a.group", "problem.out.group"),
)


def _planner(w: Conv1d | Conv2d, device: Device) -> Planner | None:
    if not 1 < w.groups == w.in_channels == w.out_channels:
        return None
    q, unit = problem_of(w), UNITS[device.arch]
    if q.padded(0).extent * q.padded(1).extent > _MOST_COPIED_A_TAP * q.pixels * q.taps:
        return None

    def plan(knobs: Knobs) -> Plan | None:
        pixels, count, band = knobs["register_m"], knobs["register_n"], knobs["tile_height"]
        registers = pixels * count + count + 1
        if registers > unit.registers or (count - 1) * unit.lanes >= q.groups:
            return None
        height, length = q.out_size
        extent = ceil_div(length, pixels) if w.rank == 1 else height
        if pixels > max(2, length) or (band > KNOBS["tile_height"][0] and band >= 4 * extent):
            return None
        length = min(length, band * pixels) if w.rank == 1 else length
        band = ceil_div(height, ceil_div(height, band))
        width = count * unit.lanes
        f = Params(q, unit.lanes, device.cores, pixels, width, band, knobs["raster"], length, q.groups % width > 0)
        if f.raster and min(f.blocks, f.bands) == 1:
            return None
        tasks = q.images * f.segments * f.bands * f.blocks
        f = f._replace(threads=min(device.cores, tasks))
        flops = 2.0 * tasks * band * round_up(length, pixels) * f.width * q.taps
        share = min(1.0, pixels * count / 8) / 2
        footprint = Footprint(
            tasks, 1, registers, 4 * f.scratch_size, q.taps, flops, 4.0 * tasks * f.scratch_size, share
        )
        workspace = 4 * f.threads * f.scratch_size + (not q.constant_weights) * f.weight_bytes
        return Plan(*split(f, _COMPILED_IN), footprint, workspace, q.constant_weights * f.weight_bytes)

    return plan


def _pack(p: Program, f: Params, packed: Array) -> None:
    """Write the weights as [block, tap, channel], zeros past the last channel."""
    q, source = f.problem, p.tensor("b")
    with loop(p, f.blocks, "block") as block, loop(p, q.taps, "tap") as tap:
        target = p.let((block * q.taps + tap) * f.width, "target")
        packed[span(target, f.width)] = splat(0, f.width, packed.dtype)
        with loop(p, _channels(p, f, block), "c") as c:
            packed[target + c] = vectors.load(source, (block * f.width + c) * q.taps + tap, 1, q.dtype)


def _channels(p: Program, f: Params, block: Expr) -> Expr:
    return p.let(minimum(f.problem.groups - block * f.width, f.width), "channels") if f.ragged else f.width


def _emit(p: Program, static: Params, sizes: Any) -> None:
    f = join(static, sizes)
    q, dtype = f.problem, vectors.sum_type(f.problem.dtype)
    if q.constant_weights:
        with p.preparing():
            _pack(p, f, p.tensor("packed", dtype))
        b = p.tensor("packed", dtype)
    else:
        b = p.tensor("workspace", dtype, 4 * f.threads * f.scratch_size)
        _pack(p, f, b)
    a, scratch, epilogue = p.tensor("a"), p.tensor("workspace", dtype), Epilogue(p, q.epilogue, q.dtype)
    by_channels = f.raster > 0
    order = p.let(select(by_channels, f.blocks, f.bands)), p.let(select(by_channels, f.bands, f.blocks))
    with shared_loop(p, f.threads, q.images, p.let(f.segments), *order) as (thread, (image, segment, outer, inner)):
        left = p.let(segment * f.length, "left")
        length = p.let(minimum(q.out_size[1] - left, f.length), "length")
        block, top = select(by_channels, outer, inner), select(by_channels, inner, outer) * f.band
        rows, channels = p.let(minimum(q.out_size[0] - top, f.band), "rows"), _channels(p, f, block)
        staged, first = p.let(thread * f.scratch_size, "staged"), p.let(block * f.width, "first")
        sums = p.let(staged + q.seen(0, f.band) * f.pitch * f.width, "sums")

        with loop(p, q.seen(0, rows), "y") as row, loop(p, f.pitch, "x") as column:
            y, x = top * q.stride[0] + row - q.padding[0], left * q.stride[1] + column - q.padding[1]
            target = p.let(staged + (row * f.pitch + column) * f.width, "target")
            inside = every(y >= 0, y < q.size[0], x >= 0, x < q.size[1])
            with p.when(True if f.ragged else tirx.Not(tirx.convert(inside))):
                scratch[span(target, f.width)] = splat(0, f.width, dtype)
            with p.when(inside):
                start = p.let(image * q.a.image + y * q.a.y + x * q.a.x + first * q.a.group, "start")
                for at, lanes in sweep(p, channels, f.lanes):
                    scratch[span(target + at, lanes)] = vectors.load(
                        a, start + at * q.a.group, lanes, q.dtype, q.a.group
                    )

        with loop(p, rows, "row") as row:
            _filter_row(p, f, scratch, staged + row * (q.stride[0] * f.pitch * f.width), sums, b, first * q.taps)
            corner = p.let(image * q.out.image + (top + row) * q.out.y + left * q.out.x + first * q.out.group, "corner")
            if is_one(q.out.group):
                with loop(p, length, "x") as x:
                    for at, lanes in sweep(p, channels, f.lanes):
                        epilogue.store(
                            scratch[span(sums + x * f.width + at, lanes)], corner + x * q.out.x + at, first + at
                        )
            else:
                with loop(p, channels, "c") as c:
                    for at, lanes in sweep(p, length, f.lanes):
                        values = scratch[span(sums + at * f.width + c, lanes, f.width)]
                        epilogue.store(values, corner + c * q.out.group + at, first + c, along_channels=False)


def _filter_row(p: Program, f: Params, scratch: Array, inputs: Expr, sums: Expr, b: Array, weights: Expr) -> None:
    q, count = f.problem, f.width // f.lanes
    with loop(p, ceil_div(f.length, f.pixels), "strip") as strip:
        zero = splat(0, f.lanes, scratch.dtype)
        held = p.filled(vectors.vector_type(scratch.dtype, f.lanes), f.pixels * count, "held", zero)
        across = p.unrolled(q.kernel[1]) if q.kernel[1] <= _LONGEST_UNROLLED else loop(p, q.kernel[1], "x")
        with loop(p, q.kernel[0], "y") as y, across as x, p.unrolled(count) as part:
            weight = p.let(b[span(weights + (y * q.kernel[1] + x) * f.width + part * f.lanes, f.lanes)], "b")
            with p.unrolled(f.pixels) as i:
                pixel = y * (q.dilation[0] * f.pitch) + x * q.dilation[1] + (strip * f.pixels + i) * q.stride[1]
                value = scratch[span(inputs + pixel * f.width + part * f.lanes, f.lanes)]
                held[i * count + part] = value * weight + held[i * count + part]
        with p.unrolled(f.pixels * count) as at:
            scratch[span(sums + strip * (f.pixels * f.width) + at * f.lanes, f.lanes)] = held[at]


FAMILY = Family("cpu_depthwise", 1, (Conv1d, Conv2d), KNOBS, _planner, _emit, packing_knobs=("register_n",))
