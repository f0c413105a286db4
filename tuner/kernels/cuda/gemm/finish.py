"""Takes a tile of sums from shared memory to the output, adding up the blocks that split its reduction.

Up to eight blocks form a cluster and read each other's shared memory. More, or any number before sm_90, leave their
sums in the workspace for a second kernel. Either way they are added in a fixed order, so every run gives the same bits.

A gated product's tile has the gate's sums in the first half of its columns, and those that they multiply in the second.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from tuner.kernels.cuda.lib import hopper, ptx
from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.cuda.lib.epilogue import Epilogue, activate
from tuner.kernels.cuda.lib.launch import launch
from tuner.kernels.family import ceil_div
from tuner.kernels.program import Array, Expr, Program, cast, every, minimum
from tuner.ops.lib.convolution import Convolution
from tuner.ops.lib.product import Product
from tuner.ops.lib.transposed import TransposedConvolution
from warmtune._runtime.device import Device

MAX_CLUSTER = 8
_MAX_WORKSPACE_BYTES = 2**28
_ROW_PADDING = 8
_SUM_THREADS = 128

Locate = Callable[[Expr, Expr], tuple[Expr, Expr, Expr]]
"""Maps a row and a column of the tile to whether that output exists, its index, and its channel."""


class Output(NamedTuple):
    """The static parameters that describe the output."""

    dtype: str
    epilogue: tuple[str, ...]
    vector: int
    channels_first: bool
    """Whether a tile's rows are channels and its columns pixels."""
    split: Literal["none", "cluster", "workspace"] = "none"
    gate: str | None = None
    """The activation of a gated product."""
    keeps_pixels: bool = False
    """With channels first, a thread stores the same pixels of every channel, so it locates them only once."""
    scaling: str | None = None
    """`tensor` or `row`, where whole sums are still to be multiplied by `a_scale` and `b_scale`."""
    integer_sums: bool = False
    """The sums are int32 until they are scaled."""

    @property
    def products(self) -> int:
        """How many sums make one output."""
        return 2 if self.gate else 1

    @property
    def sum_dtype(self) -> str:
        return "int32" if self.integer_sums else ptx.sum_dtype(self.dtype)


def describe_output(workload: Product, gate: str | None) -> tuple[Output, dict[str, int]]:
    channels_first = isinstance(workload, Convolution) and not workload.channels_last
    out = workload.outputs[0]
    plane = math.prod(out.shape[2:]) if channels_first else 1
    vector = math.gcd(plane if channels_first else workload.gemm.n, 4)
    if channels_first and isinstance(workload, TransposedConvolution):  # a phase's pixels are a stride apart
        vector = 1
    sizes = {"outputs": out.size, "out_channels": out.shape[1 if channels_first else -1], "plane": plane}
    keeps_pixels = channels_first and workload.op != "conv2d"  # whose recorded timings are of the other order
    output = Output(workload.out_dtype, workload.epilogue, vector, channels_first, gate=gate, keeps_pixels=keeps_pixels)
    return output, sizes


def with_split(output: Output, outputs: int, split: int, device: Device) -> tuple[Output, int] | None:
    """The output's parameters and the workspace's bytes with this many blocks a tile, or None if that is too much."""
    if device.sm >= 90 and split <= MAX_CLUSTER:
        # A lone block counts as a cluster of one, so that all splits share a generic binary.
        return output._replace(split="cluster"), 64
    if split == 1:
        return output, 64
    nbytes = 4 * split * outputs * output.products
    return (output._replace(split="workspace"), nbytes) if nbytes <= _MAX_WORKSPACE_BYTES else None


def staged_pitch(columns: int) -> int:
    """The bytes from one row of sums to the next. The padding keeps a warp's fragments in different banks."""
    return 4 * (columns + _ROW_PADDING)


