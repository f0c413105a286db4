"""The pipeline that the `simt` and `mma` families share. They differ only in how they multiply two tiles.

A block owns one tile of the output and one part of k. Tiles of both operands go round a ring of stages in shared
memory, loaded `stages - 1` steps ahead of their use. At the end the ring's memory holds the sums on their way out.

In a gated product, the first half of the second tile's rows comes from `gate` and the other half from `up`. A
quantised operand is decoded on its way into the ring. In a grouped product, a block first finds the group of its rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from tuner.kernels.cuda.gemm.decoding import DecodedAddresses
from tuner.kernels.cuda.gemm.finish import Finish, Output, describe_output, staged_pitch, with_split
from tuner.kernels.cuda.gemm.linear_forms import describe_form, matmul_form
from tuner.kernels.cuda.gemm.operands import Addresses, describe_operands, lowered_duplication
from tuner.kernels.cuda.gemm.row_groups import RowGroups, most_tile_rows
from tuner.kernels.cuda.gemm.tile_loader import Tile, TileLoader
from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.divisor import Divisor, Raster
from tuner.kernels.cuda.lib.launch import launch
from tuner.kernels.family import Footprint, Plan, ceil_div, splits_evenly
from tuner.kernels.program import Expr, Program, every, maximum, minimum, select
from tuner.kernels.windows import Phases, read_axes, read_interleavings
from tuner.ops.gated_matmul import GatedMatmul, split_gate, weight_names
from tuner.ops.grouped_matmul import GroupedMatmul
from tuner.ops.lib.linear import Linear
from tuner.ops.lib.product import Product
from warmtune._runtime.device import Device
from warmtune._runtime.dtypes import size_in_bytes

_BAND = 8
_MAX_LOADS = 32
_MAX_REGISTERS = 255


class StaticParams(NamedTuple):
    dtype: str
    tiles: tuple[Tile, Tile]
    output: Output
    stages: int
    threads: int
    piece: tuple[int, int]
    """The rows and columns of the output tile that belong to one thread (`simt`) or one warp (`mma`)."""
    grouped: bool = False

    @property
    def stage_bytes(self) -> int:
        return self.tiles[0].nbytes + self.tiles[1].nbytes

    @property
    def shared_bytes(self) -> int:
        return max(self.stages * self.stage_bytes, self.tiles[0].rows * staged_pitch(self.tiles[1].rows))


class Multiplier(Protocol):
    """Multiplies two tiles slice by slice of k, from two sets of registers in turn."""

    slices: int

    def read(self, a: Expr, b: Expr, index: int) -> None:
        """Load a slice of the tiles at these addresses."""

    def multiply(self, index: int) -> None:
        """Add the slice's product to the sums."""

    def stage(self, staged: Expr, pitch: int) -> None:
        """Write the sums to shared memory, row by row."""


class TiledPlanner:
    """The part of planning that `simt` and `mma` share."""

    def __init__(self, workload: Product | GatedMatmul | Linear, device: Device, *, tensor_cores: bool) -> None:
        self.product: Product
        if isinstance(workload, Linear):
            self.product = matmul_form(workload, tensor_cores=tensor_cores)
            self.operands, self._output, self.sizes = describe_form(workload, self.product)
        else:
            self.product, gate = split_gate(workload)
            *self.operands, sizes = describe_operands(self.product)
            self._output, output_sizes = describe_output(self.product, gate)
            self.sizes = sizes | output_sizes
        self._device = device
        self._groups = workload.groups if isinstance(workload, GroupedMatmul) else 0
        self.extents = {"m": self.sizes["m"], "n": self.sizes["n"] * self._output.products}
        """The rows and columns of sums."""
        self._duplication = lowered_duplication(self.product)

    def plan(
        self, tiles: tuple[Tile, Tile], threads: int, piece: tuple[int, int], stages: int, split: int, peak_share: float
    ) -> Plan | None:
        (a, b), sizes, device = tiles, self.sizes, self._device
        count = sizes["batch"] * most_tile_rows(sizes["m"], self._groups, a.rows) * ceil_div(self.extents["n"], b.rows)
        all_steps = ceil_div(sizes["k"], a.depth)
        steps = ceil_div(all_steps, split)
        if not splits_evenly(all_steps, split) or (split > 1 and count * split > 6 * device.cores):
            return None
        if stages > (steps + 1 if a.asynchronous or b.asynchronous else 2):
            return None
        loads = [tile.loads(threads) for tile in tiles]
        if max(a.across, b.across) > threads or max(loads) > _MAX_LOADS:
            return None
        registers = 48 + a.rows * b.rows * 3 // (2 * threads) + 2 * sum(loads)
        output = with_split(self._output, sizes["outputs"], split, device)
        if output is None or registers > _MAX_REGISTERS + 32:
            return None
        static = StaticParams(self.product.dtype, tiles, output[0], stages, threads, piece, self._groups > 0)
        if static.shared_bytes > device.shared_bytes:
            return None
        depth = count * split * steps * a.depth
        footprint = Footprint(
            blocks=count * split,
            threads=threads,
            registers=min(registers, _MAX_REGISTERS),
            shared_bytes=static.shared_bytes,
            steps=steps,
            flops=2.0 * depth * a.rows * b.rows,
            loaded_bytes=depth * (a.rows + b.rows) * size_in_bytes(static.dtype),
            peak_share=peak_share,
            duplication=self._duplication,
            launches=1 + (output[0].split == "workspace"),
        )
        return Plan(static, sizes | {"split_k": split, "steps": steps}, footprint, output[1])


