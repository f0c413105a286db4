"""Channels-first 1-D convolution in which each output channel reads one input channel.

That is a depthwise convolution, or the first layer of a model of sound. Neighbouring threads take neighbouring runs of
a line. A thread keeps the inputs under a few runs in registers, and applies one filter after another to them.
"""

import math
from typing import Any, NamedTuple

from tuner.devices.roofline import peak_tflops
from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.cuda.lib.epilogue import Epilogue
from tuner.kernels.cuda.lib.launch import launch
from tuner.kernels.cuda.lib.vectors import Pointer, Vectors, fetch_bias, store_run, widest_vector
from tuner.kernels.family import Family, Footprint, Knobs, Plan, Planner, ceil_div, oversized
from tuner.kernels.program import Array, Expr, Program, every, minimum, within
from tuner.ops.conv1d import Conv1d
from warmtune._runtime.device import Device
from warmtune._runtime.dtypes import size_in_bytes

_KNOBS = {"vector": (1, 2, 4, 8), "thread_w": (1, 2, 4, 8), "tile_n": (1, 8, 32, 128), "threads": (128, 256)}
_MAX_REGISTERS = 200
_MAX_UNROLLED_PRODUCTS = 1024


class StaticParams(NamedTuple):
    dtype: str
    out_dtype: str
    epilogue: tuple[str, ...]
    kernel: int
    stride: int
    dilation: int
    vector: int
    """The outputs in a run."""
    in_vector: int
    """The inputs in one load."""
    skew: int
    """How far into an aligned load the first input of a run lies."""
    runs: int
    threads: int

    def place(self, output: int, tap: int) -> tuple[int, int]:
        """The load that holds an output's input under a tap, counted from the run's first, and its place in it."""
        return divmod(self.skew + output * self.stride + tap * self.dilation, self.in_vector)

    @property
    def loads(self) -> list[int]:
        return sorted({self.place(output, tap)[0] for output in range(self.vector) for tap in range(self.kernel)})

    @property
    def registers(self) -> int:
        return 24 + self.kernel + self.vector + self.runs * len(self.loads) * self.in_vector


def _planner(conv: Conv1d, device: Device) -> Planner | None:
    if conv.channels_last or conv.groups != conv.in_channels:
        return None
    window, (out_length,), multiplier = (*conv.kernel, *conv.stride, *conv.dilation), conv.out_size, conv.gemm.n
    widest = widest_vector(out_length, conv.out_dtype)

    def plan(knobs: Knobs) -> Plan | None:
        vector, runs, threads = knobs["vector"], knobs["thread_w"], knobs["threads"]
        if not widest // 2 <= vector <= widest or runs * vector * conv.kernel[0] > _MAX_UNROLLED_PRODUCTS:
            return None
        if runs > out_length // vector or oversized(knobs["tile_n"], multiplier, _KNOBS["tile_n"]):
            return None
        in_vector = widest_vector(math.gcd(conv.length, vector * conv.stride[0]), conv.dtype)
        layout = (vector, in_vector, -conv.padding[0] % in_vector, runs, threads)
        static = StaticParams(conv.dtype, conv.out_dtype, conv.epilogue, *window, *layout)
        if (registers := static.registers) > _MAX_REGISTERS:
            return None
        filters, across = min(knobs["tile_n"], multiplier), ceil_div(out_length // vector, runs)
        tasks = conv.batch * conv.groups * ceil_div(multiplier, filters) * across
        inputs = tasks * runs * len(static.loads) * in_vector
        footprint = Footprint(
            blocks=ceil_div(tasks, threads),
            threads=threads,
            registers=registers,
            shared_bytes=0,
            steps=filters,
            flops=2.0 * tasks * filters * runs * vector * static.kernel,
            loaded_bytes=inputs * size_in_bytes(conv.dtype),
            peak_share=device.peak_float32_tflops / (peak_tflops(device, conv) or 1),
            duplication=max(1, inputs / conv.inputs[0].size),
        )
        sizes = {"images": conv.batch, "channels": conv.groups, "multiplier": multiplier, "filters": filters}
        sizes |= {"length": conv.length, "out_length": out_length, "pad": conv.padding[0], "across": across}
        return Plan(static, sizes | {"tasks": tasks}, footprint)

    return plan


def _fetch_inputs(p: Program, static: StaticParams, s: Any, line: Pointer, first: Expr) -> Array:
    """The inputs under each of the thread's runs, of which the first starts at output `first`."""
    loads = static.loads
    inputs = Vectors(p, static.dtype, static.in_vector, static.runs * len(loads), "inputs")
    with p.unrolled(static.runs) as run:
        start = p.let((first + run * s.across * static.vector) * static.stride - s.pad - static.skew, "start")
        for slot, load in enumerate(loads):
            shift = load * static.in_vector
            inputs.load(run * len(loads) + slot, line + start + shift, within(start + shift, s.length))
    return inputs.widened()


def _filter_run(p: Program, static: StaticParams, inputs: Array, weights: Array, run: Expr) -> Array:
    slots = {load: slot for slot, load in enumerate(static.loads)}
    sums = p.filled(ptx.sum_dtype(static.dtype), static.vector, "sums")
    for tap in range(static.kernel):
        for output in range(static.vector):
            load, place = static.place(output, tap)
            value = inputs[(run * len(slots) + slots[load]) * static.in_vector + place]
            sums[output] = sums[output] + value * weights[tap]
    return sums


def _emit(p: Program, static: StaticParams, s: Any) -> None:
    data, filters, epilogue = p.tensor("a"), p.tensor("b"), Epilogue(p, static.epilogue, static.out_dtype)
    by_across, by_channels = Divisor(p, s.across), Divisor(p, s.channels)
    by_slabs = Divisor(p, ceil_div(s.multiplier, s.filters))
    resident = max(1, min(1024, 65536 // static.registers) // static.threads)
    with launch(p, ceil_div(s.tasks, static.threads), static.threads, resident=resident) as at:
        task = p.let(at.block * static.threads + at.thread, "task")
        rest, place = by_across.divmod(minimum(task, s.tasks - 1))
        line, slab = by_slabs.divmod(p.opaque(rest))
        line, first = p.opaque(line, "line"), p.opaque(place * static.vector, "first")
        _, group = by_channels.divmod(line)
        inputs = _fetch_inputs(p, static, s, Pointer(p, data, line * s.length), first)
        with p.loop(s.filters, "turn") as turn:
            which = p.let(slab * s.filters + turn, "which")
            channel = p.let(group * s.multiplier + minimum(which, s.multiplier - 1), "channel")
            packed = Vectors(p, static.dtype, 1, static.kernel, "weights")
            source = Pointer(p, filters, channel * static.kernel)
            with p.unrolled(static.kernel) as tap:
                packed.load(tap, source + tap)
            bias, weights = fetch_bias(p, epilogue, channel), packed.widened()
            target = p.let((line * s.multiplier + which) * s.out_length + first, "target")
            with p.unrolled(static.runs) as run:
                sums, offset = _filter_run(p, static, inputs, weights, run), run * s.across * static.vector
                exists = every(task < s.tasks, which < s.multiplier, first + offset < s.out_length)
                store_run(p, epilogue, sums.run(0, static.vector), target, offset, bias, exists)


FAMILY = Family("lines", 1, (Conv1d,), _KNOBS, _planner, _emit)
