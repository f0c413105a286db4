"""Grouped convolution with few channels in a group, in NHWC and half types, on tensor cores.

A block loads a tile of the image with its halo once, for a slab of channels, and every filter tap reads it from shared
memory. A warp keeps the filters of 16 output channels in registers, as a block-diagonal matrix for each tap. Where the
tile is several times as wide as a small image, the block takes that many images, so the filters are loaded less often.
"""

from typing import Any, NamedTuple

from tuner.kernels.cuda.conv.images import Grid, Images, balanced, image_sizes
from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.cuda.lib.epilogue import Epilogue
from tuner.kernels.cuda.lib.launch import launch
from tuner.kernels.cuda.lib.vectors import Pointer, fetch_bias, store_run
from tuner.kernels.family import Family, Footprint, Knobs, Plan, Planner, ceil_div, oversized, round_up
from tuner.kernels.program import Array, Expr, Program, every, minimum, select, within
from tuner.ops.conv2d import Conv2d
from warmtune._runtime.device import Device

_KNOBS = {"tile_h": (4, 8, 16), "tile_w": (8, 16, 32, 64), "tile_n": (16, 32, 64, 128), "warps": (2, 4, 8)}
_MAX_WEIGHT_REGISTERS = 104
_SHARED_GRANULE = 4096
"""Shared memory is rounded up to this, so that similar shapes share a binary."""


class StaticParams(NamedTuple):
    dtype: str
    epilogue: tuple[str, ...]
    kernel: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    depth: int
    """The channels in a group."""
    slab: int
    threads: int
    shared_bytes: int
    images: int = 1
    """How many whole images a block takes, if more than one."""

    @property
    def pitch(self) -> int:
        """The bytes from one pixel to the next. The padding puts eight neighbours in different banks."""
        return 2 * self.slab + 16

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]

    @property
    def steps(self) -> int:
        """How many products, each 16 channels deep, one tap takes."""
        return ceil_div(self.depth, 16)

    @property
    def registers(self) -> int:
        return 4 * self.taps * self.steps + 44

    def halo(self, axis: int, outputs: Expr) -> Expr:
        return (outputs - 1) * self.stride[axis] + (self.kernel[axis] - 1) * self.dilation[axis] + 1


