"""Softmax, layer norm and RMS norm.

A row is shared among some lanes of a warp, a block, or a cluster of blocks. It is read once, in vectors of up to 16
bytes, and stays in registers through its reductions. A row too long for that is read again for each of them.
"""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tuner.devices.roofline import peak_tflops
from tuner.kernels.cuda.lib import hopper, ptx
from tuner.kernels.cuda.lib.launch import Position, launch
from tuner.kernels.cuda.lib.vectors import Pointer, Vectors, widest_vector, words_in
from tuner.kernels.family import Family, Footprint, Knobs, Plan, Planner, ceil_div
from tuner.kernels.program import Array, Expr, Program, cast, const, minimum
from tuner.kernels.tir import tirx
from tuner.ops.rowwise import Rowwise
from warmtune._runtime.device import Device

_KNOBS = {
    "threads": (64, 128, 256, 512, 1024),
    "row_threads": (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024),
    "split_k": (1, 2, 4, 8),
}
_SLOTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_STREAMED_SLOTS = 4
_REDUCTION_BYTES = 4 * 32
_SMALLEST_FLOAT = 2.0**-126
_LOWEST_FLOAT = -3.4028234e38


class StaticParams(NamedTuple):
    op: str
    dtype: str
    eps: float
    vector: int
    threads: int
    row_threads: int
    """The threads of one block that share a row."""
    cluster: int
    slots: int
    """The vectors that a thread holds at a time."""
    streams: bool

    @property
    def loads_scales_early(self) -> bool:
        """Whether gamma and beta are loaded together with the row, which costs registers."""
        return not self.streams and self.slots * words_in(self.vector, self.dtype) <= 8


