"""Channels-last convolution over at most four channels, such as a network's first layer, on tensor cores.

Such pixels are too narrow for wide loads, so a persistent block copies each patch of the image to shared memory once,
widening its pixels to four channels. One `mma` step then covers four filter taps: a lane's fragment is one whole pixel.
The weights stay in shared memory in the order of their fragments, with channels permuted so that each thread ends up
with neighbouring ones and stores them without a detour.

In three dimensions a tile lies in one slice of the output, and its patch has a slice for each tap along the depth.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.cuda.lib.epilogue import Epilogue
from tuner.kernels.cuda.lib.launch import Position, launch
from tuner.kernels.family import Family, Footprint, Knobs, Plan, Planner, ceil_div, oversized
from tuner.kernels.program import Array, Expr, Program, every, minimum, within
from tuner.kernels.windows import axes_of
from tuner.ops.conv1d import Conv1d
from tuner.ops.conv2d import Conv2d
from tuner.ops.conv3d import Conv3d
from tuner.ops.lib.convolution import Convolution
from warmtune._runtime.device import Device

_KNOBS = {"tile_m": (64, 128, 256, 512), "tile_n": (16, 32, 64), "warps": (4, 8), "resident": (1, 2, 3, 4)}
_TILE_WIDTH = 16
_PIXEL_BYTES = 8
_MAX_TAPS = {1: 256, 2: 128, 3: 384}
"""By the number of axes."""
_LOADS_IN_FLIGHT = 8


class StaticParams(NamedTuple):
    dtype: str
    epilogue: tuple[str, ...]
    channels: int
    rank: int
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    """Each along the depth, the height and the width."""
    tile_m: int
    tile_n: int
    warps: int
    resident: int

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def steps(self) -> int:
        return ceil_div(self.taps, 4)

    @property
    def tile(self) -> tuple[int, int]:
        return (1, self.tile_m) if self.rank == 1 else (self.tile_m // _TILE_WIDTH, _TILE_WIDTH)

    @property
    def patch(self) -> tuple[int, int]:
        sides = zip(self.tile, self.stride[1:], self.kernel[1:], self.dilation[1:], strict=True)
        height, width = ((side - 1) * stride + (taps - 1) * gap + 1 for side, stride, taps, gap in sides)
        return height, width

    @property
    def patch_pixels(self) -> int:
        return self.kernel[0] * math.prod(self.patch)

    @property
    def weight_bytes(self) -> int:
        return self.tile_n * self.steps * 4 * _PIXEL_BYTES

    @property
    def shared_bytes(self) -> int:
        return self.weight_bytes + self.patch_pixels * _PIXEL_BYTES


def _planner(conv: Convolution, device: Device) -> Planner | None:
    if device.sm < 80 or not conv.channels_last or "16" not in conv.dtype:
        return None
    if conv.in_channels > 4 or conv.groups > 1 or conv.out_channels % 8:
        return None
    if math.prod(conv.kernel) > _MAX_TAPS[conv.rank]:
        return None
    size, out_size, kernel, stride, padding, dilation = zip(*axes_of(conv, 3), strict=True)
    fixed = (conv.dtype, conv.epilogue, conv.in_channels, conv.rank, kernel, stride, dilation)
    sizes = {"height": size[1], "width": size[2], "out_height": out_size[1], "out_width": out_size[2]}
    sizes |= {"out_channels": conv.out_channels, "pad_h": padding[1], "pad_w": padding[2]}
    if conv.rank == 3:
        sizes |= {"slices": size[0], "out_slices": out_size[0], "pad_d": padding[0]}

    def plan(knobs: Knobs) -> Plan | None:
        static = StaticParams(*fixed, knobs["tile_m"], knobs["tile_n"], knobs["warps"], knobs["resident"])
        threads = 32 * static.warps
        registers = static.tile_m * static.tile_n // threads + 56
        if not 16 <= static.tile_m // static.warps <= 64 or oversized(
            static.tile_n, conv.out_channels, _KNOBS["tile_n"]
        ):
            return None
        if static.resident * threads * registers > 65536 or static.resident * static.shared_bytes > device.shared_bytes:
            return None
        tiles = conv.batch * out_size[0] * math.prod(map(ceil_div, out_size[1:], static.tile))
        columns = ceil_div(conv.out_channels, static.tile_n)
        walkers = min(tiles, max(1, device.cores * static.resident // columns))
        footprint = Footprint(
            blocks=tiles * columns,
            threads=threads,
            registers=registers,
            shared_bytes=static.shared_bytes,
            steps=static.steps,
            flops=32.0 * tiles * columns * static.tile_m * static.tile_n * static.steps,
            loaded_bytes=columns
            * (tiles * (static.shared_bytes - static.weight_bytes) + walkers * static.weight_bytes),
            peak_share=ptx.mma_peak_share(device.sm),
        )
        return Plan(static, sizes | {"tiles": tiles, "walkers": walkers}, footprint)

    return plan


class _Kernel:
    def __init__(self, p: Program, static: StaticParams, s: Any) -> None:
        self._p, self._static, self._s = p, static, s
        self._image, self._weights = p.tensor("a"), p.tensor("b")
        self._epilogue = Epilogue(p, static.epilogue, static.dtype)
        self._groups = static.tile_m // static.warps // 8  # a warp's groups of eight pixels
        self._run = static.tile_n // 8  # the neighbouring channels that one thread holds

    def write(self) -> None:
        p, static, s = self._p, self._static, self._s
        tile_height, tile_width = static.tile
        by_walkers = Divisor(p, s.walkers)
        by_across = Divisor(p, (s.out_width + tile_width - 1) // tile_width)
        by_down = Divisor(p, (s.out_height + tile_height - 1) // tile_height)
        if static.rank == 3:
            self._by_slices = Divisor(p, s.out_slices)
        blocks = s.walkers * ((s.out_channels + static.tile_n - 1) // static.tile_n)
        with launch(p, blocks, 32 * static.warps, static.shared_bytes, resident=static.resident) as at:
            column, first_tile = by_walkers.divmod(at.block)
            self._load_weights(at, column * static.tile_n)
            with p.loop(by_walkers.divmod(s.tiles - first_tile + s.walkers - 1)[0], "turn") as turn:
                rest, across = by_across.divmod(first_tile + turn * s.walkers)
                image, down = by_down.divmod(rest)
                top, left = p.let(down * tile_height, "top"), p.let(across * tile_width, "left")
                self._load_patch(at, image, top * static.stride[1] - s.pad_h, left * static.stride[2] - s.pad_w)
                ptx.sync_block(p)
                sums = self._multiply(at)
                ptx.sync_block(p)
                self._store(at, sums, image, top, left, column * static.tile_n)

    def _copy_pixels(
        self,
        thread: Expr,
        tensor: Array,
        count: int,
        source: Callable[[Expr], tuple[Expr, Expr]],
        put: Callable[..., None],
    ) -> None:
        """Read `count` pixels, several at a time, and hand each to `put` as two words."""
        p, static = self._p, self._static
        threads = 32 * static.warps
        turns = ceil_div(count, threads * _LOADS_IN_FLIGHT)
        batch = ceil_div(count, threads * turns)
        with p.loop(turns) as turn:
            held = p.filled("uint32", batch * 4, "held")
            with p.unrolled(batch) as at:
                pixel = p.let((turn * batch + at) * threads + thread, "pixel")
                exists, index = source(pixel)
                with p.when(every(pixel < count, exists)), p.unrolled(static.channels) as channel:
                    held[at * 4 + channel] = ptx.u32(tensor[index * static.channels + channel])
            with p.unrolled(batch) as at:
                pixel = p.let((turn * batch + at) * threads + thread, "pixel")
                with p.when(pixel < count):
                    put(pixel, [held[at * 4 + low] | held[at * 4 + low + 1] << 16 for low in (0, 2)])

    def _load_weights(self, at: Position, first_channel: Expr) -> None:
        p, static = self._p, self._static

        def source(pixel: Expr) -> tuple[Expr, Expr]:
            channel, tap = p.divmod(pixel, 4 * static.steps)
            channel += first_channel
            return every(tap < static.taps, channel < self._s.out_channels), channel * static.taps + tap

        def put(pixel: Expr, words: list[Expr]) -> None:
            channel, tap = p.divmod(pixel, 4 * static.steps)
            owner, place = p.divmod(channel, self._run)
            fragment = (tap // 4 * (self._run // 2) + place // 2) * 32 + owner * 4 + tap % 4
            for half, word in enumerate(words):
                ptx.store_shared(p, at.shared + fragment * 16 + place % 2 * 4 + half * 8, [word])

        self._copy_pixels(at.thread, self._weights, static.tile_n * 4 * static.steps, source, put)

    def _load_patch(self, at: Position, image: Expr, top: Expr, left: Expr) -> None:
        """In three dimensions, `image` counts the slices of the output."""
        p, static, s = self._p, self._static, self._s
        volume, out_z = self._by_slices.divmod(image) if static.rank == 3 else (image, 0)

        def source(pixel: Expr) -> tuple[Expr, Expr]:
            y, x = p.divmod(pixel, static.patch[1])
            in_volume, plane = True, image
            if static.rank == 3:
                tap_z, y = p.divmod(y, static.patch[0])
                z = out_z * static.stride[0] - s.pad_d + tap_z * static.dilation[0]
                in_volume, plane = within(z, s.slices), volume * s.slices + z
            y, x = y + top, x + left
            return every(in_volume, within(y, s.height), within(x, s.width)), (plane * s.height + y) * s.width + x

        def put(pixel: Expr, words: list[Expr]) -> None:
            ptx.store_shared(p, at.shared + static.weight_bytes + pixel * _PIXEL_BYTES, words)

        self._copy_pixels(at.thread, self._image, static.patch_pixels, source, put)

    def _place(self, thread: Expr, group: Expr, pixel: Expr) -> tuple[Expr, Expr]:
        """The y and x in the tile of one of a group's pixels."""
        if self._static.rank == 1:
            return 0, (thread // 32 * self._groups + group) * 8 + pixel
        return thread // 32 * (self._groups // 2) + group // 2, group % 2 * 8 + pixel

    def _multiply(self, at: Position) -> Array:
        p, static, lane, blocks = self._p, self._static, at.thread % 32, self._run // 2
        sums = p.filled("float32", self._groups * blocks * 4, "sums")
        weights, pixels = p.array("uint32", blocks * 4, "weights"), p.array("uint32", 2, "pixels")
        with p.unrolled(static.steps) as step:
            tap_y, tap_x = p.divmod(minimum(step * 4 + lane % 4, static.taps - 1), static.kernel[2])
            tap_z, tap_y = p.divmod(tap_y, static.kernel[1]) if static.rank == 3 else (0, tap_y)
            with p.unrolled(blocks) as block:
                ptx.load_shared(p, weights.run(block * 4, 4), at.shared + ((step * blocks + block) * 32 + lane) * 16)
            with p.unrolled(self._groups) as group:
                y, x = self._place(at.thread, group, lane // 4)
                y, x = (
                    y * static.stride[1] + tap_y * static.dilation[1] + tap_z * static.patch[0],
                    x * static.stride[2] + tap_x * static.dilation[2],
                )
                ptx.load_shared(
                    p, pixels.run(0, 2), at.shared + static.weight_bytes + (y * static.patch[1] + x) * _PIXEL_BYTES
                )
                with p.unrolled(blocks) as block:
                    ptx.mma(
                        p,
                        static.dtype,
                        sums.run((group * blocks + block) * 4, 4),
                        weights.run(block * 4, 4),
                        pixels.run(0, 2),
                    )
        return sums

    def _store(self, at: Position, sums: Array, image: Expr, top: Expr, left: Expr, first_channel: Expr) -> None:
        p, s, run = self._p, self._s, self._run
        channel = p.let(first_channel + at.thread % 32 // 4 * run, "channel")
        with p.unrolled(self._groups) as group, p.unrolled(2) as side:
            y, x = self._place(at.thread, group, at.thread % 4 * 2 + side)
            y, x = p.let(top + y, "y"), p.let(left + x, "x")
            with p.when(every(y < s.out_height, x < s.out_width, channel < s.out_channels)):
                values = p.array("float32", run, "values")
                with p.unrolled(run) as place:
                    values[place] = sums[(group * run + place) * 2 + side]
                index = ((image * s.out_height + y) * s.out_width + x) * s.out_channels + channel
                self._epilogue.store(values, run, index, channel)


def _emit(p: Program, static: StaticParams, s: Any) -> None:
    _Kernel(p, static, s).write()


FAMILY = Family("stem", 1, (Conv1d, Conv2d, Conv3d), _KNOBS, _planner, _emit)
