"""How far apart two workloads or two devices are, for a search that wants to start from the nearest."""

import math

from tuner.workload import ITEM_BYTES, Conv2d, Matmul, Rowwise, Workload
from warmtune._runtime.device import Device

DIMENSIONS = 16
_WIDEST_TILE = 256
"""Beyond it, a side no longer limits the choice of tile, and counts only through the output's size."""


def comparable(workload: Workload) -> str:
    """Only workloads with equal values can be neighbours."""
    return "rowwise" if isinstance(workload, Rowwise) else "product"


def coordinates(workload: Workload) -> tuple[float, ...]:
    """The workload as a point. A distance of 1 is about one doubling of a size that matters."""
    point = _rowwise(workload) if isinstance(workload, Rowwise) else _product(workload)
    return point + (0.0,) * (DIMENSIONS - len(point))


def distance(a: Workload, b: Workload) -> float:
    return math.dist(coordinates(a), coordinates(b)) if comparable(a) == comparable(b) else math.inf


def device_distance(a: Device, b: Device) -> float:
    """What is added to the distance between workloads when their devices differ."""
    if a.kind != b.kind:
        return math.inf
    return (
        0.25 * (a.toolchain != b.toolchain)
        + 0.5 * (a.id != b.id)
        + 2.0 * (a.arch != b.arch)
        + 0.5 * abs(math.log2(a.cores / b.cores))
    )


def _product(workload: Matmul | Conv2d) -> tuple[float, ...]:
    """A convolution is placed by its GEMM view, so that a 1×1 convolution lies beside its matmul."""
    batch, m, n, k = workload.gemm
    runs: tuple[int, ...]
    if isinstance(workload, Matmul):
        a_along_k, b_along_k, taps, stride = not workload.transpose_a, workload.transpose_b, 1, 1
        runs = (k if a_along_k else m, k if b_along_k else n, n)
    else:
        a_along_k, b_along_k = workload.layout == "NHWC", True
        taps, stride = math.prod(workload.kernel), math.prod(workload.stride)
        runs = (k // taps, n) if a_along_k else (workload.width, k)
    return (
        0.7 * math.log2(batch * m * n),
        0.7 * math.log2(min(m, _WIDEST_TILE)),
        0.7 * math.log2(min(n, _WIDEST_TILE)),
        0.2 * math.log2(m / n),
        0.6 * math.log2(k),
        0.4 * math.log2(taps),
        0.1 * math.log2(stride),
        0.8 * a_along_k,
        0.5 * b_along_k,
        0.6 * _alignment(workload, *runs),
        2.0 * math.log2(ITEM_BYTES[workload.dtype]),
        3.0 * (workload.dtype == "float32" and not workload.allow_tf32),
        0.1 * (workload.dtype == "bfloat16"),
        0.3 * ("residual" in workload.epilogue) + 0.05 * len(workload.epilogue),
        0.3 * any(step in ("gelu", "silu") for step in workload.epilogue),
        0.3 * workload.constant_weights,
    )


def _rowwise(workload: Rowwise) -> tuple[float, ...]:
    return (
        0.4 * math.log2(workload.rows),
        1.0 * math.log2(workload.cols),
        0.6 * _alignment(workload, workload.cols),
        1.0 * math.log2(ITEM_BYTES[workload.dtype]),
        0.1 * (workload.dtype == "bfloat16"),
        0.5 * (workload.op == "softmax"),
        0.3 * (workload.op == "layer_norm"),
    )


def _alignment(workload: Workload, *runs: int) -> float:
    """The log of the widest load, up to 16 bytes, that divides each contiguous run of elements."""
    return math.log2(math.gcd(16, *(run * ITEM_BYTES[workload.dtype] for run in runs)))
