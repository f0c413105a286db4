"""Winograd's F(2×2, 3×3) and F(4×4, 3×3), as Lavin and Gray (2016) apply them to convolution.

One kernel transforms tiles of the data, and the filters unless `prepare` has; a thread takes one tile of one channel in
its registers. The second multiplies a pair of matrices for each point of the transform, and the third transforms back.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tuner.kernels.cuda.conv import spectral_product
from tuner.kernels.cuda.conv.images import Grid, Images, image_sizes
from tuner.kernels.cuda.conv.spectral_product import Product, Spectra
from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.cuda.lib.epilogue import Epilogue
from tuner.kernels.cuda.lib.launch import launch
from tuner.kernels.cuda.lib.vectors import Pointer, Vectors, fetch_bias, store_run
from tuner.kernels.family import Family, Knobs, Plan, Planner, ceil_div
from tuner.kernels.program import Array, Expr, Program, every, select, within
from tuner.ops.conv2d import Conv2d
from warmtune._runtime.device import Device

_KNOBS = {"transform": (4, 6)} | spectral_product.KNOBS
_POINTS = (0, 1, -1, 0.5, -2)
"""The finite interpolation points.

Infinity is one more. A pair of reciprocals magnifies rounding errors less than the usual ±2.
"""
_TAPS = 3
_THREADS = 128
_FEWEST_CHANNELS = 8

Matrix = list[list[float]]


class StaticParams(NamedTuple):
    dtype: str
    layout: str
    epilogue: tuple[str, ...]
    size: int
    lanes: int
    """Neighbouring threads take this many channels of one tile. The rest of a warp takes the next tiles."""
    vector: int
    """How many outputs one store writes."""
    product: Product

    @property
    def step(self) -> int:
        return self.size - _TAPS + 1


def _planner(conv: Conv2d, device: Device) -> Planner | None:
    if conv.dtype == "int8" or conv.groups > 1 or device.sm < 80:
        return None
    channels = (conv.in_channels, conv.out_channels)
    if conv.kernel != (_TAPS, _TAPS) or not conv.stride == conv.dilation == (1, 1) or min(channels) < _FEWEST_CHANNELS:
        return None
    lanes = 32 if conv.layout == "NHWC" and math.gcd(*channels) % 32 == 0 else 8

    def plan(knobs: Knobs) -> Plan | None:
        size, step = knobs["transform"], knobs["transform"] - _TAPS + 1
        # The larger transform magnifies TF32's rounding beyond what even the half types allow.
        split = step > 2 or (conv.dtype == "float32" and not conv.allow_tf32)
        product = Product(size * size, 1, split, spectral_product.product_tile(knobs))
        vector = math.gcd(conv.out_width, step) if conv.layout == "NCHW" else 1
        static = StaticParams(conv.dtype, conv.layout, conv.epilogue, size, lanes, vector, product)
        tiles = ceil_div(conv.out_height, step) * ceil_div(conv.out_width, step)
        return spectral_product.plan_around(conv, device, static, image_sizes(conv), tiles, lanes)

    return plan


def _matrices(size: int) -> tuple[Matrix, Matrix, Matrix]:
    """The transforms of the data, the filter and the result: Toom-Cook multiplication, transposed."""

    def evaluation(terms: int) -> Any:
        return np.vstack([np.vander(_POINTS[: size - 1], terms, increasing=True), np.eye(terms)[-1]])

    data, filters, result = np.linalg.inv(evaluation(size)).T, evaluation(_TAPS), evaluation(size - _TAPS + 1).T
    # This scaling leaves factors that are exact.
    scale = np.abs(np.where(np.abs(data) > 1e-9, data, np.inf)).min(axis=1, keepdims=True)
    return (data / scale).round(9).tolist(), (filters * scale).tolist(), result.tolist()


def _sandwich(p: Program, matrix: Matrix, values: Array) -> Array:
    """Compute matrix × values × matrixᵀ."""
    outer, inner = len(matrix), len(matrix[0])

    def combine(factors: Sequence[float], terms: Sequence[Expr]) -> Expr:
        scaled = [term if factor == 1 else term * factor for factor, term in zip(factors, terms, strict=True) if factor]
        return sum(scaled[1:], scaled[0])

    for lines in (inner, outer):  # each pass transposes
        turned = p.array("float32", outer * lines, "turned")
        with p.unrolled(lines) as line:
            for at, factors in enumerate(matrix):
                turned[at * lines + line] = combine(factors, values.run(line * inner, inner))
        values = turned
    return values


def _place(p: Program, static: StaticParams, groups: Divisor, block: Expr, thread: Expr) -> tuple[Expr, Expr]:
    """The thread's row and channel in the matrices."""
    band, group = groups.divmod(block)
    row, lane = p.divmod(thread, static.lanes)
    return p.let(band * (_THREADS // static.lanes) + row, "row"), p.let(group * static.lanes + lane, "channel")


def _forward(
    p: Program,
    static: StaticParams,
    matrix: Matrix,
    tensor: Array,
    images: Images,
    corner: Sequence[Expr],
    spectra: Spectra,
    row: Expr,
) -> None:
    """Transform the square at a corner (image, channel, top, left) into a row of the spectra."""
    side, (_, channel, top, left) = len(matrix[0]), corner
    source, pixels = Pointer(p, tensor, images.index(*corner)), Vectors(p, static.dtype, 1, side * side, "pixels")
    height = p.let(select(channel < images.channels, images.height, 0), "height")
    with p.unrolled(side) as y, p.unrolled(side) as x:
        exists = every(within(top + y, height), within(left + x, images.width))
        pixels.load(y * side + x, source + y * images.row_step + x * images.pixel_step, exists)
    values, target = _sandwich(p, matrix, pixels.widened()), spectra.at(0, row, channel)
    with p.unrolled(static.product.points) as point:
        ptx.store_global(p, (target + point * spectra.point_step).address, [values[point]])


def _transform(p: Program, static: StaticParams, s: Any, data: Spectra | None, filters: Spectra | None) -> None:
    """Write the kernel that transforms the data and the filters. The data's rows come first."""
    tensors = {name: p.tensor(name) for name, wanted in (("a", data), ("b", filters)) if wanted}
    groups, grid = Divisor(p, s.depth // static.lanes), Grid(p, s, static.step, static.step)
    data_rows, filter_rows = s.rows if data else 0, s.out_channels if filters else 0
    for_data, for_filters, _ = _matrices(static.size)
    blocks = ceil_div(data_rows + filter_rows, _THREADS // static.lanes) * groups.size
    with launch(p, blocks, _THREADS, resident=6) as at:
        row, channel = _place(p, static, groups, at.block, at.thread)
        if data:
            with p.when(row < data_rows):
                image, out_y, out_x = grid.locate(row)
                corner = image, channel, out_y - s.pad_top, out_x - s.pad_left
                _forward(p, static, for_data, tensors["a"], Images.inputs(static.layout, s), corner, data, row)
        if filters:
            with p.when(within(row - data_rows, filter_rows)):
                weights, corner = Images(static.layout, s.in_channels, _TAPS, _TAPS), (row - data_rows, channel, 0, 0)
                _forward(p, static, for_filters, tensors["b"], weights, corner, filters, row - data_rows)


def _transform_back(p: Program, static: StaticParams, s: Any, result: Spectra) -> None:
    epilogue, outputs = Epilogue(p, static.epilogue, static.dtype), Images.outputs(static.layout, s)
    groups, grid = Divisor(p, s.columns // static.lanes), Grid(p, s, static.step, static.step)
    with launch(p, ceil_div(s.rows, _THREADS // static.lanes) * groups.size, _THREADS, resident=6) as at:
        row, channel = _place(p, static, groups, at.block, at.thread)
        with p.when(every(row < s.rows, channel < s.out_channels)):
            source, points = result.at(0, row, channel), Vectors(p, "float32", 1, static.product.points, "points")
            with p.unrolled(static.product.points) as point:
                points.load(point, source + point * result.point_step, once=True)
            bias, (image, out_y, out_x) = fetch_bias(p, epilogue, channel), grid.locate(row)
            values = _sandwich(p, _matrices(static.size)[2], points.widened())
            target = p.let(outputs.index(image, channel, out_y, out_x), "target")
            with p.unrolled(static.step) as y, p.unrolled(static.step // static.vector) as run:
                x = run * static.vector
                sums, offset = (
                    values.run(y * static.step + x, static.vector),
                    y * outputs.row_step + x * outputs.pixel_step,
                )
                exists = every(out_y + y < s.out_height, out_x + x < s.out_width)
                store_run(p, epilogue, sums, target, offset, bias, exists)


def _emit(p: Program, static: StaticParams, s: Any) -> None:
    spectral_product.emit_around(p, static, s, _transform, _transform_back)


FAMILY = Family("winograd", 1, (Conv2d,), _KNOBS, _planner, _emit)
