"""Random inputs, the right answers for them in float64, and how far from those a kernel may be.

An input is held as a block that repeats to fill the tensor. Answers for a sample of the outputs then cost
milliseconds at any size, and a device can make its own copy of a large input.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tuner.workload import Conv2d, Matmul, Rowwise, Tensor, Workload

Array = NDArray[Any]

_PERIODS = (16381, 16369, 16363, 16361)
"""One for each input. They are primes, so that no stride or tile size lines up with them."""
_ROUNDOFF = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}
_SMALLEST_STEP = {"float32": 2.0**-126, "float16": 2.0**-24, "bfloat16": 2.0**-126}


@dataclass(frozen=True)
class Answers:
    indices: Array
    """Into the flattened output."""
    values: Array
    dtype: str
    noise: float
    """The root-mean-square error that a right kernel may have before it rounds its output."""

    def mismatch(self, found: Array) -> str | None:
        """What is wrong with the outputs found at `indices`, or None if they are right."""
        with np.errstate(invalid="ignore", over="ignore"):
            found = found.astype(np.float64)
            excess = np.nan_to_num(np.abs(found - self.values), nan=1e100, posinf=1e100)
        if self.dtype != "int32":
            excess = np.maximum(excess - _ROUNDOFF[self.dtype] * np.abs(self.values) - _SMALLEST_STEP[self.dtype], 0)
        worst = int(np.argmax(excess))
        if excess[worst] <= 8 * self.noise and _rms(excess) <= self.noise * (1 + 3 / math.sqrt(excess.size)):
            return None
        return (
            f"output {self.indices[worst]} is {found[worst]:.7g}, not {self.values[worst]:.7g}; "
            f"{np.count_nonzero(excess > self.noise)} of the {excess.size} checked are off by over {self.noise:.2g}"
        )


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def random_inputs(workload: Workload, seed: int | None = None) -> list[Array]:
    """Whole inputs, in `main`'s order."""
    rng = np.random.default_rng(seed)
    return [_draw(workload, tensor, tensor.size, rng).reshape(tensor.shape) for tensor in workload.tensors[:-1]]


def expected(workload: Workload, inputs: Sequence[Array]) -> Array:
    """The whole output, in float64. For small workloads."""
    answers = _answers(workload, inputs, *(np.arange(size) for size in _axes(workload)))
    out = np.empty(workload.tensors[-1].size)
    out[answers.indices] = answers.values
    return out.reshape(workload.tensors[-1].shape)


def mismatch(workload: Workload, inputs: Sequence[Array], out: Array) -> str | None:
    """Checks every element of a small output: what is wrong with it, or None if it is right."""
    answers = _answers(workload, inputs, *(np.arange(size) for size in _axes(workload)))
    return answers.mismatch(out.reshape(-1)[answers.indices])


