"""A matrix times a few vectors, on the ordinary cores.

Such a product is bound by memory, so the matrix goes from global memory straight to registers, once, with several
loads in flight for each thread. The vectors come through L1. A warp's lanes run along whichever axis of the matrix is
contiguous, and a block's warps share out k. The matrix is `b`, or `a` where n is the short side.
"""

from typing import Any, NamedTuple

from tuner.devices.roofline import peak_tflops
from tuner.kernels.cuda.gemm.finish import Finish, Output, describe_output, staged_pitch, with_split
from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.cuda.lib.launch import Position, launch
from tuner.kernels.cuda.lib.vectors import Pointer, Vectors, widest_vector, words_in
from tuner.kernels.family import Family, Footprint, Knobs, Plan, Planner, ceil_div, oversized, splits_evenly
from tuner.kernels.program import Array, Expr, Program, minimum
from tuner.ops.gated_matmul import GatedMatmul, split_gate, weight_names
from tuner.ops.matmul import Matmul
from warmtune._runtime.device import Device
from warmtune._runtime.dtypes import size_in_bytes

_KNOBS = {
    "row_threads": (8, 32),
    "thread_n": (1, 2, 4),
    "stages": (2, 4, 8),
    "warps": (1, 4, 8),
    "split_k": (1, 2, 4, 8, 16, 32),
}
_MOST_VECTORS = {"float32": 8, "tf32": 4, "16-bit": 2, "8-bit": 2}
"""With more, the arithmetic or the tensor cores' lead over it starts to count."""
_MAX_REGISTERS = 168


class StaticParams(NamedTuple):
    dtype: str
    output: Output
    swapped: bool
    """The matrix is `a`, so the sums are the transpose of the output."""
    rows: int
    """How many vectors there are."""
    k_major: bool
    vector: int
    """The elements of the matrix in one load."""
    short_vector: int
    """The elements of a vector in one load."""
    row_threads: int
    """The lanes that read neighbours in memory."""
    thread_n: int
    stages: int
    """The loads in flight from each of a thread's lines of the matrix."""
    warps: int

    @property
    def piece(self) -> tuple[int, int]:
        """The columns and the terms of k that a thread takes in one stage."""
        return (self.thread_n, self.vector) if self.k_major else (self.vector, 1)

    @property
    def k_lanes(self) -> int:
        """The lanes that add to the same sums."""
        return self.row_threads if self.k_major else 32 // self.row_threads

    @property
    def columns(self) -> int:
        return 32 // self.k_lanes * self.piece[0]

    @property
    def stage_depth(self) -> int:
        return self.warps * self.k_lanes * self.piece[1]

    @property
    def sums(self) -> int:
        return self.rows * self.output.products * self.piece[0]

    @property
    def registers(self) -> int:
        matrix = self.output.products * self.thread_n * words_in(self.vector, self.dtype)
        vectors = self.rows * self.piece[1] // self.short_vector * words_in(self.short_vector, self.dtype)
        return 24 + self.sums + self.stages * (matrix + vectors) + self.vector

    @property
    def pitch(self) -> int:
        return staged_pitch(self.columns * self.output.products)

    @property
    def shared_bytes(self) -> int:
        return self.warps * self.rows * self.pitch


