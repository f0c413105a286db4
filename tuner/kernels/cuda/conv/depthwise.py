"""Depthwise convolution with channels last, from global memory straight to registers.

A thread owns a vector of channels and a small tile of outputs, and keeps those channels' filters in registers. It walks
down the input rows of its tile, a few loads ahead, and adds each row to every output that it touches. In three
dimensions a tile lies in one slice of the output, and each of its input rows is read from every slice under the filter.
"""

import math
from typing import Any, NamedTuple

from tuner.devices.roofline import peak_tflops
from tuner.kernels.cuda.conv.images import Images, image_sizes
from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.cuda.lib.epilogue import Epilogue
from tuner.kernels.cuda.lib.launch import Position, admit_next_kernel, await_previous_kernel, launch
from tuner.kernels.cuda.lib.vectors import Pointer, Vectors, fetch_bias, store_run, widest_vector, words_in
from tuner.kernels.family import Family, Footprint, Knobs, Plan, Planner, ceil_div, oversized, round_up
from tuner.kernels.program import Array, Expr, Program, every, minimum, select, within
from tuner.ops.conv2d import Conv2d
from tuner.ops.conv3d import Conv3d
from warmtune._runtime.device import Device
from warmtune._runtime.dtypes import size_in_bytes

_KNOBS = {
    "vector": (1, 2, 4),
    "thread_h": (1, 2, 4, 7),
    "thread_w": (1, 2, 4, 7),
    "stages": (2, 4),
    "shared_weights": (0, 1),
}
_THREADS = 128
_MAX_UNROLLED_PRODUCTS = 2800
_MAX_REGISTERS = 240
_FEWEST_STAGED_TAPS = 16
_MIDDLING_TILE = 8