def _planner(conv: Conv2d, device: Device) -> Planner | None:
    if conv.layout != "NHWC" or conv.dtype not in ("float16", "bfloat16"):
        return None
    depth, channels = conv.gemm.n, conv.in_channels
    if device.sm < 80 or conv.groups == 1 or channels != conv.out_channels or depth not in (2, 4, 8, 16, 32):
        return None
    bare = StaticParams(conv.dtype, conv.epilogue, conv.kernel, conv.stride, conv.dilation, depth, 0, 0, 0)
    if channels % 16 or 4 * bare.taps * bare.steps > _MAX_WEIGHT_REGISTERS:
        return None
    extents = {"tile_h": conv.out_height, "tile_w": conv.out_width}
    covering = next((side for side in _KNOBS["tile_w"] if side >= conv.out_width), conv.out_width)

    def plan(knobs: Knobs) -> Plan | None:
        slab, warps = knobs["tile_n"], knobs["warps"]
        if channels % slab or not depth <= slab <= 16 * warps or (slab == 16 and channels % 32 == 0):
            return None
        if 16 * warps > 2 * slab:  # each warp that shares channels with another loads their filters again
            return None
        images = max(1, knobs["tile_w"] // covering)
        if oversized(knobs["tile_h"], conv.out_height, _KNOBS["tile_h"]):
            return None
        if images > 1 and (images > conv.batch or knobs["tile_h"] < conv.out_height):
            return None
        sizes = {name: balanced(extent, knobs[name]) for name, extent in extents.items()}
        static, (tile_h, tile_w) = bare._replace(slab=slab, threads=32 * warps, images=images), sizes.values()
        halo = static.halo(0, tile_h) * static.halo(1, tile_w)
        static = static._replace(shared_bytes=round_up(images * halo * static.pitch, _SHARED_GRANULE))
        if static.shared_bytes > device.shared_bytes // 2:
            return None
        tiles = conv.batch * ceil_div(conv.out_height, tile_h) * ceil_div(conv.out_width, tile_w)
        footprint = Footprint(
            blocks=ceil_div(tiles, images) * channels // slab,
            threads=static.threads,
            registers=static.registers,
            shared_bytes=static.shared_bytes,
            steps=images * ceil_div(tile_h * tile_w * slab, 256 * warps),
            flops=2.0 * tiles * round_up(tile_h * tile_w, 16) * channels * static.taps * 16 * static.steps,
            loaded_bytes=2 * tiles * channels * (halo + static.taps * depth / images),
            peak_share=ptx.mma_peak_share(device.sm),
            duplication=max(1, tiles * halo / (conv.batch * conv.height * conv.width)),
        )
        return Plan(static, image_sizes(conv) | sizes, footprint)

    return plan


def _load_halo(
    p: Program, static: StaticParams, data: Array, s: Any, at: Any, width: Divisor, corner: tuple[Expr, ...]
) -> None:
    inputs, (image, channel, top, left), chunks = Images.inputs("NHWC", s), corner, static.slab // 8
    first, chunk = p.divmod(at.thread, chunks)
    start = p.let(inputs.index(image, channel + chunk * 8, top, left), "start")
    pixels, gap = static.halo(0, s.tile_h) * width.size, static.threads // chunks
    with p.loop(ceil_div(pixels, gap), rolled=False) as turn:
        pixel = p.let(turn * gap + first, "pixel")
        y, x = width.divmod(pixel)
        exists = p.let(every(within(top + y, s.height), within(left + x, s.width)), "exists")
        source = data.address(select(exists, start + y * inputs.row_step + x * inputs.pixel_step, 0))
        with p.when(pixel < pixels):
            ptx.copy_async(p, at.shared + pixel * static.pitch + chunk * 16, source, 16, exists)
    ptx.commit_copies(p)


def _load_filters(p: Program, static: StaticParams, filters: Array, first: Expr, lane: Expr) -> Array:
    """Load the fragments of 16 channels from `first` on, in an order that leaves each lane four neighbouring sums."""
    words = p.filled("uint32", 4 * static.taps * static.steps, "filters")
    with p.unrolled(2) as half, p.unrolled(2 * static.steps) as eighth:
        column, k = p.let(lane // 8 * 4 + half * 2 + lane // 4 % 2), p.let(eighth * 8 + lane % 4 * 2)
        in_group = True if static.depth >= 16 else column // static.depth == k // static.depth
        source = Pointer(p, filters, (first + column) * static.taps * static.depth + k % static.depth)
        with p.unrolled(static.taps) as tap:
            word, address = words[(tap * 2 + half) * 2 * static.steps + eighth], (source + tap * static.depth).address
            ptx.predicated(p, "ld.global.b32", word, address, when=in_group, loads=True)
    return words


def _emit(p: Program, static: StaticParams, s: Any) -> None:
    data, filters, epilogue = p.tensor("a"), p.tensor("b"), Epilogue(p, static.epilogue, static.dtype)
    outputs, slabs, grid = (
        Images.outputs("NHWC", s),
        Divisor(p, s.in_channels // static.slab),
        Grid(p, s, s.tile_h, s.tile_w),
    )
    halo_width, tile_width = Divisor(p, static.halo(1, s.tile_w)), Divisor(p, s.tile_w)
    pixels, sharers = s.tile_h * s.tile_w, static.threads // (2 * static.slab)
    halo_bytes = static.halo(0, s.tile_h) * halo_width.size * static.pitch
    resident = max(1, min(1024, 65536 // static.registers) // static.threads)
    with launch(
        p, ceil_div(grid.count, static.images) * slabs.size, static.threads, static.shared_bytes, resident=resident
    ) as at:
        tile, slab = slabs.divmod(at.block)
        image, out_y, out_x = grid.locate(tile * static.images)
        corner = (
            image,
            slab * static.slab,
            p.let(out_y * static.stride[0] - s.pad_top),
            p.let(out_x * static.stride[1] - s.pad_left),
        )
        images = p.let(minimum(static.images, s.images - image), "images") if static.images > 1 else 1
        with p.loop(images, "image") as nth:
            moved = at._replace(shared=at.shared + nth * halo_bytes)
            _load_halo(p, static, data, s, moved, halo_width, (image + nth, *corner[1:]))
        warp, lane = p.divmod(at.thread, 32)
        turn_of_warp, part = p.divmod(warp, static.slab // 16)
        first = p.let(slab * static.slab + part * 16, "first")
        weights, bias = _load_filters(p, static, filters, first, lane), fetch_bias(p, epilogue, first + lane % 4 * 4, 4)
        channels = p.let(at.shared + part // static.steps * static.steps * 32 + lane // 16 * 16, "channels")
        target = p.let(outputs.index(image, first + lane % 4 * 4, out_y, out_x), "target")
        height, width = p.let(minimum(s.tile_h, s.out_height - out_y)), p.let(s.out_width - out_x)
        ptx.await_copies(p, 0)
        ptx.sync_block(p)
        turns = (ceil_div(pixels, 16) - turn_of_warp + sharers - 1) // sharers
        with p.loop(images, "image") as nth, p.loop(turns, "turn") as turn:
            start = p.let((turn * sharers + turn_of_warp) * 16, "start")
            y, x = tile_width.divmod(minimum(start + lane % 16, pixels - 1))
            window = p.let(
                channels
                + nth * halo_bytes
                + (y * static.stride[0] * halo_width.size + x * static.stride[1]) * static.pitch,
                "window",
            )
            sums = p.filled("float32", 8, "sums")
            with (
                p.unrolled(static.kernel[0]) as tap_y,
                p.unrolled(static.kernel[1]) as tap_x,
                p.unrolled(static.steps) as step,
            ):
                shift = tap_y * static.dilation[0] * halo_width.size + tap_x * static.dilation[1]
                a = p.array("uint32", 4, "fragment")
                ptx.load_matrices(p, a.run(0, 4), window + shift * static.pitch + step * 32)
                with p.unrolled(2) as half:
                    b = weights.run((((tap_y * static.kernel[1] + tap_x) * 2 + half) * static.steps + step) * 2, 2)
                    ptx.mma(p, static.dtype, sums.run(half * 4, 4), a.run(0, 4), b)
            with p.unrolled(2) as lower:
                y, x = tile_width.divmod(start + lower * 8 + lane // 4)
                run = [*sums.run(lower * 2, 2), *sums.run(4 + lower * 2, 2)]
                index = target + (nth * s.out_height + y) * outputs.row_step + x * outputs.pixel_step
                store_run(p, epilogue, run, index, 0, bias, every(y < height, x < width))


FAMILY = Family("grouped", 1, (Conv2d,), _KNOBS, _planner, _emit)