def _planner(workload: Matmul | GatedMatmul, device: Device) -> Planner | None:
    w, gate = split_gate(workload)
    assert isinstance(w, Matmul)
    swapped = w.n < w.m and not gate
    sides = [(w.m, not w.transpose_a or w.m == 1), (w.n, w.transpose_b or w.n == 1)]
    (rows, short_k_major), (length, k_major) = sides[::-1] if swapped else sides
    if rows > _MOST_VECTORS[w.arithmetic]:
        return None
    vector = widest_vector(w.k if k_major else length, w.dtype)
    fixed = (swapped, rows, k_major, vector, vector if k_major and short_k_major else 1)
    output, sizes = describe_output(w, gate)
    sizes |= {"batch": w.batch, "length": length, "k": w.k}
    sizes |= {"row_stride": w.k if short_k_major else 1, "term_stride": 1 if short_k_major else rows}
    lanes_in_a_line = ceil_div(w.k if k_major else length, vector)

    def plan(knobs: Knobs) -> Plan | None:
        split, row_threads, thread_n = knobs["split_k"], knobs["row_threads"], knobs["thread_n"]
        if oversized(row_threads, lanes_in_a_line, _KNOBS["row_threads"]) or thread_n > (length if k_major else 1):
            return None
        if k_major and row_threads < 32 and lanes_in_a_line > 256:  # long lines are best read by whole warps
            return None
        if (finish := with_split(output._replace(vector=1), sizes["outputs"], split, device)) is None:
            return None
        static = StaticParams(w.dtype, finish[0], *fixed, row_threads, thread_n, knobs["stages"], knobs["warps"])
        depth, tiles = static.stages * static.stage_depth, w.batch * ceil_div(length, static.columns)
        if static.registers > _MAX_REGISTERS or (depth >= 2 * w.k and (static.warps > 1 or static.stages > 2)):
            return None
        if not splits_evenly(ceil_div(w.k, depth), split) or (split > 1 and tiles * split > 16 * device.cores):
            return None
        steps = ceil_div(ceil_div(w.k, depth), split)
        terms = tiles * split * steps * depth
        footprint = Footprint(
            blocks=tiles * split,
            threads=32 * static.warps,
            registers=static.registers,
            shared_bytes=static.shared_bytes,
            steps=steps,
            flops=2.0 * terms * rows * static.columns * output.products,
            loaded_bytes=terms * static.columns * output.products * size_in_bytes(w.dtype),
            peak_share=device.peak_float32_tflops / (peak_tflops(device, w) or 1),
            launches=1 + (static.output.split == "workspace"),
        )
        return Plan(static, sizes | {"split_k": split, "steps": steps}, footprint, finish[1])

    return plan


