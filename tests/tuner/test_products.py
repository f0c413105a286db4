"""The 1-D, 3-D and transposed convolutions and the gated matmul, as operators: their fields and their references."""

import contextlib
import math
import random
import tracemalloc

import numpy as np
import pytest
from pydantic import ValidationError

from benchmarks.harness.suites import suite
from tuner.ops import OPERATORS, parse_workload
from tuner.ops.lib import reference
from tuner.ops.lib.distance import distance
from tuner.ops.lib.transposed import TransposedConvolution
from warmtune._runtime.dtypes import numpy_dtype

CHANNELS = {"in_channels": 4, "out_channels": 6}
LINE = {"op": "conv1d", "length": 9, **CHANNELS, "kernel": 3}
VOLUME = {"op": "conv3d", "depth": 4, "height": 5, "width": 6, **CHANNELS, "kernel": 3}
UPSAMPLING = {"op": "conv_transpose2d", "height": 5, "width": 6, **CHANNELS, "kernel": 3, "stride": 2}
GATED = {"op": "gated_matmul", "m": 5, "n": 7, "k": 300}


def small_workloads(op, count, **fields):
    rng, found = random.Random(op), []
    while len(found) < count:
        with contextlib.suppress(ValidationError):
            workload = parse_workload({**OPERATORS[op].random(rng), **fields})
            found += [workload] * (workload.flops < 1e6 and workload.nbytes < 1e5)
    return found


def by_definition(w, data, weights):
    """Each tap moves a strided view of the input to the output. A transposed convolution moves it the other way."""
    data, weights = (np.moveaxis(x, -1, 1) if w.channels_last else x for x in (data, weights))
    transposed = isinstance(w, TransposedConvolution)
    short, long = (w.size, w.out_size) if transposed else (w.out_size, w.size)
    borders = [(0, 0), (0, 0), *zip(w.padding[: w.rank], w.padding[w.rank :], strict=True)]
    out = np.zeros((w.batch, w.out_channels, *w.out_size))
    data, out = (data, np.pad(out, borders)) if transposed else (np.pad(data, borders), out)
    for tap in np.ndindex(*w.kernel):
        axes = zip(tap, w.dilation, w.stride, short, strict=True)
        view = (..., *(slice(at * gap, at * gap + count * stride, stride) for at, gap, stride, count in axes))
        for x, f, y in zip(
            *(np.split(t, w.groups, axis) for t, axis in ((data, 1), (weights, 0), (out, 1))), strict=True
        ):
            if transposed:
                y[view] += np.einsum("nc...,co->no...", x, f[..., *tap], dtype=float)
            else:
                y += np.einsum("nc...,oc->no...", x[view], f[..., *tap], dtype=float)
    if transposed:
        out = out[..., *(slice(start, start + size) for start, size in zip(w.padding, long, strict=False))]
    return np.moveaxis(out, 1, -1) if w.channels_last else out


@pytest.mark.parametrize("op", ["conv1d", "conv3d", "conv_transpose1d", "conv_transpose2d"])
def test_a_convolutions_reference_follows_its_definition_whole_and_sampled(op):
    for w in small_workloads(op, 15, dtype="float32", epilogue=[]):
        blocks, (answers,) = reference.sampled_case(w, 0)
        inputs = [np.resize(block, tensor.shape) for block, tensor in zip(blocks, w.inputs, strict=True)]
        right = by_definition(w, *inputs)
        np.testing.assert_allclose(reference.expected(w, inputs)[0], right, atol=1e-9, err_msg=w.key)
        np.testing.assert_allclose(answers.values, right.reshape(-1)[answers.indices], atol=1e-9, err_msg=w.key)


@pytest.mark.parametrize("layout", ["NCDHW", "NDHWC"])
@pytest.mark.parametrize(
    "window",
    [
        {"kernel": [3, 1, 1], "stride": [2, 1, 1], "padding": [2, 0, 0, 1, 0, 0], "dilation": [2, 3, 1]},
        {"kernel": [1, 3, 2], "stride": [1, 2, 1], "padding": [0, 1, 2, 0, 0, 3]},
        {"depth": 1, "kernel": [1, 2, 3]},
    ],
)
def test_a_volume_that_is_lowered_to_images_gives_the_same_bytes(window, layout):
    w = parse_workload(VOLUME | window | {"batch": 2, "layout": layout, "epilogue": ["bias"]})
    inputs = reference.random_inputs(w, 0)
    if w.lowered is None:
        assert layout == "NCDHW" and w.kernel[1] > 1 and w.depth > 1
    else:
        np.testing.assert_allclose(*(reference.expected(each, inputs)[0].ravel() for each in (w, w.lowered)))


