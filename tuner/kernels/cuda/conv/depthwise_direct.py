"""Depthwise convolution with a plain loop over the taps, in any layout and with any number of axes.

It serves what the other depthwise families do not: transposed convolutions, channels-first volumes and very long
filters. A thread owns a few outputs of one line and one phase, which share each weight, and reads its inputs through
L1. Neighbouring threads write neighbours in memory.
"""

import math
from contextlib import ExitStack
from typing import Any, NamedTuple

from tuner.devices.roofline import peak_tflops
from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.cuda.lib.epilogue import Epilogue
from tuner.kernels.cuda.lib.launch import launch
from tuner.kernels.cuda.lib.vectors import Pointer, Vectors, fetch_bias, store_run, widest_vector
from tuner.kernels.family import Family, Footprint, Knobs, Plan, Planner, ceil_div, oversized
from tuner.kernels.program import Array, Expr, Program, every, within
from tuner.kernels.windows import Phase, Phases, axes_of, flatten, read_axes, read_interleavings, window_sizes
from tuner.ops.conv1d import Conv1d
from tuner.ops.conv3d import Conv3d
from tuner.ops.conv_transpose1d import ConvTranspose1d
from tuner.ops.conv_transpose2d import ConvTranspose2d
from tuner.ops.lib.convolution import Convolution
from tuner.ops.lib.transposed import TransposedConvolution
from warmtune._runtime.device import Device
from warmtune._runtime.dtypes import size_in_bytes

_KNOBS = {"vector": (1, 2, 4, 8), "thread_w": (1, 2, 4, 8)}
_THREADS = 128
_MAX_TASKS = 2**31 - _THREADS


class StaticParams(NamedTuple):
    dtype: str
    out_dtype: str
    epilogue: tuple[str, ...]
    rank: int
    channels_last: bool
    transposed: bool
    vector: int
    """The channels of a thread."""
    thread_w: int


def _planner(conv: Convolution, device: Device) -> Planner | None:
    if not 1 < conv.groups == conv.in_channels:
        return None
    *outer, line = (axis.outputs for axis in axes_of(conv))
    widest = widest_vector(conv.groups, conv.dtype) if conv.channels_last and conv.gemm.n == 1 else 1
    fixed = (conv.dtype, conv.out_dtype, conv.epilogue, conv.rank, conv.channels_last)
    sizes = window_sizes(conv) | {"groups": conv.groups, "multiplier": conv.gemm.n}

    def plan(knobs: Knobs) -> Plan | None:
        vector, thread_w = knobs["vector"], knobs["thread_w"]
        if (
            widest % vector
            or widest_vector(vector, conv.dtype) != vector
            or oversized(thread_w, line, _KNOBS["thread_w"])
        ):
            return None
        tasks = conv.batch * conv.gemm.batch * conv.gemm.n // vector * math.prod(outer) * ceil_div(line, thread_w)
        if tasks > _MAX_TASKS:
            return None
        terms = tasks * vector * conv.gemm.k
        footprint = Footprint(
            blocks=ceil_div(tasks, _THREADS),
            threads=_THREADS,
            registers=32 + 2 * vector * thread_w,
            shared_bytes=0,
            steps=conv.gemm.k,
            flops=2.0 * terms * thread_w,
            loaded_bytes=terms * (thread_w + 1) * size_in_bytes(conv.dtype),
            peak_share=device.peak_float32_tflops / (peak_tflops(device, conv) or 1) / 4,
            duplication=conv.gemm.k,
        )
        static = StaticParams(*fixed, isinstance(conv, TransposedConvolution), vector, thread_w)
        return Plan(static, sizes | {"tasks": tasks}, footprint)

    return plan


class _Task(NamedTuple):
    image: Expr
    channel: Expr
    phase: Phase | None
    outer: list[Expr]
    """The coordinates of the thread's line."""
    first: Expr
    gap: Expr
    """The thread's outputs along the line start at `first`, and are `gap` apart."""