def _planner(workload: Rowwise, device: Device) -> Planner | None:
    vector = widest_vector(workload.cols, workload.dtype)
    vectors, row_bytes = workload.cols // vector, workload.tensors[0].nbytes // workload.rows

    def plan(knobs: Knobs) -> Plan | None:
        threads, row_threads, cluster = knobs["threads"], knobs["row_threads"], knobs["split_k"]
        sharers, block_rows = row_threads * cluster, threads // row_threads
        if not block_rows or sharers >= 2 * vectors or (block_rows > 1 and threads > 256):
            return None
        if cluster > 1 and (device.sm < 90 or threads != row_threads or threads < 256):
            return None
        slots = next((count for count in _SLOTS if count * sharers >= vectors), math.inf)
        streams = slots * vector > min(64, 32768 // threads)
        if streams and row_threads < 512:
            return None
        held = _STREAMED_SLOTS if streams else int(slots)
        if (sharers < 8 and held > 1) or (cluster > 1 and not streams and workload.rows > device.cores and held < 4):
            return None
        static = StaticParams(
            workload.op, workload.dtype, workload.eps, vector, threads, row_threads, cluster, held, streams
        )
        steps = ceil_div(vectors, held * sharers)
        reads = (2 if workload.op == "rms_norm" else 3) if streams else 1
        footprint = Footprint(
            blocks=ceil_div(workload.rows, block_rows) * cluster,
            threads=threads,
            registers=24 + held * vector,
            shared_bytes=2 * _REDUCTION_BYTES * (row_threads > 32),
            steps=steps,
            flops=workload.flops * steps * held * sharers / vectors,
            loaded_bytes=workload.rows * row_bytes * reads,
            peak_share=device.peak_float32_tflops / (peak_tflops(device, workload) or 1),
            duplication=reads,
        )
        return Plan(static, {"rows": workload.rows, "cols": workload.cols}, footprint)

    return plan


class _Row:
    """A thread's share of one row."""

    def __init__(self, p: Program, static: StaticParams, s: Any, at: Position, x: Array) -> None:
        self._p, self._static, self._s, self._at, self._x = p, static, s, at, x
        block, rank = p.divmod(at.block, static.cluster)
        place, lane = p.divmod(at.thread, static.row_threads)
        row = p.let(block * (static.threads // static.row_threads) + place, "row")
        self.exists = row < s.rows  # the threads of a row past the end still take part in shuffles and barriers
        self.start = p.let(minimum(row, s.rows - 1) * s.cols, "start")
        self._first = p.let((rank * static.row_threads + lane) * static.vector, "first")
        self._gap = static.cluster * static.row_threads * static.vector
        self._reductions = 0
        if not static.streams:
            self._held = self.fetch(x, self.start)

    def fetch(self, tensor: Array, start: Expr) -> Vectors:
        p, static = self._p, self._static
        vectors = Vectors(p, static.dtype, static.vector, static.slots, "loaded")
        source = Pointer(p, tensor, start + self._first)
        with p.unrolled(static.slots) as slot:
            offset = slot * self._gap
            vectors.load(slot, source + offset, self._first + offset < self._s.cols, once=tensor is self._x)
        return vectors

    def arrive(self) -> None:
        """Widen a held row. Call it after starting every other load that should be in flight beside the row's."""
        if not self._static.streams:
            self._values = self._held.widened()

    @contextmanager
    def vectors(self) -> Iterator[tuple[Array, Expr, Expr]]:
        """Go through this thread's share of the row.

        It yields the values, the place of a vector among them, and its column.
        """
        p, static, first = self._p, self._static, self._first
        span = static.slots * self._gap
        with p.loop((self._s.cols + span - 1) // span if static.streams else 1) as step:
            if static.streams:
                self._first = p.let(first + step * span, "first")
                self._values = self.fetch(self._x, self.start).widened()
            with p.unrolled(static.slots) as slot, p.when(self._first + slot * self._gap < self._s.cols):
                yield self._values, slot * static.vector, self._first + slot * self._gap
        self._first = first

    def reduce(self, term: Callable[[Expr], Expr], *, largest: bool = False, keep: bool = False) -> Expr:
        """The sum or maximum of a term over the row. With `keep`, a held row is replaced by the terms."""
        p, static = self._p, self._static
        combine, neutral = (tirx.max, _LOWEST_FLOAT) if largest else (operator.add, 0.0)
        chains = p.filled("float32", static.vector, "chains", neutral)
        with self.vectors() as (values, first, _), p.unrolled(static.vector) as at:
            value = p.let(term(values[first + at]), "term")
            chains[at] = combine(chains[at], value)
            if keep:
                values[first + at] = value
        partial = chains.run(0, static.vector)
        while len(partial) > 1:
            partial = list(map(combine, partial[::2], partial[1::2]))
        total = self._across_lanes(p.let(partial[0]), min(static.row_threads, 32), combine)
        return total if static.row_threads <= 32 else self._across_warps(total, combine)

    def _across_lanes(self, value: Expr, lanes: int, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        for bit in range(lanes.bit_length() - 1):
            value = self._p.let(combine(value, ptx.shuffle(self._p, value, 1 << bit)), "total")
        return value

    def _across_warps(self, value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        p, static, at = self._p, self._static, self._at
        board, warps = at.shared + self._reductions * _REDUCTION_BYTES, static.row_threads // 32
        self._reductions += 1
        ptx.store_shared(p, board + at.thread // 32 * 4, [value], at.thread % 32 == 0)
        address = p.let(board + (at.thread // static.row_threads * warps + at.thread % warps) * 4)
        parts = p.array("float32", static.cluster, "parts")
        if static.cluster == 1:
            ptx.sync_block(p)
            ptx.load_shared(p, [parts[0]], address)
        else:
            hopper.arrive_cluster(p)
            hopper.await_cluster(p)
            with p.unrolled(static.cluster) as rank:
                hopper.load_remote(p, [parts[rank]], address, rank)
            with p.unrolled(static.cluster - 1) as rank:
                parts[0] = combine(parts[0], parts[rank + 1])
        return self._across_lanes(parts[0], warps, combine)


def _normaliser(p: Program, static: StaticParams, row: _Row, cols: Expr) -> Callable[[Expr], Expr]:
    """Do the reductions, and give what turns a value of the row into its output, before gamma and beta."""
    if static.op == "softmax":
        peak = row.reduce(lambda x: x, largest=True)

        def shift(x: Expr) -> Expr:
            return ptx.approximate(p, "ex2", (x - peak) * math.log2(math.e))

        scale = ptx.approximate(p, "rcp", row.reduce(shift, keep=True))
        return lambda x: (shift(x) if static.streams else x) * scale
    share = p.let(const(1, "float32") / cast(cols, "float32"), "share")
    # The variance comes from centred values: a mean of squares would cancel where the mean is large.
    mean = p.let(row.reduce(lambda x: x) * share, "mean") if static.op == "layer_norm" else None

    def centre(x: Expr) -> Expr:
        return x if mean is None else x - mean

    variance = row.reduce(lambda x: centre(x) * centre(x)) * share
    scale = ptx.approximate(p, "rsqrt", variance + max(static.eps, _SMALLEST_FLOAT))
    return lambda x: centre(x) * scale


def _emit(p: Program, static: StaticParams, s: Any) -> None:
    x, out = p.tensor("x"), p.tensor("out")
    tensors = [p.tensor(name) for name in ("gamma", "beta") if p.has(name)]
    block_rows = static.threads // static.row_threads
    blocks, shared_bytes = (s.rows + block_rows - 1) // block_rows, 2 * _REDUCTION_BYTES * (static.row_threads > 32)
    resident = max(1, (1024 if static.slots * static.vector <= 32 else 512) // static.threads)
    with launch(
        p, blocks * static.cluster, static.threads, shared_bytes, cluster=static.cluster, resident=resident
    ) as at:
        row = _Row(p, static, s, at, x)
        early = [row.fetch(tensor, 0) for tensor in tensors if static.loads_scales_early]
        row.arrive()
        normalise = _normaliser(p, static, row, s.cols)
        if static.cluster > 1:  # shared memory has to outlive its readers
            hopper.arrive_cluster(p)
        scales = [vectors.widened() for vectors in early]
        with row.vectors() as (values, first, column), p.when(row.exists):
            if not early:
                scales = [ptx.load_values(p, tensor, column, static.vector, static.dtype) for tensor in tensors]
            results = p.array("float32", static.vector, "results")
            with p.unrolled(static.vector) as lane:
                result = normalise(values[first + lane])
                for scale, apply in zip(scales, (operator.mul, operator.add), strict=False):
                    result = apply(result, scale[first + lane if early else lane])
                results[lane] = result
            ptx.store_values(p, out, row.start + column, results, static.vector, static.dtype)
        if static.cluster > 1:
            hopper.await_cluster(p)


FAMILY = Family("rowwise", 1, (Rowwise,), _KNOBS, _planner, _emit)