def emit_tiled(
    p: Program, static: StaticParams, s: Any, multiplier: Callable[[Program, StaticParams, Expr], Multiplier]
) -> None:
    a, b = static.tiles
    width, gate = b.rows // static.output.products, static.output.gate
    pieces = [a, *[b._replace(rows=width)] * static.output.products]
    names = [a.operand.tensor, *(weight_names(gate) if gate else [b.operand.tensor])]
    offsets = [0, a.nbytes, a.nbytes + pieces[1].nbytes]
    addresses = [
        DecodedAddresses(p, tile.operand, s, tile.operand.encoding, static.dtype)
        if tile.operand.encoding
        else Addresses(p, tile.operand, s, name)
        for tile, name in zip(pieces, names, strict=True)
    ]
    transposed, rank = "filters" in (a.operand.source, b.operand.source), a.operand.rank
    phases = Phases(p, read_axes(s, rank), read_interleavings(s, rank)) if transposed else None
    finish = Finish(p, static.output, s, b.rows, static.threads)
    rows, columns = (s.m + a.rows - 1) // a.rows, (s.n + width - 1) // width
    groups = RowGroups(p, s.m, s.groups, a.rows) if static.grouped else None
    if groups:
        rows = most_tile_rows(s.m, s.groups, a.rows)
    raster, by_split, by_plane = (
        Raster(p, rows, columns, minimum(rows, _BAND)),
        Divisor(p, s.split_k),
        Divisor(p, s.plane),
    )
    blocks = s.batch * rows * columns * s.split_k
    with launch(p, blocks, static.threads, static.shared_bytes, cluster=finish.cluster) as at:
        tile, part = by_split.divmod(at.block)
        batch, tile_row, tile_column = raster.locate(tile)
        batch, phase = phases.split(batch) if phases else (batch, None)
        first_row, first_column = p.let(tile_row * a.rows, "first_row"), p.let(tile_column * width, "first_column")
        first_k = p.let(part * s.steps * a.depth, "first_k")
        end_k = p.let(minimum(first_k + s.steps * a.depth, phase.taps * s.group_channels if phase else s.k), "end_k")
        steps, end_row = s.steps, s.m
        if groups:
            batch, first_row, end_row = groups.find(tile_row, at.thread % 32)
            end_k = p.let(select(every(batch < s.groups, first_row < end_row), end_k, 0), "end_k")
            batch = p.let(minimum(batch, s.groups - 1), "group")
        if phase or groups:
            steps = p.let(ceil_div(maximum(end_k - first_k, 0), a.depth), "steps")
        if phase:
            for each in addresses:
                each.enter(phase)
        loaders = [
            TileLoader(p, *pair, static.dtype, at.thread, static.threads)
            for pair in zip(pieces, addresses, strict=True)
        ]
        loaders[0].aim(batch, first_row, s.m)
        for loader in loaders[1:]:
            loader.aim(batch, first_column, s.n)

        def start(stage: Expr, step: Expr, part: int = 0, parts: int = 1) -> None:
            for loader, offset in zip(loaders, offsets, strict=False):
                loader.start(stage + offset, first_k + step * a.depth, end_k, part, parts)

        def land(stage: Expr) -> None:
            if a.asynchronous or b.asynchronous:
                ptx.commit_copies(p)
            for loader, offset in zip(loaders, offsets, strict=False):
                loader.land(stage + offset)

        def synchronise(pending: int) -> None:
            if a.asynchronous or b.asynchronous:
                ptx.await_copies(p, pending)
            ptx.sync_block(p)

        def locate(row: Expr, column: Expr) -> tuple[Expr, Expr, Expr]:
            row, column = p.let(first_row + row, "row"), p.let(first_column + column, "column")
            exists, channels_first = every(row < end_row, column < s.n), static.output.channels_first
            if phase:
                in_phase, pixel = phase.output(*addresses[channels_first].pixel(column if channels_first else row))
                exists, (row, column) = every(exists, in_phase), (row, pixel) if channels_first else (pixel, column)
            index, channel = batch * s.out_batch_stride + row * s.out_pitch, column
            if channels_first:
                image, pixel = by_plane.divmod(column)
                index, channel = index + image * s.out_channels * s.plane + pixel, batch * s.m + row
            else:  # the batch of a convolution is its groups, which lie side by side in a row
                index, channel = index + column, select(s.out_pitch > s.n, batch * s.n, 0) + column
            return exists, p.let(index, "index"), channel

        with p.loop(static.stages - 1, "step") as step:
            start(at.shared + step * static.stage_bytes, step)
            land(at.shared + step * static.stage_bytes)
        finish.prefetch(at.thread, static.threads, a.rows, locate)
        sums = multiplier(p, static, at.thread)
        last = at.shared + (static.stages - 1) * static.stage_bytes
        reading, writing = p.variable(at.shared, "reading"), p.variable(last, "writing")
        synchronise(static.stages - 2)
        sums.read(at.shared, at.shared + a.nbytes, 0)
        with p.loop(steps, "step") as step:
            # Each slice is read while the one before is multiplied, and the loads are spread among the slices.
            for index in range(sums.slices - 1):
                sums.read(reading[0], reading[0] + a.nbytes, index + 1)
                start(writing[0], step + static.stages - 1, index, sums.slices - 1)
                sums.multiply(index)
            land(writing[0])
            synchronise(static.stages - 2)
            writing[0] = reading[0]
            reading[0] = select(reading[0] == last, at.shared, reading[0] + static.stage_bytes)
            sums.read(reading[0], reading[0] + a.nbytes, 0)
            sums.multiply(sums.slices - 1)
        synchronise(0)
        sums.stage(at.shared, staged_pitch(b.rows))
        finish.store(at.thread, at.shared, a.rows, locate, part)
    finish.add_partial_sums()