@pytest.mark.parametrize(
    ("base", "one", "other"),
    [
        (LINE, {"kernel": 3, "padding": 2, "layout": "ncl"}, {"kernel": [3], "padding": [2, 2]}),
        (LINE, {"padding": [1]}, {"padding": 1, "stride": [1]}),
        (VOLUME, {"padding": [1, 2, 0]}, {"padding": [1, 2, 0, 1, 2, 0], "kernel": [3, 3, 3]}),
        (UPSAMPLING, {"output_padding": 1}, {"output_padding": [1, 1]}),
        (GATED, {}, {"activation": "x * sigmoid(x)", "constant_weights": False}),
        (
            GATED,
            {"dtype": "bf16", "activation": "GELU"},
            {"dtype": "bfloat16", "activation": "gelu", "allow_tf32": True},
        ),
    ],
)
def test_two_spellings_are_one_workload(base, one, other):
    assert parse_workload(base | one).key == parse_workload(base | other).key


@pytest.mark.parametrize(
    ("fields", "field", "message"),
    [
        (LINE | {"kernel": [3, 3]}, "kernel", "expected one number, not 2"),
        (LINE | {"dilation": 5}, "kernel", "spans 11, more than the padded length of 9"),
        (LINE | {"output_padding": 0}, "output_padding", "not permitted"),
        (VOLUME | {"padding": [1, 1]}, "padding", "[depth, height, width]"),
        (VOLUME | {"layout": "NHWC"}, "layout", "NDHWC"),
        (VOLUME | {"groups": 3}, "groups", "does not divide in_channels"),
        (UPSAMPLING | {"output_padding": [1, 2]}, "output_padding", "not smaller than the stride (2)"),
        (UPSAMPLING | {"padding": 6}, "kernel", "output height of 11, and the padding cuts off 12"),
        (GATED | {"activation": "bias"}, "activation", "or a formula of x"),
        (GATED | {"epilogue": ["relu"]}, "epilogue", "not permitted"),
        (GATED | {"dtype": "int8"}, "dtype", "bfloat16"),
    ],
)
def test_a_refusal_names_the_field_and_the_cause(fields, field, message):
    with pytest.raises(ValidationError) as refusal:
        parse_workload(fields)
    (error,) = refusal.value.errors()
    assert error["loc"][1] == field and message in error["msg"]


def test_labels_show_every_axis():
    volume = VOLUME | {"stride": [1, 2, 2], "padding": [2, 1, 1, 0, 1, 1]}
    assert [parse_workload(each).label for each in (LINE, volume, UPSAMPLING | {"output_padding": 1}, GATED)] == [
        "conv1d 1×9 4→6 3 p0 NCL float32",
        "conv3d 1×4×5×6 4→6 3×3×3/1×2×2 p2×1×1×0×1×1 NCDHW float32",
        "conv_transpose2d 1×5×6 4→6 3×3/2 p0 o1 NCHW float32",
        "gated_matmul 5×7×300 float32 silu",
    ]


def test_the_new_products_learn_from_matmul_and_conv2d():
    line, gated = parse_workload(LINE), parse_workload(GATED)
    joint = parse_workload({"op": "matmul", "m": 5, "n": 14, "k": 300, "transpose_b": True, "epilogue": ["silu"]})
    assert distance(line, line.lowered) == distance(gated, joint) == 0
    assert all(distance(parse_workload(fields), joint) < math.inf for fields in (VOLUME, UPSAMPLING))


def test_a_transposed_convolution_counts_no_arithmetic_on_inserted_zeros():
    assert parse_workload(UPSAMPLING).flops == 2 * 5 * 6 * 4 * 6 * 9


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("k", [128, 25088])
def test_a_gated_product_passes_when_rounded_and_fails_with_a_dropped_step_or_swapped_weights(dtype, k):
    w = parse_workload(GATED | {"k": k, "dtype": dtype})
    inputs = reference.random_inputs(w, 0)
    a, gate, up = (x.astype(np.float32) for x in inputs)

    def mismatch(x, y):
        return reference.mismatch(w, inputs, (x / (1 + np.exp(-x)) * y).astype(numpy_dtype(dtype)))

    assert mismatch(a @ gate.T, a @ up.T) is None
    assert mismatch(a[:, 16:] @ gate[:, 16:].T, a @ up.T) and mismatch(a @ gate.T, a[:, 16:] @ up[:, 16:].T)
    assert mismatch(a @ up.T, a @ gate.T)


def test_a_sample_catches_a_fault_in_any_one_phase():
    w = parse_workload(UPSAMPLING | {"height": 300, "width": 200, "kernel": 8, "stride": 4})
    _, (answers,) = reference.sampled_case(w, 0)
    *_, y, x = np.unravel_index(answers.indices, w.outputs[0].shape)
    for phase in range(16):
        assert answers.mismatch(np.where(y % 4 * 4 + x % 4 == phase, 0, answers.values))


def test_references_need_little_memory_at_real_sizes():
    huge = UPSAMPLING | {"height": 100, "width": 100, "in_channels": 512, "kernel": 64, "stride": 32}
    tracemalloc.start()
    for workload in (*suite("other-convolutions"), *suite("gated"), parse_workload(huge)):
        reference.sampled_case(workload, 0, thorough=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**26
