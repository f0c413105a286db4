"""Channels-first 1-D convolution in which each output channel reads one input channel, with lanes along the line.

That is a depthwise convolution, or the first layer of a model of sound. A task copies the inputs under `tile_m` outputs
into scratch, widened and with their zero border. Inputs a stride apart become neighbours there, so every tap reads
whole vectors. The task then applies each of the input channel's filters to `register_m` vectors at a time.
"""

from typing import Any, NamedTuple

from tuner.kernels.cpu import vectors
from tuner.kernels.cpu.epilogue import Epilogue
from tuner.kernels.cpu.loops import loop, shared_loop, sweep, unravel
from tuner.kernels.cpu.problem import Problem, problem_of
from tuner.kernels.cpu.sizes import CompiledIn, join, split
from tuner.kernels.cpu.vectors import UNITS, span, splat
from tuner.kernels.family import Family, Footprint, Knobs, Plan, Planner, ceil_div, oversized, round_up
from tuner.kernels.program import Array, Expr, Program, maximum, minimum
from tuner.ops.conv1d import Conv1d
from warmtune._runtime.device import Device

KNOBS = {"register_m": (2, 4, 8), "tile_m": (256, 1024, 4096)}
_MOST_COPIED_A_TAP = 16
"""With wider gaps, nearly all that a task copies goes unread. `cpu_gemm` skips them."""


class Params(NamedTuple):
    problem: Problem
    lanes: int
    threads: int
    strip_vectors: int
    """The vectors of sums in registers."""
    tile: int

    @property
    def pitch(self) -> int:
        """The length of a row of scratch. There is a row for each remainder of the stride, and one for the sums."""
        q = self.problem
        return round_up(self.tile + (q.kernel[1] - 1) * q.dilation[1] // q.stride[1], self.lanes)

    @property
    def scratch_size(self) -> int:
        return round_up((self.problem.stride[1] + 1) * self.pitch, 32)


_COMPILED_IN = CompiledIn(
    always=("lanes", "strip_vectors", "problem.kernel", "problem.stride", "problem.dilation"), if_one=("threads",)
)


def _planner(w: Conv1d, device: Device) -> Planner | None:
    if w.channels_last or w.groups != w.in_channels:
        return None
    q, unit = problem_of(w), UNITS[device.arch]

    def plan(knobs: Knobs) -> Plan | None:
        count = knobs["register_m"]
        tile = min(knobs["tile_m"], round_up(q.pixels, count * unit.lanes))
        tasks = q.images * q.groups * ceil_div(q.pixels, tile)
        f = Params(q, unit.lanes, min(device.cores, tasks), count, tile)
        if oversized(knobs["tile_m"], q.pixels, KNOBS["tile_m"]) or f.scratch_size > _MOST_COPIED_A_TAP * tile * q.taps:
            return None
        flops, scratch_bytes = 2.0 * tasks * tile * q.n * q.taps, 4 * f.scratch_size
        footprint = Footprint(tasks, 1, count + 2, scratch_bytes, q.taps, flops, tasks * scratch_bytes, count / 16)
        return Plan(*split(f, _COMPILED_IN), footprint, f.threads * scratch_bytes)

    return plan


def _stage(p: Program, f: Params, a: Array, line: Expr, first: Expr, scratch: Array, staged: Expr) -> None:
    """Fill the rows of scratch with the inputs of a line from `first` on, which may lie before its start."""
    q, stride = f.problem, f.problem.stride[1]
    with loop(p, stride, "row") as row:
        start, target = p.let(first + row, "start"), p.let(staged + row * f.pitch, "target")
        begin = p.opaque(minimum(ceil_div(maximum(-start, 0), stride), f.pitch), "begin")
        end = p.opaque(minimum(ceil_div(maximum(q.size[1] - start, 0), stride), f.pitch), "end")
        for low, count in ((0, begin), (end, f.pitch - end)):
            with loop(p, count, "at") as at:
                scratch[target + low + at] = 0
        for at, lanes in sweep(p, end - begin, f.lanes):
            values = vectors.load(a, line + start + (begin + at) * stride, lanes, q.dtype, stride)
            scratch[span(target + begin + at, lanes)] = values


def _emit(p: Program, static: Params, sizes: Any) -> None:
    f = join(static, sizes)
    q, dtype, stride = f.problem, vectors.sum_type(f.problem.dtype), f.problem.stride[1]
    a, b, scratch = p.tensor("a"), p.tensor("b"), p.tensor("workspace", dtype)
    epilogue, strip = Epilogue(p, q.epilogue, q.dtype), f.strip_vectors * f.lanes
    with shared_loop(p, f.threads, q.images, q.groups, ceil_div(q.pixels, f.tile)) as (thread, (image, group, tile)):
        staged, first = p.let(thread * f.scratch_size, "staged"), p.let(tile * f.tile, "first")
        sums, outputs = staged + stride * f.pitch, p.let(minimum(q.pixels - first, f.tile), "outputs")
        _stage(p, f, a, (image * q.groups + group) * q.size[1], first * stride - q.padding[1], scratch, staged)
        with loop(p, q.n, "filter") as which:
            channel = p.let(group * q.n + which, "channel")
            with loop(p, ceil_div(outputs, strip), "strip") as turn:
                held = p.filled(vectors.vector_type(dtype, f.lanes), f.strip_vectors, "held", splat(0, f.lanes, dtype))
                with loop(p, q.taps, "tap", rolled=False) as tap:
                    shift, row = unravel(p, tap * q.dilation[1], f.pitch, stride)
                    weight = p.let(splat(vectors.load(b, channel * q.taps + tap, 1, q.dtype), f.lanes), "b")
                    start = p.let(staged + row * f.pitch + shift + turn * strip, "start")
                    with p.unrolled(f.strip_vectors) as at:
                        held[at] = scratch[span(start + at * f.lanes, f.lanes)] * weight + held[at]
                with p.unrolled(f.strip_vectors) as at:
                    scratch[span(sums + turn * strip + at * f.lanes, f.lanes)] = held[at]
            target = p.let((image * q.groups * q.n + channel) * q.pixels + first, "target")
            for at, lanes in sweep(p, outputs, f.lanes):
                epilogue.store(scratch[span(sums + at, lanes)], target + at, channel, along_channels=False)


FAMILY = Family("cpu_lines", 1, (Conv1d,), KNOBS, _planner, _emit)
