"""The middle of Winograd and FFT convolution: a product over the channels, for each point of the transform.

The operands are float32, real or with a complex number's parts side by side, and reach shared memory through a ring of
stages. Tensor cores multiply them as TF32. For float32's accuracy, each number is split into two TF32 halves and
three products are added; since tensor cores truncate their sums, only short runs are added there.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tuner.devices.roofline import peak_tflops
from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.cuda.lib.launch import Position, launch
from tuner.kernels.cuda.lib.vectors import Pointer
from tuner.kernels.family import Footprint, Knobs, Plan, ceil_div, oversized, round_up
from tuner.kernels.program import Array, Expr, Program, every, minimum, select
from tuner.kernels.tir import tirx
from tuner.ops.conv2d import Conv2d
from warmtune._runtime.device import Device

KNOBS = {"tile_m": (32, 64), "tile_n": (32, 64, 128)}
MAX_WORKSPACE_BYTES = 2**31 - 1
_STAGES = 3
_SLAB = 16
"""How many floats of a row a warp reads at once. A stage is two such slabs deep."""


class Product(NamedTuple):
    points: int
    parts: int
    """The floats in a number: 1 if it is real, or 2 if it is complex, in which case the filters are conjugated."""
    split: bool
    tile: tuple[int, int]

    @property
    def threads(self) -> int:
        return self.tile[0] * self.tile[1] // 32

    @property
    def slab_bytes(self) -> int:
        """A slab has one spare row, so that the two slabs of a row land in different banks."""
        return (sum(self.tile) + 1) * _SLAB * 4

    @property
    def shared_bytes(self) -> int:
        return _STAGES * 2 * self.slab_bytes


def plan_around(
    conv: Conv2d, device: Device, static: Any, sizes: dict[str, int], tiles: int, multiple: int
) -> Plan | None:
    """The plan for static parameters that include a `product`, given an image's tiles.

    Channels are padded to the multiple.
    """
    product: Product = static.product
    rows, (tile_m, tile_n) = conv.batch * tiles, product.tile
    depth, columns = round_up(conv.in_channels, multiple), round_up(conv.out_channels, multiple)
    if oversized(tile_m, rows, KNOBS["tile_m"]) or oversized(tile_n, columns, KNOBS["tile_n"]):
        return None
    for side, extent in zip(product.tile, (rows, columns), strict=True):
        # A tile like this pays only by wasting less.
        if side == 32 and round_up(extent, 64) < 1.2 * round_up(extent, 32):
            return None
    item = 4 * product.parts * product.points
    spectra_bytes, filter_bytes = item * rows * (depth + columns), item * conv.out_channels * depth
    if spectra_bytes + filter_bytes > MAX_WORKSPACE_BYTES or product.shared_bytes > device.shared_bytes:
        return None
    blocks = product.points * ceil_div(rows, tile_m) * ceil_div(columns, tile_n)
    steps = ceil_div(depth * product.parts, 2 * _SLAB)
    share = ptx.mma_peak_share(device.sm) * device.peak_half_tflops / (6 if product.split else 2)
    packed_bytes = filter_bytes if conv.constant_weights else 0
    footprint = Footprint(
        blocks=blocks,
        threads=product.threads,
        registers=80 * product.parts,
        shared_bytes=product.shared_bytes,
        steps=steps,
        flops=2.0 * blocks * tile_m * tile_n * steps * 2 * _SLAB * product.parts,
        loaded_bytes=conv.nbytes + 2 * spectra_bytes + filter_bytes + blocks * steps * 2 * product.slab_bytes,
        peak_share=share / (peak_tflops(device, conv) or 1),
        launches=3,
    )
    sizes = sizes | {"rows": rows, "depth": depth, "columns": columns}
    return Plan(static, sizes, footprint, spectra_bytes + filter_bytes - packed_bytes, packed_bytes)


def product_tile(knobs: Knobs) -> tuple[int, int]:
    return knobs["tile_m"], knobs["tile_n"]


class Spectra:
    """A stack of matrices, one for each point of the transform."""

    def __init__(self, p: Program, product: Product, name: str, start: Expr, rows: Expr, columns: Expr) -> None:
        self._p, self._memory, self._parts = p, p.tensor(name, "float32"), product.parts
        self._start, self.pitch = p.let(start), p.let(columns * product.parts)
        self.point_step = p.let(rows * self.pitch, "point_step")
        self.end = start + product.points * self.point_step

    def at(self, point: Expr, row: Expr, column: Expr) -> Pointer:
        index = self._start + point * self.point_step + row * self.pitch + column * self._parts
        return Pointer(self._p, self._memory, index)


class _Warp:
    """One warp's sums for 32 × 32 outputs.

    A lane reads four neighbouring floats, which permutes k alike on both sides.
    """

    def __init__(self, p: Program, product: Product, thread: Expr) -> None:
        self._p, self._product = p, product
        warp, self._lane = p.divmod(thread, 32)
        self._corner = [place * 32 for place in p.divmod(warp, product.tile[1] // 32)]
        self._sums = p.filled("float32", 32 * product.parts, "sums")

    def _halves(self, address: Expr, count: int) -> list[Array]:
        """Read `count` rows, 8 apart. It gives the numbers rounded to TF32 and, if they are split, the remainders."""
        p = self._p
        high, low = p.array("uint32", 4 * count, "high"), p.array("uint32", 4 * count, "low")
        with p.unrolled(count) as row:
            ptx.load_shared(p, low.run(4 * row, 4), address + self._lane * 16 + row * 8 * _SLAB * 4)
        with p.unrolled(4 * count) as at:
            high[at] = low[at] + ptx.u32(0x1000)
            if self._product.split:
                high[at] = high[at] & ptx.u32(0xFFFFE000)
                rest = tirx.reinterpret("float32", low[at]) - tirx.reinterpret("float32", high[at])
                low[at] = tirx.reinterpret("uint32", rest)
        return [high, low]

    def multiply(self, slab: Expr) -> None:
        p, product = self._p, self._product
        # Which sum takes the even (real) or odd (imaginary) floats of each side, and whether they are subtracted.
        pairings = [(0, 0, 0, False), (1, 1, 0, False), (0, 1, 1, False), (1, 0, 1, True)]
        pairings = [pairing for pairing in pairings if pairing[0] < product.parts]
        left = self._halves(slab + self._corner[0] * _SLAB * 4, 4)
        with p.unrolled(4) as j:
            right = self._halves(slab + (product.tile[0] + self._corner[1] + j * 8) * _SLAB * 4, 1)
            short = p.filled("float32", 8 * product.parts, "short")
            sums, first = (short, 0) if product.split else (self._sums, j * 8 * product.parts)
            for left_half, right_half in ((1, 0), (0, 1), (0, 0)) if product.split else ((0, 0),):
                for part, left_part, right_part, negate in pairings:
                    b = [right[right_half][k + right_part] ^ ptx.u32(negate << 31) for k in (0, 2)]
                    with p.unrolled(2) as i:
                        a = [left[left_half][i * 8 + row + k + left_part] for k in (0, 2) for row in (0, 4)]
                        ptx.mma(p, "float32", sums.run(first + part * 8 + i * 4, 4), a, b)
            if product.split:
                with p.unrolled(8 * product.parts) as at:
                    self._sums[j * 8 * product.parts + at] = self._sums[j * 8 * product.parts + at] + short[at]

    def store(self, result: Spectra, point: Expr, first_row: Expr, first_column: Expr, s: Any) -> None:
        p, parts = self._p, self._product.parts
        row = p.let(first_row + self._corner[0] + self._lane // 4, "row")
        column = p.let(first_column + self._corner[1] + self._lane % 4 * 2, "column")
        target = result.at(point, row, column)
        with p.unrolled(4) as i, p.unrolled(4) as j:
            values = [self._sums[(j * parts + part) * 8 + i * 2 + at] for at in (0, 1) for part in range(parts)]
            address = (target + i * 8 * result.pitch + j * 8 * parts).address
            exists = every(row + i * 8 < s.rows, column + j * 8 < s.columns)
            ptx.predicated(p, f"st.global.v{2 * parts}.b32", address, *values, when=exists)


class _Loader:
    """Copies one side's tile. Rows past the end repeat the last one, and their sums are never used."""

    def __init__(self, p: Program, product: Product, at: Position, side: int) -> None:
        self._p, self._product = p, product
        self._row, self._chunk = p.divmod(at.thread, 8)
        self._gap, self._turns = product.threads // 8, product.tile[side] * 8 // product.threads
        row_offset = (side * product.tile[0] + self._row) * _SLAB * 4
        self._offset = p.let(self._chunk // 4 * product.slab_bytes + row_offset + self._chunk % 4 * 16)

    def aim(self, spectra: Spectra, point: Expr, first: Expr, rows: Expr) -> None:
        self._pitch, self._source = spectra.pitch, spectra.at(point, first, 0)
        self._last = self._p.let(rows - 1 - first, "last")

    def start(self, stage: Expr, step: Expr) -> None:
        p = self._p
        k = p.let(step * 2 * _SLAB + self._chunk * 4, "k")
        offset = p.let(select(k < self._pitch, k, 0))
        with p.unrolled(self._turns) as turn:
            address = (
                self._source + (minimum(self._row + turn * self._gap, self._last) * self._pitch + offset)
            ).address
            ptx.copy_async(p, stage + self._offset + turn * self._gap * _SLAB * 4, address, 16, k < self._pitch)


def _multiply(p: Program, product: Product, s: Any, data: Spectra, filters: Spectra, result: Spectra) -> None:
    down, across = Divisor(p, ceil_div(s.rows, product.tile[0])), Divisor(p, ceil_div(s.columns, product.tile[1]))
    steps, stage_bytes = p.let(ceil_div(data.pitch, 2 * _SLAB), "steps"), 2 * product.slab_bytes
    blocks, resident = product.points * down.size * across.size, 2 if product.threads > 128 else 5 - product.parts
    with launch(p, blocks, product.threads, product.shared_bytes, resident=resident) as at:
        tile, tile_column = across.divmod(at.block)
        point, tile_row = down.divmod(tile)
        first_row, first_column = p.let(tile_row * product.tile[0]), p.let(tile_column * product.tile[1])
        loaders = [_Loader(p, product, at, side) for side in (0, 1)]
        loaders[0].aim(data, point, first_row, s.rows)
        loaders[1].aim(filters, point, first_column, s.out_channels)

        def start(step: Expr) -> None:
            with p.when(step < steps):
                for loader in loaders:
                    loader.start(at.shared + p.divmod(step, _STAGES)[1] * stage_bytes, step)
            ptx.commit_copies(p)

        with p.loop(_STAGES - 1, "step") as step:
            start(step)
        warp = _Warp(p, product, at.thread)
        with p.loop(steps, "step") as step:
            ptx.await_copies(p, _STAGES - 2)
            ptx.sync_block(p)
            start(step + _STAGES - 1)
            stage = p.let(at.shared + p.divmod(step, _STAGES)[1] * stage_bytes, "stage")
            with p.loop(2, "slab") as slab:
                warp.multiply(stage + slab * product.slab_bytes)
        warp.store(result, point, first_row, first_column, s)


def emit_around(p: Program, static: Any, s: Any, forward: Callable[..., None], backward: Callable[..., None]) -> None:
    """Write `main` and `prepare`. `forward` fills the data's and the filters' spectra, except one that is None."""
    product, prepared = static.product, p.has("packed")
    data = Spectra(p, product, "workspace", 0, s.rows, s.depth)
    result = Spectra(p, product, "workspace", data.end, s.rows, s.columns)
    name, start = ("packed", 0) if prepared else ("workspace", result.end)
    filters = Spectra(p, product, name, start, s.out_channels, s.depth)
    forward(p, static, s, data, None if prepared else filters)
    _multiply(p, product, s, data, filters, result)
    backward(p, static, s, result)
    if prepared:
        with p.preparing():
            forward(p, static, s, None, Spectra(p, product, name, start, s.out_channels, s.depth))