class _Kernel:
    def __init__(self, p: Program, static: StaticParams, s: Any) -> None:
        self._p, self._static, self._s, self._axes = p, static, s, read_axes(s, static.rank)
        self._data, self._filters = p.tensor("a"), p.tensor("b")
        self._epilogue = Epilogue(p, static.epilogue, static.out_dtype)
        self._phases = Phases(p, self._axes, read_interleavings(s, static.rank)) if static.transposed else None
        self._by_channels = Divisor(p, s.groups * s.multiplier // static.vector)
        self._by_multiplier = Divisor(p, s.multiplier)
        self._by_across = Divisor(p, ceil_div(self._axes[-1].outputs, static.thread_w))
        self._by_outer = [Divisor(p, axis.outputs) for axis in self._axes[:-1]]

    def write(self) -> None:
        p, s = self._p, self._s
        with launch(p, ceil_div(s.tasks, _THREADS), _THREADS) as at:
            number = p.let(at.block * _THREADS + at.thread, "task")
            with p.when(number < s.tasks):
                task = self._locate(number)
                self._store(task, self._convolve(task))

    def _locate(self, number: Expr) -> _Task:
        p, static = self._p, self._static

        def take(divisor: Divisor) -> Expr:
            nonlocal number
            number, remainder = map(p.opaque, divisor.divmod(number))
            return remainder

        channel = take(self._by_channels) * static.vector if static.channels_last else None
        number, phase = self._phases.split(number) if self._phases else (number, None)
        place = take(self._by_across)
        outer = [take(divisor) for divisor in reversed(self._by_outer)][::-1]
        if channel is not None:  # A thread's outputs are neighbours, so its windows overlap in L1.
            return _Task(number, channel, phase, outer, place * static.thread_w, 1)
        channel = take(self._by_channels)
        return _Task(number, channel, phase, outer, place, self._by_across.size)

    def _index(self, image: Expr, channel: Expr, channels: Expr, pixel: Expr, pixels: Expr) -> Expr:
        if self._static.channels_last:
            return (image * pixels + pixel) * channels + channel
        return (image * channels + channel) * pixels + pixel

    def _convolve(self, task: _Task) -> Array:
        p, static, s, vector = self._p, self._static, self._s, self._static.vector
        axes = task.phase.axes if task.phase else self._axes
        sizes, kernel = [axis.size for axis in axes], [axis.kernel for axis in axes]
        group, which = self._by_multiplier.divmod(task.channel)
        sums = p.filled(ptx.sum_dtype(static.dtype), static.thread_w * vector, "sums")
        with ExitStack() as loops:
            taps = [loops.enter_context(p.loop(count, "tap", rolled=False)) for count in kernel]
            if self._phases and task.phase:
                count = self._phases.filter_taps
                start = self._index(group, which, s.multiplier, task.phase.filter_tap(taps), count)
            else:
                start, count = flatten(task.channel, taps, kernel), math.prod(kernel)
            filters, source = Vectors(p, static.dtype, 1, vector, "weights"), Pointer(p, self._filters, start)
            with p.unrolled(vector) as lane:
                filters.load(lane, source + lane * count)
            *outer, x = (
                p.let(at * axis.stride - axis.pad + tap * axis.dilation)
                for at, tap, axis in zip((*task.outer, task.first), taps, axes, strict=True)
            )
            inside = p.let(every(*map(within, outer, sizes)), "inside")
            pixel = flatten(0, (*outer, x), sizes)
            source = Pointer(p, self._data, self._index(task.image, group, s.groups, pixel, math.prod(sizes)))
            pixels = Vectors(p, static.dtype, vector, static.thread_w, "pixels")
            with p.unrolled(static.thread_w) as at:
                shift = at * task.gap * axes[-1].stride
                step = s.groups if static.channels_last else 1
                pixels.load(at, source + shift * step, every(inside, within(x + shift, sizes[-1])))
            weights, values = filters.widened(), pixels.widened()
            with p.unrolled(static.thread_w * vector) as at:
                sums[at] = sums[at] + values[at] * weights[at % vector]
        return sums

    def _store(self, task: _Task, sums: Array) -> None:
        p, s, vector = self._p, self._s, self._static.vector
        extents = task.phase.whole_size if task.phase else [axis.outputs for axis in self._axes]
        bias = fetch_bias(p, self._epilogue, task.channel, vector)
        with p.unrolled(self._static.thread_w) as at:
            place = (*task.outer, task.first + at * task.gap)
            exists, pixel = task.phase.output(0, place) if task.phase else (True, flatten(0, place, extents))
            index = self._index(task.image, task.channel, s.groups * s.multiplier, pixel, math.prod(extents))
            exists = every(exists, place[-1] < self._axes[-1].outputs)
            store_run(p, self._epilogue, sums.run(at * vector, vector), index, 0, bias, exists)


def _emit(p: Program, static: StaticParams, s: Any) -> None:
    _Kernel(p, static, s).write()


FAMILY = Family("depthwise_direct", 1, (Conv1d, Conv3d, ConvTranspose1d, ConvTranspose2d), _KNOBS, _planner, _emit)