class StaticParams(NamedTuple):
    dtype: str
    out_dtype: str
    epilogue: tuple[str, ...]
    kernel: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    vector: int
    tile: tuple[int, int]
    stages: int
    """How many input rows are being loaded at a time."""
    staged: int
    """How many threads' filters pass through shared memory; 0 if each thread reads its own."""
    deep: tuple[int, int, int] | None
    """The kernel, stride and dilation along the depth of a 3-D convolution."""

    @property
    def slices(self) -> int:
        return self.deep[0] if self.deep else 1

    @property
    def taps(self) -> int:
        return self.slices * self.kernel[0] * self.kernel[1]

    @property
    def vector_bytes(self) -> int:
        return self.vector * size_in_bytes(self.dtype)

    @property
    def shared_bytes(self) -> int:
        return self.staged * self.taps * self.vector_bytes

    def reach(self, axis: int) -> list[int]:
        """The input rows or columns that a tile reads, counted from its first."""
        outputs, taps = range(self.tile[axis]), range(self.kernel[axis])
        return sorted({out * self.stride[axis] + tap * self.dilation[axis] for out in outputs for tap in taps})

    @property
    def registers(self) -> int:
        open_rows = min(self.tile[0], (self.kernel[0] - 1) * self.dilation[0] // self.stride[0] + 1)
        columns = len(self.reach(1))
        widened = self.taps + open_rows * self.tile[1] + 3
        return 16 + widened * self.vector + self.stages * columns * words_in(self.vector, self.dtype)


def _planner(whole: Conv2d | Conv3d, device: Device) -> Planner | None:
    if not whole.channels_last or not 1 < whole.groups == whole.in_channels:
        return None
    if isinstance(whole, Conv3d):
        conv, deep = whole.slice_by_slice, (whole.kernel[0], whole.stride[0], whole.dilation[0])
        depth_sizes = {"slices": whole.depth, "out_slices": whole.out_size[0], "pad_front": whole.padding[0]}
    else:
        conv, deep, depth_sizes = whole, None, {}
    item, taps = size_in_bytes(conv.dtype), whole.gemm.k
    widest = widest_vector(conv.groups, conv.dtype) if conv.gemm.n == 1 else 1
    vectors = [v for v in _KNOBS["vector"] if v <= widest and (v == 1 or v * item >= 4) and v * taps <= 170]
    vectors = [v for v in vectors if v * item >= 4] or vectors
    extents = {"thread_h": conv.out_height, "thread_w": conv.out_width}
    sizes = image_sizes(conv) | {"multiplier": conv.gemm.n} | depth_sizes
    largest_tile = math.prod(min(extent, _KNOBS[name][-1]) for name, extent in extents.items())

    def plan(knobs: Knobs) -> Plan | None:
        vector, tile = knobs["vector"], (knobs["thread_h"], knobs["thread_w"])
        if vector not in vectors or tile[0] * tile[1] * vector * taps > _MAX_UNROLLED_PRODUCTS:
            return None
        if any(oversized(knobs[name], extent, _KNOBS[name]) for name, extent in extents.items()):
            return None
        window = conv.kernel, conv.stride, conv.dilation
        staged = knobs["shared_weights"] * min(_THREADS, round_up(conv.out_channels // vector, _THREADS // 2))
        static = StaticParams(
            conv.dtype, conv.out_dtype, conv.epilogue, *window, vector, tile, knobs["stages"], staged, deep
        )
        if static.registers > _MAX_REGISTERS or static.shared_bytes > device.shared_bytes // 2:
            return None
        if staged and (taps < _FEWEST_STAGED_TAPS or static.vector_bytes < 4 or device.sm < 80):
            return None
        tiles = conv.batch * ceil_div(conv.out_height, tile[0]) * ceil_div(conv.out_width, tile[1])
        blocks, outputs = ceil_div(tiles * conv.out_channels // vector, _THREADS), tile[0] * tile[1]
        # Small tiles reload too much once the device is full, and large ones leave it empty.
        if blocks > 16 * device.cores and outputs < min(_MIDDLING_TILE, largest_tile):
            return None
        if blocks < device.cores // 2 and outputs > _MIDDLING_TILE:
            return None
        pixels = static.slices * len(static.reach(0)) * len(static.reach(1))
        footprint = Footprint(
            blocks=blocks,
            threads=_THREADS,
            registers=static.registers,
            shared_bytes=static.shared_bytes,
            steps=static.slices * len(static.reach(0)),
            flops=2.0 * tiles * tile[0] * tile[1] * conv.out_channels * taps,
            loaded_bytes=tiles * conv.out_channels * (pixels + taps) * item,
            peak_share=device.peak_float32_tflops / (peak_tflops(device, conv) or 1),
            duplication=max(1, tiles * pixels / (conv.batch * conv.height * conv.width)),
        )
        return Plan(static, sizes, footprint)

    return plan if vectors else None


def _add_row(p: Program, static: StaticParams, sums: Array, pixels: Array, weights: Array, filter_row: int) -> None:
    """Add one input row, under one row of the filter, to a row of sums."""
    kernel_w, places = static.kernel[1], {column: at for at, column in enumerate(static.reach(1))}

    def add(x: Expr, tap_x: Expr, place: Expr) -> None:
        with p.unrolled(static.vector) as lane:
            weight = weights[(lane * (static.taps // kernel_w) + filter_row) * kernel_w + tap_x]
            sums[x * static.vector + lane] = (
                sums[x * static.vector + lane] + pixels[place * static.vector + lane] * weight
            )

    if max(places) < len(places):  # no column is skipped, so loops will do, and they are quicker to write
        with p.unrolled(kernel_w) as tap_x, p.unrolled(static.tile[1]) as x:
            add(x, tap_x, x * static.stride[1] + tap_x * static.dilation[1])
        return
    for tap_x in range(kernel_w):
        for x in range(static.tile[1]):
            add(x, tap_x, places[x * static.stride[1] + tap_x * static.dilation[1]])


def _fetch_filters(
    p: Program, static: StaticParams, filters: Array, at: Position, place: Expr, places: Divisor
) -> Vectors:
    """A thread's filters lie one after another, so a warp that reads them directly touches a line for each lane."""
    packed = Vectors(p, static.dtype, static.vector, static.taps, "filters")
    if not static.staged:
        source = Pointer(p, filters, place * static.vector * static.taps)
        with p.unrolled(static.taps) as slot:
            packed.load(slot, source + slot * static.vector)
        return packed
    _, first = places.divmod(at.block * _THREADS)
    count, total = p.let(minimum(places.size, _THREADS) * static.taps), places.size * static.taps
    with p.loop((count + _THREADS - 1) // _THREADS, rolled=False) as turn:
        slot = p.let(turn * _THREADS + at.thread, "slot")
        index = p.let(first * static.taps + slot)
        with p.when(slot < count):
            address = filters.address(select(index < total, index, index - total) * static.vector)
            ptx.copy_async(p, at.shared + slot * static.vector_bytes, address, static.vector_bytes)
    ptx.commit_copies(p)
    ptx.await_copies(p, 0)
    ptx.sync_block(p)
    own = p.let(at.shared + (place - first + select(place < first, places.size, 0)) * static.taps * static.vector_bytes)
    with p.unrolled(static.taps) as slot:
        packed.load_shared(slot, own + slot * static.vector_bytes)
    return packed


def _emit(p: Program, static: StaticParams, s: Any) -> None:
    data, filters, epilogue = p.tensor("a"), p.tensor("b"), Epilogue(p, static.epilogue, static.out_dtype)
    inputs, outputs = Images.inputs("NHWC", s), Images.outputs("NHWC", s)
    vector, (tile_h, tile_w), columns = static.vector, static.tile, static.reach(1)
    rows = [(row, tap_z) for row in static.reach(0) for tap_z in range(static.slices)]
    by_slices = Divisor(p, s.out_slices if static.deep else 1)
    places, by_multiplier = Divisor(p, s.out_channels // vector), Divisor(p, s.multiplier if vector == 1 else 1)
    across, down = Divisor(p, ceil_div(s.out_width, tile_w)), Divisor(p, ceil_div(s.out_height, tile_h))
    count = p.let(s.images * down.size * across.size * places.size, "count")
    resident = min(1024, 65536 // static.registers) // _THREADS
    with launch(
        p, ceil_div(count, _THREADS), _THREADS, static.shared_bytes, resident=resident, await_previous=False
    ) as at:
        task = p.let(at.block * _THREADS + at.thread, "task")
        tile, place = places.divmod(minimum(task, count - 1))
        tile, tile_x = across.divmod(tile)
        image, tile_y = down.divmod(tile)
        channel, out_y, out_x = p.let(place * vector, "channel"), tile_y * tile_h, tile_x * tile_w
        top, left = p.let(out_y * static.stride[0] - s.pad_top), p.let(out_x * static.stride[1] - s.pad_left)
        source_image, fronts = image, [True]
        if static.deep:
            volume, out_z = by_slices.divmod(p.opaque(image))
            front = p.let(out_z * static.deep[1] - s.pad_front, "front")
            source_image = volume * s.slices + front
            fronts = [within(front + tap_z * static.deep[2], s.slices) for tap_z in range(static.slices)]
        source = Pointer(p, data, inputs.index(source_image, by_multiplier.divmod(channel)[0], top, left))
        target = p.let(outputs.index(image, channel, out_y, out_x), "target")
        inside = [p.let(within(left + column, s.width), "inside") for column in columns]

        def fetch(row: int, tap_z: int) -> Vectors:
            pixels = Vectors(p, static.dtype, vector, len(columns), "pixels")
            exists = p.let(every(fronts[tap_z], within(top + row, s.height)), "exists")
            start = source + (row + (tap_z * static.deep[2] * s.height if static.deep else 0)) * inputs.row_step
            for slot, column in enumerate(columns):
                pixels.load(slot, start + column * inputs.pixel_step, every(exists, inside[slot]))
            return pixels

        def store(y: int, sums: Array) -> None:
            with p.unrolled(tile_w) as x:
                exists = every(task < count, out_y + y < s.out_height, out_x + x < s.out_width)
                offset = y * outputs.row_step + x * outputs.pixel_step
                store_run(p, epilogue, sums.run(x * vector, vector), target, offset, bias, exists)

        await_previous_kernel(p)
        admit_next_kernel(p)
        flying = [fetch(*row) for row in rows[: static.stages]]
        bias = fetch_bias(p, epilogue, channel, vector)
        weights = _fetch_filters(p, static, filters, at, place, places).widened()
        sums = [p.filled(ptx.sum_dtype(static.dtype), tile_w * vector, "sums") for _ in range(tile_h)]
        for turn, (row, tap_z) in enumerate(rows):
            pixels = flying.pop(0).widened()
            for y in range(tile_h):
                tap_y, between = divmod(row - y * static.stride[0], static.dilation[0])
                if 0 <= tap_y < static.kernel[0] and not between:
                    _add_row(p, static, sums[y], pixels, weights, tap_z * static.kernel[0] + tap_y)
                    if (tap_z, tap_y) == (static.slices - 1, static.kernel[0] - 1):
                        store(y, sums[y])
            flying += [fetch(*ahead) for ahead in rows[turn + static.stages : turn + static.stages + 1]]


FAMILY = Family("depthwise", 1, (Conv2d, Conv3d), _KNOBS, _planner, _emit)