def sampled_case(workload: Workload, seed: int | None = None, *, thorough: bool = False) -> tuple[list[Array], Answers]:
    """A block for each input, and answers on a random grid of outputs that includes the first and last of each axis."""
    rng = np.random.default_rng(seed)
    inputs = zip(workload.tensors[:-1], _PERIODS, strict=False)
    blocks = [_draw(workload, tensor, min(tensor.size, period), rng) for tensor, period in inputs]
    batch, m, n = _axes(workload)
    lines = min(max(2**18 // workload.gemm.k, 8), 96) * (2 if thorough else 1)
    if isinstance(workload, Rowwise):
        counts = (1, lines // 4, 512)
    else:
        batches = min(batch, max(2, lines // 32, lines // (m + n)))
        lines = max(lines // batches, 4)
        counts = (batches, max(lines // 2, lines - n), max(lines // 2, lines - m))
    picks = [_pick(size, count, rng) for size, count in zip((batch, m, n), counts, strict=True)]
    if isinstance(workload, Conv2d):  # an image's other two corners
        picks[1] = np.union1d(picks[1], [workload.out_width - 1, m - workload.out_width])
    return blocks, _answers(workload, blocks, *picks)


def _axes(workload: Workload) -> tuple[int, int, int]:
    return (1, workload.rows, workload.cols) if isinstance(workload, Rowwise) else workload.gemm[:3]


def _pick(size: int, count: int, rng: np.random.Generator) -> Array:
    """Both ends, and one index from each of equal stretches between them."""
    if size <= count:
        return np.arange(size)
    between = (np.arange(count - 2) + rng.random(count - 2)) * size / max(count - 2, 1)
    return np.union1d(between.astype(np.int64), [0, size - 1])


def _draw(workload: Workload, tensor: Tensor, count: int, rng: np.random.Generator) -> Array:
    if tensor.dtype in ("int8", "int32"):
        bound = 128 if tensor.dtype == "int8" else 2**15
        return rng.integers(-bound, bound, count).astype(tensor.dtype)
    values = (rng.random(count, dtype=np.float32) - 0.5) * math.sqrt(12)
    if tensor.name in ("a", "b"):
        values *= workload.gemm.k**-0.25  # sums come out near 1, where the activations bend
    elif tensor.name == "x":
        # Far below zero, a softmax fails if it skips the maximum or pads a row with zeros.
        values += -100 if workload.op == "softmax" else 0.5
    return values.astype(numpy_dtype(tensor.dtype))


def _answers(workload: Workload, inputs: Sequence[Array], batches: Array, rows: Array, cols: Array) -> Answers:
    blocks = {t.name: x.reshape(-1).astype(np.float64) for t, x in zip(workload.tensors[:-1], inputs, strict=True)}
    if isinstance(workload, Rowwise):
        return _rowwise(workload, blocks, rows, cols)
    operands = _matmul_operands if isinstance(workload, Matmul) else _conv_operands
    a, b, indices, channels = operands(workload, blocks, batches[:, None], rows, cols)  # type: ignore[arg-type]
    values = a @ b.transpose(0, 2, 1)
    for step in workload.epilogue:
        if step in ("bias", "residual"):
            values = values + blocks[step].take(channels if step == "bias" else indices, mode="wrap")
        else:
            values = _activate(step, values)
    scale = _rms(blocks["a"]) * _rms(blocks["b"]) * math.sqrt(workload.gemm.k)
    scale = max([scale, *(_rms(blocks[name]) for name in ("bias", "residual") if name in blocks)])
    return Answers(indices.reshape(-1), values.reshape(-1), workload.out_dtype, scale * _relative_noise(workload))


def _relative_noise(workload: Matmul | Conv2d) -> float:
    """Dropping s of the k terms of each sum makes an error of √(s/k) on this scale, which has to lie above it."""
    if workload.dtype == "int8":
        return 0.0
    k, roundoff = workload.gemm.k, _ROUNDOFF[workload.dtype]
    summing = _ROUNDOFF["float32"] * (math.sqrt(k) + 16)
    # Winograd and FFT convolution round their transformed operands, and the inverse transform magnifies that.
    transformed = isinstance(workload, Conv2d) and workload.kernel != (1, 1)
    if workload.dtype == "float32" and not workload.allow_tf32:
        return summing + 2e-5 * transformed
    summing += _ROUNDOFF["float32"] * k / 16  # tensor cores truncate, so their errors add up instead of cancelling
    if workload.allow_tf32:
        return summing + (3e-3 if transformed else 1.5e-3)
    return summing + 1e-4 + 2.5 * roundoff * transformed


def _gather(block: Array, starts: Array, offsets: Array) -> Array:
    """The tensor's elements at each start plus each offset, with no division for each element."""
    return np.asarray(np.tile(block, 2)[(starts % block.size)[..., None] + offsets % block.size])


def _matmul_operands(
    w: Matmul, blocks: dict[str, Array], batches: Array, rows: Array, cols: Array
) -> tuple[Array, Array, Array, Array]:
    """The rows of a, the columns of b, and each output's index and channel."""
    terms = np.arange(w.k)
    a_row, a_term = (1, w.m) if w.transpose_a else (w.k, 1)
    b_col, b_term = (w.k, 1) if w.transpose_b else (1, w.n)
    a = _gather(blocks["a"], batches * w.m * w.k + rows * a_row, terms * a_term)
    b = _gather(blocks["b"], batches * w.n * w.k + cols * b_col, terms * b_term)
    return a, b, ((batches * w.m + rows) * w.n)[..., None] + cols, cols


def _conv_operands(
    w: Conv2d, blocks: dict[str, Array], groups: Array, pixels: Array, filters: Array
) -> tuple[Array, Array, Array, Array]:
    def strides(tensor: Tensor) -> list[int]:
        """Of the leading axis, the channel, the row and the column."""
        order = (0, 1, 2, 3) if w.layout == "NCHW" else (0, 3, 1, 2)
        return [math.prod(tensor.shape[axis + 1 :]) for axis in order]

    data, weights, out = (strides(w.tensors[i]) for i in (0, 1, -1))
    depth = w.in_channels // w.groups
    channel, tap_y, tap_x = np.unravel_index(np.arange(w.gemm.k), (depth, *w.kernel))
    image, out_y, out_x = np.unravel_index(pixels, (w.batch, w.out_height, w.out_width))
    top, left = out_y * w.stride[0] - w.padding[0], out_x * w.stride[1] - w.padding[1]
    down, right = tap_y * w.dilation[0], tap_x * w.dilation[1]
    y, x = top[:, None] + down, left[:, None] + right
    starts = image * data[0] + groups * depth * data[1] + top * data[2] + left * data[3]
    a = _gather(blocks["a"], starts, channel * data[1] + down * data[2] + right * data[3])
    a *= (y >= 0) & (y < w.height) & (x >= 0) & (x < w.width)
    channels = groups * w.gemm.n + filters
    b = _gather(blocks["b"], channels * weights[0], channel * weights[1] + tap_y * weights[2] + tap_x * weights[3])
    indices = (image * out[0] + out_y * out[2] + out_x * out[3])[:, None] + channels[:, None] * out[1]
    return a, b, indices, channels[:, None]


def _activate(name: str, x: Array) -> Array:
    if name == "gelu":
        return np.asarray(x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2)
    if name == "silu":
        return np.asarray(x * (1 + np.tanh(x / 2)) / 2)
    return np.asarray(np.clip(x, 0, 6 if name == "relu6" else None))


def _rowwise(w: Rowwise, blocks: dict[str, Array], rows: Array, cols: Array) -> Answers:
    x = _gather(blocks["x"], rows * w.cols, np.arange(w.cols))
    if w.op == "softmax":
        x = np.exp(x - x.max(axis=1, keepdims=True))
        values = x[:, cols] / x.sum(axis=1, keepdims=True)
        scale, cancelling = _rms(values), 0.0
    else:
        mean = x.mean(axis=1, keepdims=True) if w.op == "layer_norm" else 0.0
        x = x - mean
        spread = np.maximum(np.sqrt((x * x).mean(axis=1, keepdims=True) + w.eps), 1e-30)
        values = x[:, cols] / spread * blocks["gamma"].take(cols, mode="wrap")
        if "beta" in blocks:
            values += blocks["beta"].take(cols, mode="wrap")
        scale = max(_rms(values), _rms(blocks["gamma"]))
        # In a short row whose values lie close together, the rounding of the mean is large beside their spread.
        cancelling = float(np.max(np.abs(mean) / spread * x.any(axis=1, keepdims=True)))
    noise = 2e-5 + _ROUNDOFF["float32"] * (math.sqrt(w.cols) + cancelling) + _ROUNDOFF[w.dtype] / 4
    return Answers((rows[:, None] * w.cols + cols).reshape(-1), values.reshape(-1), w.dtype, scale * noise)


def _rms(values: Array) -> float:
    return math.sqrt(np.mean(np.square(values)))
