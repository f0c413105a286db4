"""Depthwise convolution plane by plane: for NCHW, and for filters too large for a thread's registers.

A block widens a tile of a few planes, with its halo, into shared memory beside their filters. A thread owns four
columns of a few output rows, and adds each input row that it reads to all of those rows that it touches.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tuner.devices.roofline import peak_tflops
from tuner.kernels.cuda.conv.images import Grid, Images, balanced, image_sizes
from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.cuda.lib.epilogue import Epilogue
from tuner.kernels.cuda.lib.launch import Position, launch
from tuner.kernels.cuda.lib.vectors import Pointer, Vectors, fetch_bias, store_run
from tuner.kernels.family import Family, Footprint, Knobs, Plan, Planner, ceil_div, oversized, round_up
from tuner.kernels.program import Array, Expr, Program, every, minimum, select, within
from tuner.ops.conv2d import Conv2d
from warmtune._runtime.device import Device
from warmtune._runtime.dtypes import size_in_bytes

_KNOBS = {"thread_h": (1, 2, 4, 7), "tile_w": (32, 64, 128), "threads": (64, 128, 256)}
_RUN = 4
_LOADS_IN_FLIGHT = 8
_MAX_ROW_REGISTERS = 160
_MAX_UNROLLED_PRODUCTS = 1000
_FEWEST_NHWC_TAPS = 64
_SHARED_GRANULE = 4096


class StaticParams(NamedTuple):
    dtype: str
    out_dtype: str
    layout: str
    epilogue: tuple[str, ...]
    kernel: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    vector: int
    """How many outputs one store writes."""
    direct: bool
    """Whether elements need no widening, and so are copied to shared memory asynchronously."""
    thread_h: int = 1
    threads: int = 0
    shared_bytes: int = 0

    def halo(self, axis: int, outputs: Expr) -> Expr:
        """How many inputs lie under this many outputs. Along a row, it is rounded up to whole 16-byte reads."""
        extent = (outputs - 1) * self.stride[axis] + (self.kernel[axis] - 1) * self.dilation[axis] + 1
        return round_up(extent, 4) if axis else extent

    @property
    def filter_pitch(self) -> int:
        return round_up(self.kernel[1], 4)


def _planner(conv: Conv2d, device: Device) -> Planner | None:
    if not 1 < conv.groups == conv.in_channels:
        return None
    vector = math.gcd(conv.out_width, _RUN) if conv.layout == "NCHW" else 1
    window, direct = (conv.kernel, conv.stride, conv.dilation), conv.dtype == "float32" and device.sm >= 80
    bare = StaticParams(conv.dtype, conv.out_dtype, conv.layout, conv.epilogue, *window, vector, direct)
    row_registers = bare.halo(1, _RUN) + bare.filter_pitch
    if row_registers > _MAX_ROW_REGISTERS or (conv.layout == "NHWC" and conv.gemm.k < _FEWEST_NHWC_TAPS):
        return None
    all_planes = conv.batch * conv.out_channels

    def plan(knobs: Knobs) -> Plan | None:
        if oversized(knobs["thread_h"], conv.out_height, _KNOBS["thread_h"]):
            return None
        if oversized(knobs["tile_w"], conv.out_width, _KNOBS["tile_w"]):
            return None
        thread_h, threads = knobs["thread_h"], knobs["threads"]
        across = balanced(ceil_div(conv.out_width, _RUN), knobs["tile_w"] // _RUN)
        down = balanced(ceil_div(conv.out_height, thread_h), threads // across)
        planes = min(threads // (across * down), all_planes)
        halo = bare.halo(0, down * thread_h) * bare.halo(1, across * _RUN)
        loaded = planes * (halo + conv.kernel[0] * bare.filter_pitch)
        static = bare._replace(thread_h=thread_h, threads=threads, shared_bytes=round_up(4 * loaded, _SHARED_GRANULE))
        if static.shared_bytes > device.shared_bytes // 2:
            return None
        tiles = ceil_div(conv.out_height, down * thread_h) * ceil_div(conv.out_width, across * _RUN)
        blocks = tiles * ceil_div(all_planes, planes)
        footprint = Footprint(
            blocks=blocks,
            threads=threads,
            registers=32 + row_registers + _RUN * thread_h,
            shared_bytes=static.shared_bytes,
            steps=static.halo(0, thread_h),
            flops=2.0 * blocks * threads * thread_h * _RUN * conv.gemm.k,
            loaded_bytes=blocks * loaded * size_in_bytes(conv.dtype),
            peak_share=device.peak_float32_tflops / (peak_tflops(device, conv) or 1),
            duplication=max(1, tiles * halo / (conv.height * conv.width)),
        )
        sizes = {"multiplier": conv.gemm.n, "across": across, "down": down, "planes": planes}
        return Plan(static, image_sizes(conv) | sizes, footprint)

    return plan


def _stage(
    p: Program,
    static: StaticParams,
    at: Position,
    tensor: Array,
    shared: Expr,
    count: Expr,
    locate: Callable[[Expr], Any],
) -> None:
    """Fill `count` words of shared memory. `locate` gives whether a word has an element, and its index."""
    batch = _LOADS_IN_FLIGHT * static.threads
    with p.loop(ceil_div(count, batch), "turn") as turn:
        first = p.let(turn * batch + at.thread, "first")
        elements = Vectors(p, static.dtype, 1, _LOADS_IN_FLIGHT, "elements")
        with p.unrolled(_LOADS_IN_FLIGHT) as slot, p.when(first + slot * static.threads < count):
            word = first + slot * static.threads
            exists, index = locate(word)
            if static.direct:
                ptx.copy_async(p, shared + 4 * word, tensor.address(select(exists, index, 0)), 4, exists)
            else:
                elements.load(slot, Pointer(p, tensor, index), exists)
        if not static.direct:
            values = elements.widened()
            with p.unrolled(_LOADS_IN_FLIGHT) as slot:
                word = first + slot * static.threads
                ptx.store_shared(p, shared + 4 * word, [values[slot]], word < count)
    if static.direct:
        ptx.commit_copies(p)


def _convolve(p: Program, static: StaticParams, window: Expr, pitch: Expr, weights: Expr) -> Array:
    """The thread's sums, given the shared addresses of its first input and of its filter."""

    def read(address: Expr, count: int) -> Array:
        values = p.array(sums.dtype, count, "row")
        with p.unrolled(count // 4) as quad:
            ptx.load_shared(p, values.run(4 * quad, 4), address + 16 * quad)
        return values

    sums = p.filled(ptx.sum_dtype(static.dtype), static.thread_h * _RUN, "sums")
    small = static.thread_h * _RUN * static.kernel[0] * static.kernel[1] <= _MAX_UNROLLED_PRODUCTS
    with (p.unrolled if small else p.loop)(static.halo(0, static.thread_h)) as row:
        pixels = read(window + row * pitch * 4, static.halo(1, _RUN))
        with p.unrolled(static.thread_h) as y:
            below = p.let(row - y * static.stride[0], "below")
            with p.when(every(within(below, static.halo(0, 1)), below % static.dilation[0] == 0)):
                taps = read(weights + below // static.dilation[0] * static.filter_pitch * 4, static.filter_pitch)
                with p.unrolled(static.kernel[1]) as tap, p.unrolled(_RUN) as x:
                    pixel = pixels[x * static.stride[1] + tap * static.dilation[1]]
                    sums[y * _RUN + x] = sums[y * _RUN + x] + pixel * taps[tap]
    return sums


def _emit(p: Program, static: StaticParams, s: Any) -> None:
    data, filters, epilogue = p.tensor("a"), p.tensor("b"), Epilogue(p, static.epilogue, static.out_dtype)
    inputs, outputs = Images.inputs(static.layout, s), Images.outputs(static.layout, s)
    all_planes, tile_h, tile_w = s.images * s.out_channels, s.down * static.thread_h, s.across * _RUN
    grid, by_channels, by_multiplier = Grid(p, s, tile_h, tile_w), Divisor(p, s.out_channels), Divisor(p, s.multiplier)
    rows, pitch = Divisor(p, static.halo(0, tile_h)), Divisor(p, static.halo(1, tile_w))
    across, down, filter_words = Divisor(p, s.across), Divisor(p, s.down), static.kernel[0] * static.filter_pitch
    with launch(p, ceil_div(all_planes, s.planes) * grid.per_image, static.threads, static.shared_bytes) as at:
        stack, out_y, out_x = grid.locate(at.block)
        first = p.let(stack * s.planes, "first")
        planes = p.let(minimum(s.planes, all_planes - first), "planes")
        top, left = p.let(out_y * static.stride[0] - s.pad_top), p.let(out_x * static.stride[1] - s.pad_left)

        def locate_pixel(word: Expr) -> tuple[Expr, Expr]:
            line, x = pitch.divmod(word)
            plane, y = rows.divmod(line)
            source = by_multiplier.divmod(first + plane)[0]
            image, channel = (0, source) if static.layout == "NCHW" else p.divmod(source, s.in_channels)
            exists = every(within(top + y, s.height), within(left + x, s.width))
            return p.let(exists, "exists"), inputs.index(image, channel, top + y, left + x)

        def locate_tap(word: Expr) -> tuple[Expr, Expr]:
            line, x = p.divmod(word, static.filter_pitch)
            plane, y = p.divmod(line, static.kernel[0])
            return x < static.kernel[1], (by_channels.divmod(first + plane)[1] * static.kernel[0] + y) * static.kernel[
                1
            ] + x

        pixels = p.let(at.shared + 4 * s.planes * filter_words, "pixels")
        _stage(p, static, at, data, pixels, planes * rows.size * pitch.size, locate_pixel)
        _stage(p, static, at, filters, at.shared, planes * filter_words, locate_tap)
        line, column = across.divmod(at.thread)
        plane, row = down.divmod(line)
        image, channel = by_channels.divmod(first + plane)
        bias = fetch_bias(p, epilogue, channel)
        if static.direct:
            ptx.await_copies(p, 0)
        ptx.sync_block(p)
        with p.when(plane < planes):
            y, x = p.let(row * static.thread_h, "y"), p.let(column * _RUN, "x")
            window = p.let(
                pixels + 4 * ((plane * rows.size + y * static.stride[0]) * pitch.size + x * static.stride[1])
            )
            sums = _convolve(p, static, window, pitch.size, p.let(at.shared + 4 * plane * filter_words))
            target = p.let(outputs.index(image, channel, out_y + y, out_x + x), "target")
            with p.unrolled(static.thread_h) as i, p.unrolled(_RUN // static.vector) as run:
                j = run * static.vector
                exists = every(out_y + y + i < s.out_height, out_x + x + j < s.out_width)
                offset = i * outputs.row_step + j * outputs.pixel_step
                store_run(p, epilogue, sums.run(i * _RUN + j, static.vector), target, offset, bias, exists)


FAMILY = Family("depthwise_planes", 1, (Conv2d,), _KNOBS, _planner, _emit)
