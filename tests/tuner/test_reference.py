import math
import tracemalloc

import numpy as np
import pytest

from tests.fixtures import CPU
from tuner.devices.limits import refusal
from tuner.ops import parse_workload
from tuner.ops.lib import reference
from warmtune._runtime.dtypes import numpy_dtype

CONV = {"op": "conv2d", "batch": 2, "height": 9, "width": 7, "in_channels": 6, "out_channels": 4, "kernel": [3, 2]}


def rounded(workload, values):
    return values.astype(numpy_dtype(workload.outputs[0].dtype))


def direct_conv(w, data, weights):
    if w.layout == "NHWC":
        data, weights = data.transpose(0, 3, 1, 2), weights.transpose(0, 3, 1, 2)
    data = np.pad(data.astype(float), ((0, 0), (0, 0), w.padding[0::2], w.padding[1::2]))
    windows = np.lib.stride_tricks.sliding_window_view(data, w.span, axis=(2, 3))
    windows = windows[:, :, :: w.stride[0], :: w.stride[1], :: w.dilation[0], :: w.dilation[1]]
    pairs = zip(np.split(windows, w.groups, axis=1), np.split(weights.astype(float), w.groups), strict=True)
    out = np.concatenate([np.einsum("ncyxij,ocij->noyx", x, f) for x, f in pairs], axis=1)
    return out.transpose(0, 2, 3, 1) if w.layout == "NHWC" else out


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_convolution_matches_sliding_windows(layout):
    extras = {"stride": [2, 1], "dilation": [1, 2], "padding": [1, 0, 2, 3], "groups": 2, "layout": layout}
    w = parse_workload({**CONV, **extras, "epilogue": ["bias", "relu", "residual"]})
    data, weights, bias, residual = inputs = reference.random_inputs(w, 0)
    sums = direct_conv(w, data, weights) + (bias if layout == "NHWC" else bias[:, None, None])
    np.testing.assert_allclose(reference.expected(w, inputs)[0], np.maximum(sums, 0) + residual, atol=1e-12)


@pytest.mark.parametrize(("transpose_a", "transpose_b"), [(False, False), (True, True)])
def test_matmul_matches_numpy(transpose_a, transpose_b):
    fields = {"transpose_a": transpose_a, "transpose_b": transpose_b, "epilogue": ["silu"]}
    w = parse_workload({"op": "matmul", "batch": 3, "m": 5, "n": 7, "k": 11, **fields})
    a, b = (x.astype(float) for x in reference.random_inputs(w, 0))
    sums = (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)
    np.testing.assert_allclose(reference.expected(w, [a, b])[0], sums / (1 + np.exp(-sums)), atol=1e-12)


def test_rowwise_operators_match_their_definitions():
    softmax, layer, rms = (
        parse_workload({"op": op, "rows": 3, "cols": 9}) for op in ("softmax", "layer_norm", "rms_norm")
    )
    x, gamma, beta = (v.astype(float) for v in reference.random_inputs(layer, 0))
    np.testing.assert_allclose(reference.expected(softmax, [x])[0], np.exp(x) / np.exp(x).sum(1)[:, None])
    normal = (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-5)
    np.testing.assert_allclose(reference.expected(layer, [x, gamma, beta])[0], normal * gamma + beta)
    np.testing.assert_allclose(
        reference.expected(rms, [x, gamma])[0], x / np.sqrt((x * x).mean(1)[:, None] + 1e-5) * gamma
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"op": "matmul", "batch": 9, "m": 150, "n": 170, "k": 130, "epilogue": ["bias", "residual", "gelu"]},
        {**CONV, "height": 60, "width": 50, "padding": 1, "groups": 2, "dtype": "int8", "epilogue": ["residual"]},
        {"op": "layer_norm", "rows": 70, "cols": 20000, "dtype": "bfloat16"},
    ],
)
def test_samples_agree_with_the_whole_output_and_include_both_ends(fields):
    w = parse_workload(fields)
    blocks, (answers,) = reference.sampled_case(w, 0)
    (whole,) = reference.expected(w, [np.resize(b, t.shape) for b, t in zip(blocks, w.tensors, strict=False)])
    np.testing.assert_allclose(answers.values, whole.reshape(-1)[answers.indices], atol=1e-9)
    assert {0, whole.size - 1} <= set(answers.indices)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8"])
@pytest.mark.parametrize("k", [128, 25088, 500000])
def test_rounding_passes_and_one_dropped_step_fails(dtype, k):
    w = parse_workload({"op": "matmul", "m": 6, "n": 6, "k": k, "dtype": dtype})
    inputs = reference.random_inputs(w, 0)
    a, b = (x.astype(np.int64 if dtype == "int8" else np.float32) for x in inputs)
    assert reference.mismatch(w, inputs, rounded(w, a @ b)) is None
    assert "checked are off" in reference.mismatch(w, inputs, rounded(w, a[:, 16:] @ b[16:]))


