"""Depthwise convolution with large filters, through the frequency domain.

One block takes a tile there, multiplies it point by point with its filters' spectra, and takes it back, so the data's
spectrum never leaves the chip. The filters' spectra come from `prepare` or from a small kernel before it.
"""

import math
from typing import Any

from tuner.devices.roofline import peak_tflops
from tuner.kernels.cuda.conv import fft_tiles
from tuner.kernels.cuda.conv.fft_tiles import Tiles, Transformer
from tuner.kernels.cuda.conv.images import Grid, Images
from tuner.kernels.cuda.conv.spectral_product import MAX_WORKSPACE_BYTES
from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.cuda.lib.epilogue import Epilogue
from tuner.kernels.cuda.lib.vectors import Pointer
from tuner.kernels.family import Family, Footprint, Knobs, Plan, Planner, ceil_div
from tuner.kernels.program import Array, Expr, Program
from tuner.ops.conv2d import Conv2d
from warmtune._runtime.device import Device
from warmtune._runtime.dtypes import size_in_bytes


def _planner(conv: Conv2d, device: Device) -> Planner | None:
    if not fft_tiles.suits_fft(conv):
        return None
    if not conv.groups == conv.in_channels == conv.out_channels:
        return None
    plan_tiles = fft_tiles.tile_planner(conv, device)

    def plan(knobs: Knobs) -> Plan | None:
        if (planned := plan_tiles(knobs)) is None:
            return None
        tiles, sizes, count = planned
        groups = ceil_div(conv.groups, tiles.planes)
        blocks, points = conv.batch * count * groups, tiles.planes * tiles.points
        if (filter_bytes := 8 * groups * points) > MAX_WORKSPACE_BYTES:
            return None
        footprint = Footprint(
            blocks=blocks,
            threads=tiles.threads,
            registers=tiles.registers,
            shared_bytes=tiles.shared_bytes,
            steps=1,
            flops=blocks * points * 14 * math.log2(tiles.points),
            loaded_bytes=blocks * points * (8 + 2 * size_in_bytes(conv.dtype)),
            peak_share=device.peak_float32_tflops / (peak_tflops(device, conv) or 1),
            duplication=max(1, count * tiles.size**2 / (conv.height * conv.width)),
            launches=2 - conv.constant_weights,
        )
        return Plan(tiles, sizes, footprint, *((64, filter_bytes) if conv.constant_weights else (filter_bytes, 0)))

    return plan


def _spectra(p: Program) -> Array:
    return p.tensor("packed" if p.has("packed") else "workspace", "float32")


def _own_points(p: Program, tiles: Tiles, spectra: Array, group: Expr, thread: Expr) -> Pointer:
    """Where this thread's points lie: in pairs, `4 * tiles.threads` floats apart, so that a warp's are adjacent."""
    return Pointer(p, spectra, group * 2 * tiles.planes * tiles.points + thread * 4)


def _transform_filters(p: Program, tiles: Tiles, s: Any) -> None:
    weights, spectra, filters = p.tensor("b"), _spectra(p), Images("NCHW", s.out_channels, s.kernel_h, s.kernel_w)
    with tiles.launch(p, ceil_div(s.out_channels, tiles.planes)) as at:
        values = Transformer(p, tiles, at).forward(
            at.block * tiles.planes, lambda read: read(weights, filters, 0, 0, 0)
        )
        target = _own_points(p, tiles, spectra, at.block, at.thread)
        with p.unrolled(tiles.size // 2) as x:
            pair = [values[2 * x + step + part] for step in (0, 1) for part in (0, tiles.size)]
            ptx.store_global(p, (target + x * 4 * tiles.threads).address, pair)


def _emit(p: Program, tiles: Tiles, s: Any) -> None:
    if p.has("packed"):
        with p.preparing():
            _transform_filters(p, tiles, s)
    else:
        _transform_filters(p, tiles, s)
    data, spectra, epilogue = p.tensor("a"), _spectra(p), Epilogue(p, tiles.epilogue, tiles.dtype)
    groups, grid = Divisor(p, ceil_div(s.out_channels, tiles.planes)), Grid(p, s, s.step_h, s.step_w)
    inputs = Images.inputs(tiles.layout, s)
    with tiles.launch(p, grid.count * groups.size) as at:
        tile, group = groups.divmod(at.block)
        image, out_y, out_x = grid.locate(tile)
        block, channel = Transformer(p, tiles, at), p.let(group * tiles.planes, "channel")
        values = block.forward(channel, lambda read: read(data, inputs, image, out_y - s.pad_top, out_x - s.pad_left))
        source = _own_points(p, tiles, spectra, group, at.thread)
        with p.unrolled(tiles.size // 2) as x:
            pair = p.array("float32", 4, "filter")
            ptx.load_global(p, pair.run(0, 4), (source + x * 4 * tiles.threads).address)
            with p.unrolled(2) as step:  # a correlation takes the filter's conjugate
                real, imaginary = p.let(values[2 * x + step]), p.let(values[tiles.size + 2 * x + step])
                values[2 * x + step] = real * pair[2 * step] + imaginary * pair[2 * step + 1]
                values[tiles.size + 2 * x + step] = imaginary * pair[2 * step] - real * pair[2 * step + 1]
        block.backward(values, epilogue, s, channel, image, out_y, out_x)


FAMILY = Family("fft_depthwise", 1, (Conv2d,), fft_tiles.KNOBS, _planner, _emit)
