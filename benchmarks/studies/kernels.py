"""Three Triton kernels to tune: a matmul, causal attention and an RMS norm, with their configs and shapes."""
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from warmtune._studies.offline import sample
from warmtune._triton.configs import make_config

Launch = Callable[[Any], object]
"""Calls a tuned kernel on tensors that were made beforehand."""


@triton.jit
def matmul(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    # Bands of eight tiles of rows are walked column by column, so that they share their operands in L2.
    band, within = tl.program_id(0) // (8 * tl.cdiv(N, BN)), tl.program_id(0) % (8 * tl.cdiv(N, BN))
    height = tl.minimum(tl.cdiv(M, BM) - 8 * band, 8)
    rows = (8 * band + within % height) * BM + tl.arange(0, BM)
    columns = (within // height) * BN + tl.arange(0, BN)
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        depth = start + tl.arange(0, BK)
        left = tl.load(a + rows[:, None] * K + depth[None, :], (rows[:, None] < M) & (depth[None, :] < K), 0.0)
        right = tl.load(b + depth[:, None] * N + columns[None, :], (depth[:, None] < K) & (columns[None, :] < N), 0.0)
        total = tl.dot(left, right, total)
    tl.store(c + rows[:, None] * N + columns[None, :], total, (rows[:, None] < M) & (columns[None, :] < N))


@triton.jit
def attention(q, k, v, out, heads, length, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    head, tile = tl.program_id(0) * length * D, tl.num_programs(1) - 1 - tl.program_id(1)
    rows, across = tile * BM + tl.arange(0, BM), tl.arange(0, D)[None, :]
    queries = tl.load(q + head + rows[:, None] * D + across, rows[:, None] < length, 0.0)
    peak = tl.full((BM,), -1e30, tl.float32)
    weight = tl.zeros((BM,), tl.float32)
    total = tl.zeros((BM, D), tl.float32)
    for start in range(0, tl.minimum((tile + 1) * BM, length), BN):
        seen = start + tl.arange(0, BN)
        keys = tl.load(k + head + seen[:, None] * D + across, seen[:, None] < length, 0.0)
        values = tl.load(v + head + seen[:, None] * D + across, seen[:, None] < length, 0.0)
        scores = tl.dot(queries, tl.trans(keys)) * (1.44269504 / D**0.5)
        scores = tl.where(seen[None, :] <= rows[:, None], scores, -1e30)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        weight = weight * decay + tl.sum(shares, 1)
        total = tl.dot(shares.to(tl.float16), values, total * decay[:, None])
        peak = new_peak
    tl.store(out + head + rows[:, None] * D + across, total / weight[:, None], rows[:, None] < length)


@triton.jit
def norm(x, gain, out, rows, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    squares = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        part = tl.load(x + row * width + column, (row < rows) & (column < width), 0.0).to(tl.float32)
        squares += part * part
    scale = tl.rsqrt(tl.sum(squares, 1) / width + 1e-6)[:, None]
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        inside = (row < rows) & (column < width)
        scaled = tl.load(x + row * width + column, inside) * scale * tl.load(gain + column, column < width)
        tl.store(out + row * width + column, scaled, inside)


def _random(*shape: int) -> Any:
    return torch.randn(shape, dtype=torch.float16, device="cuda" if torch.cuda.is_available() else "cpu")


def _call_matmul(m: int, n: int, k: int) -> Launch:
    a, b, c = _random(m, k), _random(k, n), _random(m, n)
    return lambda kernel: kernel[lambda t: (triton.cdiv(m, t["BM"]) * triton.cdiv(n, t["BN"]),)](a, b, c, m, n, k)


def _call_attention(heads: int, length: int) -> Launch:
    tensors = _random(4, heads, length, 64)
    return lambda kernel: kernel[lambda t: (heads, triton.cdiv(length, t["BM"]))](*tensors, heads, length, D=64)


def _call_norm(rows: int, width: int) -> Launch:
    x, gain, out = _random(rows, width), _random(width), _random(rows, width)
    return lambda kernel: kernel[lambda t: (triton.cdiv(rows, t["ROWS"]),)](x, gain, out, rows, width)


class Case(NamedTuple):
    kernel: Any
    key: list[str]
    call: Callable[..., Launch]
    shapes: Sequence[tuple[int, ...]]
    """The first is tuned from nothing and again after an edit. The last is the new shape."""
    space: Mapping[str, Sequence[int]]

    def configs(self) -> list[Any]:
        return list(map(make_config, sample(self.space, 4096)))


CASES = {
    "matmul": Case(
        matmul,
        ["M", "N", "K"],
        _call_matmul,
        [(2048, 4096, 4096), (256, 4096, 4096), (1024, 1024, 2048), (4096, 2048, 1024), (1536, 3072, 2048)],
        {"BM": [32, 64, 128], "BN": [64, 128], "BK": [64, 128], "num_warps": [4, 8], "num_stages": [2, 3, 4, 5]},
    ),
    "attention": Case(
        attention,
        ["heads", "length"],
        _call_attention,
        [(32, 2048), (64, 512), (16, 4096), (128, 1024), (48, 1536)],
        {"BM": [32, 64, 128], "BN": [32, 64, 128], "num_warps": [4, 8], "num_stages": [2, 3, 4]},
    ),
    "norm": Case(
        norm,
        ["rows", "width"],
        _call_norm,
        [(8192, 4096), (2048, 8192), (16384, 1024), (4096, 2048), (6144, 3072)],
        {"ROWS": [1, 2, 4], "BLOCK": [256, 512, 1024, 2048, 4096], "num_warps": [2, 4, 8, 16]},
    ),
}