def test_tf32_passes_only_where_it_is_allowed():
    strict, loose = (parse_workload({"op": "matmul", "m": 32, "n": 32, "k": 4096, "allow_tf32": t}) for t in (0, 1))
    inputs = reference.random_inputs(strict, 0)
    a, b = ((x.view(np.uint32) & 0xFFFFE000).view(np.float32) for x in inputs)
    assert reference.mismatch(loose, inputs, a @ b) is None
    assert reference.mismatch(strict, inputs, a @ b) is not None


def winograd_matrices(points, tile):
    """Cook-Toom matrices for a 3-tap filter, from the finite points and infinity."""

    def powers(width):
        return np.vstack([np.vander(points, width, increasing=True), np.eye(width)[-1]])

    scales = np.array([*(math.prod(p - q for q in points if q != p) for p in points), 1])[:, None]
    return powers(tile).T, powers(3) / scales, np.linalg.inv(powers(tile + 2)).T * scales


@pytest.mark.parametrize(
    ("dtype", "points"), [("float32", [0, 1, -1, 2, -2]), ("float16", [0, 1, -1]), ("bfloat16", [0, 1, -1])]
)
def test_winograd_passes(dtype, points):
    tile = len(points) - 1
    sizes = {"batch": 16, "height": tile + 2, "width": tile + 2, "in_channels": 512, "out_channels": 32, "kernel": 3}
    w = parse_workload({"op": "conv2d", **sizes, "dtype": dtype})
    inputs = reference.random_inputs(w, 0)
    inverse, filters, data = (m.astype(np.float32) for m in winograd_matrices(points, tile))
    x, f = (rounded(w, m @ v.astype(np.float32) @ m.T) for m, v in zip((data, filters), inputs, strict=True))
    products = rounded(w, np.einsum("ncij,ocij->noij", x.astype(np.float32), f.astype(np.float32)))
    assert reference.mismatch(w, inputs, rounded(w, inverse @ products.astype(np.float32) @ inverse.T)) is None


@pytest.mark.parametrize("cols", [7, 50000])
def test_half_softmax_passes_but_not_with_a_nan_or_a_wrong_sum(cols):
    w = parse_workload({"op": "softmax", "rows": 4, "cols": cols, "dtype": "float16"})
    inputs = reference.random_inputs(w, 0)
    (right,) = reference.expected(w, inputs)
    assert reference.mismatch(w, inputs, rounded(w, right)) is None
    assert reference.mismatch(w, inputs, rounded(w, right * 1.01)) is not None
    right[2, 3] = np.nan
    assert "is nan" in reference.mismatch(w, inputs, rounded(w, right))


def test_layer_norm_allows_for_the_rounding_of_a_mean_that_is_large_beside_the_spread():
    w = parse_workload({"op": "layer_norm", "rows": 1, "cols": 2, "eps": 0})
    x = np.float32([[1.5, 1.5 + 2**-14 + 2**-23]])  # their sum needs one bit more than float32 has
    inputs = [x, np.ones(2, np.float32), np.zeros(2, np.float32)]
    centred = x - x.mean()
    assert reference.mismatch(w, inputs, centred / np.sqrt(np.mean(centred**2))) is None
    assert reference.mismatch(w, inputs, np.float32([[-1.02, 1.02]])) is not None


@pytest.mark.parametrize(
    "fields",
    [{"op": "matmul", "m": 4, "n": 4, "k": 2**21, "dtype": "int8"}, {"op": "layer_norm", "rows": 4, "cols": 2**24}],
)
def test_the_reference_of_a_long_reduction_takes_less_memory_than_its_tensors(fields):
    workload = parse_workload(fields)
    tracemalloc.start()
    try:
        reference.sampled_case(workload, 0, thorough=True)
        assert tracemalloc.get_traced_memory()[1] < workload.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "fields",
    [
        {"op": "matmul", "m": 2, "n": 3, "k": 150_001, "transpose_a": True},
        *({"op": op, "rows": 3, "cols": 40_001} for op in ("softmax", "layer_norm")),
    ],
)
def test_a_long_reduction_in_parts_gives_the_plain_answer(fields):
    workload = parse_workload(fields)
    blocks, (answers,) = reference.sampled_case(workload, 0)
    x, *rest = (np.resize(block, each.shape).astype(float) for block, each in zip(blocks, workload.inputs, strict=True))
    if workload.op == "matmul":
        plain = x.T @ rest[0]
    elif workload.op == "softmax":
        plain = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    else:
        plain = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + workload.eps) * rest[0] + rest[1]
    np.testing.assert_allclose(answers.values, plain.reshape(-1)[answers.indices], rtol=1e-9)


def test_a_sum_that_is_too_long_to_check_is_refused():
    workload = parse_workload({"op": "matmul", "m": 1, "n": 1, "k": 2**31 - 2**20, "dtype": "int8"})
    assert refusal(CPU, workload) == "each output sums 2,146,435,072 terms; the limit for matmul is 67,108,864"