class _Kernel:
    def __init__(self, p: Program, static: StaticParams, s: Any) -> None:
        self._p, self._static, self._s = p, static, s
        self._vectors = p.tensor("b" if static.swapped else "a")
        self._matrices = [p.tensor(name) for name in (("a",) if static.swapped else weight_names(static.output.gate))]

    def write(self) -> None:
        p, static, s, threads = self._p, self._static, self._s, 32 * self._static.warps
        finish = Finish(p, static.output, s, static.columns * static.output.products, threads)
        by_split, by_tiles = Divisor(p, s.split_k), Divisor(p, ceil_div(s.length, static.columns))
        blocks, resident = s.batch * by_tiles.size * s.split_k, min(16, max(1, 65536 // (threads * _MAX_REGISTERS)))
        with launch(p, blocks, threads, static.shared_bytes, cluster=finish.cluster, resident=resident) as at:
            tile, part = by_split.divmod(at.block)
            batch, tile = by_tiles.divmod(tile)
            first = p.let(tile * static.columns, "first")

            def locate(row: Expr, column: Expr) -> tuple[Expr, Expr, Expr]:
                column = p.let(first + column, "column")
                place = column * static.rows + row if static.swapped else row * s.length + column
                return column < s.length, batch * static.rows * s.length + place, row if static.swapped else column

            warp, lane = p.divmod(at.thread, 32)
            line, along = p.divmod(lane, static.row_threads)
            column_lane, k_lane = (line, along) if static.k_major else (along, line)
            own = p.let(column_lane * static.piece[0], "own")
            first_k = part * s.steps * static.stages * static.stage_depth
            first_k = p.let(first_k + (warp * static.k_lanes + k_lane) * static.piece[1], "first_k")
            finish.prefetch(at.thread, threads, static.rows, locate)
            sums = self._multiply(batch, first + own, first_k)
            self._add_lanes(sums)
            self._stage(sums, at.shared + warp * static.rows * static.pitch + 4 * own, k_lane < 1)
            self._add_warps(at)
            finish.store(at.thread, at.shared, static.rows, locate, part)
        finish.add_partial_sums()

    def _multiply(self, batch: Expr, column: Expr, first_k: Expr) -> Array:
        """A thread's sums, by row, matrix and column. Columns past the end repeat the last, and are never stored."""
        p, static, s = self._p, self._static, self._s
        if static.k_major:
            starts = [minimum(column + line, s.length - 1) * s.k for line in range(static.thread_n)]
        else:
            starts = [minimum(column, s.length - static.vector)]
        lines = [Pointer(p, matrix, batch * s.length * s.k + start) for matrix in self._matrices for start in starts]
        vectors = Pointer(p, self._vectors, batch * static.rows * s.k)
        sums, (columns, terms) = p.filled(ptx.sum_dtype(static.dtype), static.sums, "sums"), static.piece
        width = columns * static.output.products
        with p.loop(s.steps, "step") as step:
            first = p.let(first_k + step * (static.stages * static.stage_depth), "k")
            stages = [self._fetch(lines, vectors, first, stage * static.stage_depth) for stage in range(static.stages)]
            for stage in stages:
                weights, values = (each.widened() for each in stage)
                with p.unrolled(terms) as k, p.unrolled(static.rows) as i, p.unrolled(width) as j:
                    sums[i * width + j] = sums[i * width + j] + values[i * terms + k] * weights[j * terms + k]
        return sums

    def _fetch(self, lines: list[Pointer], vectors: Pointer, k: Expr, ahead: int) -> tuple[Vectors, Vectors]:
        """Start one stage's loads, from the matrices and from the vectors."""
        p, static, s = self._p, self._static, self._s
        exists, stride = p.let(k + ahead < s.k, "exists"), 1 if static.k_major else s.length
        weights = Vectors(p, static.dtype, static.vector, len(lines), "weights")
        for slot, line in enumerate(lines):
            weights.load(slot, line + k * stride + ahead * stride, exists, once=True)
        loads = static.piece[1] // static.short_vector
        values = Vectors(p, static.dtype, static.short_vector, static.rows * loads, "values")
        stride = 1 if static.short_vector > 1 or static.rows == 1 else s.term_stride
        with p.unrolled(static.rows) as row, p.unrolled(loads) as term:
            source = vectors + k * stride + (row * s.row_stride + (ahead + term) * stride)
            values.load(row * loads + term, source, exists)
        return weights, values

    def _add_lanes(self, sums: Array) -> None:
        p, static = self._p, self._static
        for level in range(static.k_lanes.bit_length() - 1):
            with p.unrolled(static.sums) as at:
                sums[at] = sums[at] + ptx.shuffle(p, sums[at], (1 if static.k_major else static.row_threads) << level)

    def _stage(self, sums: Array, corner: Expr, leads: Expr) -> None:
        p, static, products, columns = self._p, self._static, self._static.output.products, self._static.piece[0]
        with p.when(leads), p.unrolled(static.rows) as row, p.unrolled(products) as half, p.unrolled(columns) as j:
            address = corner + row * static.pitch + 4 * (half * static.columns + j)
            ptx.store_shared(p, address, [sums[(row * products + half) * columns + j]])

    def _add_warps(self, at: Position) -> None:
        """Add every warp's staged sums to the first warp's."""
        p, static = self._p, self._static
        if static.warps == 1:
            return
        ptx.sync_block(p)
        width, threads = static.columns * static.output.products, 32 * static.warps
        with p.loop(ceil_div(static.rows * width, threads)) as turn:
            row, column = p.divmod(turn * threads + at.thread, width)
            address = p.let(at.shared + row * static.pitch + 4 * column, "address")
            with p.when(row < static.rows):
                parts = p.array(static.output.sum_dtype, static.warps, "parts")
                with p.unrolled(static.warps) as warp:
                    ptx.load_shared(p, [parts[warp]], address + warp * static.rows * static.pitch)
                ptx.store_shared(p, address, [sum(parts.run(1, static.warps - 1), parts[0])])


def _emit(p: Program, static: StaticParams, s: Any) -> None:
    _Kernel(p, static, s).write()


FAMILY = Family("gemv", 1, (Matmul, GatedMatmul), _KNOBS, _planner, _emit)
