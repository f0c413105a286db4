"""Dense convolution through the frequency domain, after fbfft (Vasilache et al., 2015).

One kernel transforms tiles of the data, and the filters unless `prepare` has, writing each frequency into a matrix of
its own. The second multiplies those matrices, and the third transforms the products back and finishes them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tuner.kernels.cuda.conv import fft_tiles, spectral_product
from tuner.kernels.cuda.conv.fft_tiles import Tiles, Transformer
from tuner.kernels.cuda.conv.images import Grid, Images
from tuner.kernels.cuda.conv.spectral_product import Product, Spectra
from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.cuda.lib.epilogue import Epilogue
from tuner.kernels.family import Family, Knobs, Plan, Planner
from tuner.kernels.program import Expr, Program
from tuner.ops.conv2d import Conv2d
from warmtune._runtime.device import Device

_KNOBS = fft_tiles.KNOBS | {"planes": (4, 8, 16)} | spectral_product.KNOBS
_LARGEST_WIDE = 48
"""The largest transform that takes eight planes a block.

Longer runs of planes are written faster, but past this size eight of them leave no room for a second block.
"""


class StaticParams(NamedTuple):
    tiles: Tiles
    product: Product


def _planner(conv: Conv2d, device: Device) -> Planner | None:
    if not fft_tiles.suits_fft(conv) or conv.groups > 1 or device.sm < 80:
        return None
    plan_tiles = fft_tiles.tile_planner(conv, device)
    strict = conv.dtype == "float32" and not conv.allow_tf32

    def plan(knobs: Knobs) -> Plan | None:
        if (planned := plan_tiles(knobs)) is None:
            return None
        tiles, sizes, count = planned
        if tiles.planes == 4 and tiles.size <= _LARGEST_WIDE and min(conv.in_channels, conv.out_channels) > 4:
            return None
        static = StaticParams(tiles, Product(tiles.points, 2, strict, spectral_product.product_tile(knobs)))
        return spectral_product.plan_around(conv, device, static, sizes, count, tiles.planes)

    return plan


def _transform(p: Program, static: StaticParams, s: Any, data: Spectra | None, filters: Spectra | None) -> None:
    """Write the kernel that transforms the data and the filters. The data's blocks come first."""
    tiles, tensors = static.tiles, {name: p.tensor(name) for name, wanted in (("a", data), ("b", filters)) if wanted}
    groups, grid = Divisor(p, s.depth // tiles.planes), Grid(p, s, s.step_h, s.step_w)
    data_rows = s.rows if data else 0
    with tiles.launch(p, (data_rows + (s.out_channels if filters else 0)) * groups.size) as at:
        row, group = groups.divmod(at.block)
        block, channel = Transformer(p, tiles, at), p.let(group * tiles.planes, "channel")
        is_data = row < data_rows if data and filters else bool(data)

        def read(column: Callable[..., None]) -> None:
            if data:
                with p.when(is_data):
                    image, out_y, out_x = grid.locate(row)
                    column(tensors["a"], Images.inputs(tiles.layout, s), image, out_y - s.pad_top, out_x - s.pad_left)
            if filters:
                with p.when(row >= data_rows if data else True):
                    column(
                        tensors["b"], Images(tiles.layout, s.in_channels, s.kernel_h, s.kernel_w), row - data_rows, 0, 0
                    )

        def store(spectra: Spectra, row: Expr) -> None:
            target = spectra.at(block.frequency * tiles.size, row, channel + block.plane)
            with p.unrolled(tiles.size) as x:
                ptx.store_global(p, (target + x * spectra.point_step).address, [values[x], values[tiles.size + x]])

        values = block.forward(channel, read)
        if data:
            with p.when(is_data):
                store(data, row)
        if filters:
            with p.when(row >= data_rows if data else True):
                store(filters, row - data_rows)


def _transform_back(p: Program, static: StaticParams, s: Any, result: Spectra) -> None:
    tiles = static.tiles
    epilogue = Epilogue(p, tiles.epilogue, tiles.dtype)
    groups, grid = Divisor(p, s.columns // tiles.planes), Grid(p, s, s.step_h, s.step_w)
    with tiles.launch(p, s.rows * groups.size) as at:
        row, group = groups.divmod(at.block)
        block, channel = Transformer(p, tiles, at), p.let(group * tiles.planes, "channel")
        source = result.at(block.frequency * tiles.size, row, channel + block.plane)
        values = p.array("float32", 2 * tiles.size, "row")
        with p.unrolled(tiles.size) as x:
            ptx.load_global(p, [values[x], values[tiles.size + x]], (source + x * result.point_step).address, once=True)
        block.backward(values, epilogue, s, channel, *grid.locate(row))


def _emit(p: Program, static: StaticParams, s: Any) -> None:
    spectral_product.emit_around(p, static, s, _transform, _transform_back)


FAMILY = Family("fft", 1, (Conv2d,), _KNOBS, _planner, _emit)
