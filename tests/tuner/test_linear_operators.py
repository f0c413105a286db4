"""The references of `scaled_matmul`, `dequant_matmul` and `grouped_matmul`, and the mistakes that they must catch."""

import numpy as np
import pytest
from pydantic import ValidationError

from tests.tuner.kernels.cuda_check import H100
from tuner.devices.limits import refusal
from tuner.devices.roofline import floor_us
from tuner.ops import parse_workload
from tuner.ops.lib import reference
from warmtune._runtime.dtypes import numpy_dtype

SCALED = {"op": "scaled_matmul", "m": 5, "n": 200, "k": 4000, "operands": "float8_e4m3", "scaling": "block"}
DEQUANT = {"op": "dequant_matmul", "m": 5, "n": 24, "k": 4096, "weights": "int4", "group_size": 128}
GROUPED = {"op": "grouped_matmul", "groups": 4, "m": 30, "n": 8, "k": 16}


def is_accepted(workload, inputs, out):
    return reference.mismatch(workload, inputs, out.astype(numpy_dtype(workload.dtype))) is None


def scaled_product(w, a, b, a_scale, b_scale):
    if w.scaling == "block":
        a_scale, b_scale = a_scale.repeat(128, 1)[:, : w.k], b_scale.repeat(128, 0).repeat(128, 1)[: w.n, : w.k]
    else:
        a_scale, b_scale = a_scale[:, None], b_scale[:, None]
    return (a.astype(float) * a_scale) @ (b.astype(float) * b_scale).T


def dequantised_product(w, a, b, scale, zero=None):
    if w.weights == "int4":
        b = np.stack([b & 15, b >> 4], axis=-1)
    zero = zero.astype(float)[..., None] if w.zero_points else 8 * (w.weights == "int4")
    weights = (b.reshape(w.n, -1, w.group_size).astype(float) - zero) * scale.astype(float)[..., None]
    return a.astype(float) @ weights.reshape(w.n, w.k).T


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
@pytest.mark.parametrize("operands", ["float8_e4m3", "int8"])
def test_a_scaled_product_matches_numpy(operands, scaling):
    w = parse_workload(SCALED | {"operands": operands, "scaling": scaling, "epilogue": ["bias", "relu"]})
    *operands, bias = inputs = reference.random_inputs(w, 0)
    (expected,) = reference.expected(w, inputs)
    np.testing.assert_allclose(expected, np.maximum(scaled_product(w, *operands) + bias, 0), atol=1e-12)


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("weights", ["int4", "int8"])
def test_a_dequantised_product_matches_numpy(weights, zero_points):
    w = parse_workload(DEQUANT | {"weights": weights, "zero_points": zero_points})
    inputs = reference.random_inputs(w, 0)
    np.testing.assert_allclose(reference.expected(w, inputs)[0], dequantised_product(w, *inputs), atol=1e-12)


@pytest.mark.parametrize("which", [2, 3])
def test_one_scale_from_the_next_block_is_caught(which):
    w = parse_workload(SCALED | {"dtype": "bfloat16"})
    inputs = reference.random_inputs(w, 0)
    assert is_accepted(w, inputs, scaled_product(w, *inputs))
    wrong = [each.copy() for each in inputs]
    wrong[which][:, 7] = wrong[which][:, 8]
    assert not is_accepted(w, inputs, scaled_product(w, *wrong))


def test_swapped_nibbles_and_a_scale_from_the_next_group_are_caught():
    w = parse_workload(DEQUANT | {"dtype": "bfloat16"})
    a, b, scale = inputs = reference.random_inputs(w, 0)
    assert is_accepted(w, inputs, dequantised_product(w, a, b, scale))
    swapped, misplaced = b.copy(), scale.copy()
    swapped[:, 100], misplaced[:, 7] = b[:, 100] << 4 | b[:, 100] >> 4, scale[:, 8]
    assert not is_accepted(w, inputs, dequantised_product(w, a, swapped, scale))
    assert not is_accepted(w, inputs, dequantised_product(w, a, b, misplaced))


