"""Matmul and implicit-GEMM convolution on the ordinary cores: float32, and whatever tensor cores cannot take.

Tiles reach shared memory as 32-bit elements (see `tiled`). Each thread keeps a small block of sums in registers, and
reads its operands four at a time along whichever axis is contiguous there.
"""

from typing import Any

from tuner.devices.roofline import peak_tflops
from tuner.kernels.cuda.gemm.linear_forms import is_left_to_wgmma
from tuner.kernels.cuda.gemm.tile_loader import Tile
from tuner.kernels.cuda.gemm.tiled import StaticParams, TiledPlanner, emit_tiled
from tuner.kernels.cuda.lib import ptx
from tuner.kernels.family import Family, Knobs, Plan, Planner, oversized
from tuner.kernels.products import LINEARS, PRODUCTS
from tuner.kernels.program import Expr, Program
from tuner.ops.gated_matmul import GatedMatmul
from tuner.ops.lib.linear import Linear
from tuner.ops.lib.product import Product
from warmtune._runtime.device import Device

_KNOBS = {
    "tile_m": (16, 32, 64, 128),
    "tile_n": (16, 32, 64, 128),
    "k_bytes": (32, 64, 128),
    "thread_m": (4, 8),
    "thread_n": (4, 8),
    "stages": (2, 3, 4),
    "split_k": (1, 2, 4, 8, 16, 32),
}


def _suits_tensor_cores(device: Device, common: TiledPlanner) -> bool:
    workload = common.product
    _, m, n, k = workload.gemm
    if device.sm < 80 or workload.arithmetic == "float32" or min(n, k) < 8:
        return False
    # `mma` gives its smallest tile one warp, whose lanes cannot span a line of 64 bytes that are loaded one by one.
    bytewise = workload.dtype == "int8" and any(side.k_major and side.vector < 4 for side in common.operands)
    return not (bytewise and max(m, n) <= 16)


def _planner(workload: Product | GatedMatmul | Linear, device: Device) -> Planner | None:
    if is_left_to_wgmma(workload, device):
        return None
    if _suits_tensor_cores(device, TiledPlanner(workload, device, tensor_cores=True)):
        return None
    common = TiledPlanner(workload, device, tensor_cores=False)
    peak_share = device.peak_float32_tflops / peak_tflops(device, workload) if peak_tflops(device, workload) else 1.0

    def plan(knobs: Knobs) -> Plan | None:
        rows, piece = (knobs["tile_m"], knobs["tile_n"]), (knobs["thread_m"], knobs["thread_n"])
        threads = rows[0] * rows[1] // (piece[0] * piece[1])
        if not 32 <= threads <= 256 or oversized(knobs["k_bytes"], 4 * common.sizes["k"], _KNOBS["k_bytes"]):
            return None
        if threads > 32 and any(oversized(knobs[f"tile_{x}"], common.extents[x], _KNOBS[f"tile_{x}"]) for x in "mn"):
            return None
        a, b = (
            Tile.of(operand, count, knobs["k_bytes"] // 4, common.product.dtype, 4, operand.k_major, device.sm)
            for operand, count in zip(common.operands, rows, strict=True)
        )
        return common.plan((a, b), threads, piece, knobs["stages"], knobs["split_k"], peak_share)

    return plan


class _Multiplier:
    def __init__(self, p: Program, static: StaticParams, thread: Expr) -> None:
        self._p, self._static = p, static
        self._places = p.divmod(thread, static.tiles[1].rows // static.piece[1])
        self._sums = p.filled(static.output.sum_dtype, static.piece[0] * static.piece[1], "sums")
        self._values = [[p.array(self._sums.dtype, size * 4, "values") for size in static.piece] for _ in range(2)]
        self.slices = static.tiles[0].depth // 4

    def _row(self, side: int, index: Expr) -> Expr:
        """Which of an operand's rows is this thread's `index`th: neighbouring threads read neighbouring banks."""
        tile, place = self._static.tiles[side], self._places[side]
        threads = tile.rows // self._static.piece[side]
        return index * threads + place if tile.k_major else (index // 4 * threads + place) * 4 + index % 4

    def read(self, a: Expr, b: Expr, index: int) -> None:
        p, static, k = self._p, self._static, 4 * index
        for side, (shared, tile, values) in enumerate(zip((a, b), static.tiles, self._values[index % 2], strict=True)):
            with p.unrolled(static.piece[side]) as at:
                if tile.k_major:
                    ptx.load_shared(p, values.run(at * 4, 4), shared + tile.offset(self._row(side, at), k))
                else:
                    first, depth = at // 4 * 4, at % 4
                    registers = [values[(first + row) * 4 + depth] for row in range(4)]
                    ptx.load_shared(p, registers, shared + tile.offset(self._row(side, first), k + depth))

    def multiply(self, index: int) -> None:
        p, (rows, columns), (left, right), sums = self._p, self._static.piece, self._values[index % 2], self._sums
        with p.unrolled(4) as k, p.unrolled(rows) as i, p.unrolled(columns) as j:
            sums[i * columns + j] = sums[i * columns + j] + left[i * 4 + k] * right[j * 4 + k]

    def stage(self, staged: Expr, pitch: int) -> None:
        p, (rows, columns) = self._p, self._static.piece
        run = 1 if self._static.tiles[1].k_major else 4
        with p.unrolled(rows) as i, p.unrolled(columns // run) as j:
            address = staged + self._row(0, i) * pitch + self._row(1, j * run) * 4
            ptx.store_shared(p, address, self._sums.run(i * columns + j * run, run))


def _emit(p: Program, static: StaticParams, s: Any) -> None:
    emit_tiled(p, static, s, _Multiplier)


FAMILY = Family("simt", 1, (*PRODUCTS, *LINEARS), _KNOBS, _planner, _emit)