class Finish:
    """Adds up and stores a tile's sums.

    Create it outside the launch, give the launch its `cluster`, and call `add_partial_sums` after the launch.
    """

    def __init__(self, p: Program, output: Output, s: Any, columns: int, threads: int) -> None:
        """`columns` is the width of the tile of sums."""
        self._p, self._output, self._s, self._threads = p, output, s, threads
        self._columns, self._pitch = columns // output.products, staged_pitch(columns)
        self._epilogue = Epilogue(p, output.epilogue, output.dtype)
        self.cluster = s.split_k if output.split == "cluster" else 1
        self._by_cluster = Divisor(p, self.cluster)
        if output.split == "workspace":
            self._partial = p.tensor("workspace", output.sum_dtype)
        if output.scaling:
            self._scales, self._by_channels = (p.tensor("a_scale"), p.tensor("b_scale")), Divisor(p, s.out_channels)

    def prefetch(self, thread: Expr, threads: int, rows: Expr, locate: Locate) -> None:
        """Start the bias, the residual and the scales towards L2, since the end of the kernel would wait for them."""
        p, tensors = self._p, self._epilogue.tensors
        if self._output.split == "workspace" or not (tensors.keys() - {"out"} or self._output.scaling):
            return
        lines = ceil_div(self._columns, 32)
        with p.loop((rows * lines + threads - 1) // threads) as turn:
            row, line = p.divmod(turn * threads + thread, lines)
            exists, index, channel = locate(row, line * 32)
            with p.when(every(row < rows, exists)):
                for name, offset in (("bias", channel), ("residual", index)):
                    if name in tensors:
                        ptx.ptx(p, "prefetch.global.L2", tensors[name].address(offset))
                if self._output.scaling:
                    for scales, place in zip(self._scales, self._scale_places(index, channel), strict=True):
                        ptx.ptx(p, "prefetch.global.L2", scales.address(place))

    def store(self, thread: Expr, staged: Expr, rows: Expr, locate: Locate, part: Expr) -> None:
        """Every thread calls this after writing its sums at `staged`. `part` is the block's place in the split."""
        p, vector = self._p, self._output.vector
        clustered = self.cluster > 1
        with p.when(clustered):
            hopper.arrive_cluster(p)
            hopper.await_cluster(p)
        with p.when(self.cluster <= 1):
            ptx.sync_block(p)
        walk = self._walk_down if self._output.keeps_pixels else self._walk_along
        with walk(thread, rows, part if self._output.split == "cluster" else 0) as (own, row, column):
            exists, index, channel = locate(row, column * vector)
            with p.when(every(own, exists)):
                address = p.let(staged + row * self._pitch + column * (4 * vector))
                sums = [self._gather(address + 4 * self._columns * half) for half in range(self._output.products)]
                if self._output.split == "workspace":
                    for half, values in enumerate(sums):
                        ptx.store_values(p, self._partial, self._place(part, half, index), values, vector, values.dtype)
                else:
                    self._store_run(sums, index, channel)
        with p.when(clustered):  # shared memory has to outlive its readers
            hopper.arrive_cluster(p, publish=False)
            hopper.await_cluster(p)

    @contextmanager
    def _walk_along(self, thread: Expr, rows: Expr, part: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Loop over runs, row after row. It yields whether a run is this block's, and its row and place."""
        p, across = self._p, self._columns // self._output.vector
        runs = rows * across
        share, _ = self._by_cluster.divmod(runs + self.cluster - 1, "share")
        first = share * part
        end = p.let(minimum(first + share, runs), "end")
        with p.loop((share + self._threads - 1) // self._threads, rolled=False) as turn:
            run = p.let(first + turn * self._threads + thread, "run")
            yield run < end, *p.divmod(run, across)

    @contextmanager
    def _walk_down(self, thread: Expr, rows: Expr, part: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Like `_walk_along`, but a thread keeps its place in the row while it goes down the rows."""
        p, across = self._p, self._columns // self._output.vector
        together = max(1, self._threads // across)
        share, _ = self._by_cluster.divmod(rows + self.cluster - 1, "share")
        end = p.let(minimum(share * (part + 1), rows), "end")
        with p.loop(ceil_div(across, self._threads), "sweep") as sweep:
            line, column = p.divmod(sweep * self._threads + thread, across)
            with p.when(line < together), p.loop(ceil_div(share, together), rolled=False) as turn:
                row = p.let(share * part + turn * together + line, "row")
                yield row < end, row, column

    def _place(self, part: Expr, half: int, index: Expr) -> Expr:
        """Where a partial sum lies in the workspace."""
        return (part * self._output.products + half) * self._s.outputs + index

    def _store_run(self, sums: list[Array], index: Expr, channel: Expr) -> None:
        p, output = self._p, self._output
        if output.gate:
            with p.unrolled(output.vector) as at:
                sums[0][at] = activate(p, output.gate, sums[0][at]) * sums[1][at]
        values = self._scaled(sums[0], index, channel) if output.scaling else sums[0]
        self._epilogue.store(values, output.vector, index, channel, along_channels=not output.channels_first)

    def _scaled(self, sums: Array, index: Expr, channel: Expr) -> Array:
        p, output, (a_scale, b_scale) = self._p, self._output, self._scales
        values = p.array("float32", output.vector, "scaled")
        with p.unrolled(output.vector) as at:
            row, column = self._scale_places(index, channel + at)
            values[at] = cast(sums[at], "float32") * a_scale[row] * b_scale[column]
        return values

    def _scale_places(self, index: Expr, channel: Expr) -> tuple[Expr, Expr]:
        return (self._by_channels.divmod(index)[0], channel) if self._output.scaling == "row" else (0, 0)

    def _gather(self, address: Expr) -> Array:
        p, vector = self._p, self._output.vector
        most = self.cluster if isinstance(self.cluster, int) else MAX_CLUSTER
        sums = p.filled(self._output.sum_dtype, vector * most, "sums")
        with p.when(self.cluster <= 1):
            ptx.load_shared(p, sums.run(0, vector), address)
        if most > 1:
            with p.when(self.cluster > 1):
                with p.unrolled(most) as rank, p.when(rank < self.cluster):
                    hopper.load_remote(p, sums.run(rank * vector, vector), address, rank)
                with p.unrolled(most - 1) as rank, p.unrolled(vector) as at:
                    sums[at] = sums[at] + sums[(rank + 1) * vector + at]
        return sums

    def add_partial_sums(self) -> None:
        if self._output.split != "workspace":
            return
        p, s, output = self._p, self._s, self._output
        span = _SUM_THREADS * output.vector
        with launch(p, (s.outputs + span - 1) // span, _SUM_THREADS) as at:
            index = p.let(at.block * span + at.thread * output.vector, "index")
            with p.when(index < s.outputs):
                sums = [p.filled(output.sum_dtype, output.vector, "sums") for _ in range(output.products)]
                with p.loop(s.split_k, rolled=False) as part:
                    for half, total in enumerate(sums):
                        place = self._place(part, half, index)
                        addends = ptx.load_values(p, self._partial, place, output.vector, total.dtype)
                        with p.unrolled(output.vector) as lane:
                            total[lane] = total[lane] + addends[lane]
                _, channel = p.divmod(p.divmod(index, s.plane)[0], s.out_channels)
                self._store_run(sums, index, channel)