@pytest.mark.parametrize(
    ("ends", "meant"), [([3, 3, 20, 28], [3, 3, 20, 28]), ([-5, 9, 2, 2**31 - 1], [0, 9, 9, 30]), ([0] * 4, [0] * 4)]
)
def test_a_grouped_product_matches_numpy_whatever_its_ends(ends, meant):
    w = parse_workload(GROUPED)
    a, b, _ = reference.random_inputs(w, 0)
    plain = np.zeros((w.m, w.n))
    for weights, start, end in zip(b, [0, *meant], meant, strict=False):
        plain[start:end] = a[start:end].astype(float) @ weights.T
    np.testing.assert_allclose(reference.expected(w, [a, b, np.int32(ends)])[0], plain, atol=1e-12)


def test_a_grouped_product_is_tuned_on_the_same_uneven_counts_every_time():
    w = parse_workload(GROUPED | {"groups": 8, "m": 800})
    first, second = (reference.random_inputs(w, seed)[2] for seed in (0, 1))
    counts = np.diff(first, prepend=0)
    assert (first == second).all() and counts.max() > 3 * counts.min() and first[-1] == 799


@pytest.mark.parametrize(
    "fields", [SCALED | {"m": 300, "k": 300}, DEQUANT | {"n": 300, "zero_points": True}, GROUPED | {"m": 3000, "n": 99}]
)
def test_samples_agree_with_the_whole_output(fields):
    w = parse_workload(fields)
    blocks, (answers,) = reference.sampled_case(w, 0)
    (whole,) = reference.expected(w, [np.resize(b, t.shape) for b, t in zip(blocks, w.inputs, strict=True)])
    np.testing.assert_allclose(answers.values, whole.reshape(-1)[answers.indices], atol=1e-9)


@pytest.mark.parametrize("spelling", ["float8_e4m3fn", "torch.float8_e4m3fn", "FP8"])
def test_every_spelling_of_fp8_is_one_workload(spelling):
    workload = parse_workload(SCALED | {"operands": spelling})
    assert workload == parse_workload(SCALED) and '"operands":"float8_e4m3"' in workload.key
    assert float(np.float32(448).astype(numpy_dtype(workload.inputs[0].dtype))) == 448


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        (SCALED | {"operands": "float8_e5m2"}, "operands"),
        (SCALED | {"dtype": "int8"}, "dtype"),
        (SCALED | {"epilogue": ["bias", "bias"]}, "epilogue"),
        (DEQUANT | {"group_size": 100}, "group_size"),
        (DEQUANT | {"k": 9, "group_size": 3}, "weights"),
        (GROUPED | {"epilogue": ["relu"]}, "epilogue"),
        (GROUPED | {"groups": 2**20}, "groups"),
    ],
)
def test_a_refusal_names_the_field(fields, field):
    with pytest.raises(ValidationError) as error:
        parse_workload(fields)
    assert [each["loc"][1] for each in error.value.errors()] == [field]


def test_constant_weights_take_their_scales_and_zeros_into_prepare():
    for fields, main, prepare in (
        (SCALED, ["a", "packed", "a_scale"], ["b", "b_scale"]),
        (DEQUANT | {"zero_points": True}, ["a", "packed"], ["b", "scale", "zero"]),
        (GROUPED, ["a", "packed", "ends"], ["b"]),
    ):
        signature = parse_workload(fields | {"constant_weights": True}).signature(64, 64)
        assert [each.name for each in signature.main] == [*main, "out", "workspace"]
        assert [each.name for each in signature.prepare] == [*prepare, "packed"]


def test_rooflines_count_narrow_types_and_only_the_groups_that_have_rows():
    square = dict.fromkeys("mnk", 8192)
    assert floor_us(H100, parse_workload(SCALED | square)) == pytest.approx(2 * 8192**3 / 1978e6)
    decoding = parse_workload(DEQUANT | square | {"m": 1, "dtype": "float16"})
    assert floor_us(H100, decoding) == pytest.approx(8192**2 * (0.5 + 2 / 128) / 3350e3, rel=0.01)
    one_token = parse_workload(GROUPED | {"groups": 64, "m": 1, "n": 1024, "k": 1024})
    assert one_token.moved_bytes == pytest.approx(4 * 1024**2, rel=0.01)


@pytest.mark.parametrize("fields", [SCALED, DEQUANT, GROUPED], ids=lambda fields: fields["op"])
def test_a_workload_that_is_too_large_is_refused_with_the_limit(fields):
    huge = parse_workload(fields | dict.fromkeys("mnk", 2**20))
    assert f"{huge.nbytes:,} bytes" in refusal(H100, huge)
    assert "the limit for" in refusal(H100, parse_workload(fields | {"m": 1, "n": 1, "k": 2**22}))
