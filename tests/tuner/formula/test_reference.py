"""The formulas' reference agrees with plain NumPy, passes float32's errors, and fails a kernel's usual faults."""

import numpy as np
import pytest

from tests.tuner.formula.cases import CASES, formula, integers
from tuner.ops.lib import reference
from warmtune._runtime.dtypes import numpy_dtype


def widened(inputs, dtype=np.float64):
    return [x if x.dtype.kind == "i" else x.astype(dtype) for x in inputs]


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_numpy_and_notices_an_error_of_two_percent(name):
    w, function = CASES[name]
    inputs = reference.random_inputs(w, 0)
    for right, found in zip(function(*widened(inputs)), reference.expected(w, inputs), strict=True):
        np.testing.assert_allclose(found, right, rtol=1e-7, atol=1e-9)
    in_float32 = function(*widened(inputs, np.float32))
    outputs = [np.array(x).astype(numpy_dtype(t.dtype)) for x, t in zip(in_float32, w.outputs, strict=True)]
    assert reference.mismatch(w, inputs, *outputs) is None
    first = outputs[0].reshape(-1).copy()
    first[np.argmax(np.abs(first))] *= 1.02
    assert "1 of the" in reference.mismatch(w, inputs, first, *outputs[1:])


@pytest.mark.parametrize("length", [128, 25088, 500_000])
def test_a_sum_that_drops_sixteen_terms_fails(length):
    w = formula({"x": [4, length]}, "y[i] = sum(x[i,k])")
    (x,) = reference.random_inputs(w, 0)
    assert reference.mismatch(w, [x], x.cumsum(1)[:, -1]) is None
    assert reference.mismatch(w, [x], x[:, 16:].sum(1)) is not None


def test_the_tolerance_follows_the_conditioning():
    cancelling, plain = (formula({"x": [500]}, f"y[i] = (x[i] + {n}) - {n}") for n in (10000.0, 1.0))
    (x,) = reference.random_inputs(plain, 0)
    rounded = (x + np.float32(10000)) - np.float32(10000)
    assert reference.mismatch(cancelling, [x], rounded) is None
    assert reference.mismatch(plain, [x], rounded) is not None


def test_either_branch_passes_only_where_a_comparison_is_too_close_to_call():
    w = formula({"x": [2]}, "y[i] = where(x[i] * 0.1 * 10 > 3, 5, 7)")
    x = np.float32([3, 4])
    assert reference.mismatch(w, [x], np.float32([5, 5])) is reference.mismatch(w, [x], np.float32([7, 5])) is None
    assert reference.mismatch(w, [x], np.float32([5, 7])) is not None


def test_a_sample_of_a_large_formula_agrees_with_the_whole_and_has_both_ends():
    w = formula({"x": [70, 3000]}, "top[i] = max(x[i,c])", "y[i,c] = exp(x[i,c] - top[i]) / sum(exp(x[i,k] - top[i]))")
    (block,), (answers,) = reference.sampled_case(w, 0)
    powers = np.exp(np.resize(block, (70, 3000)).astype(float))
    np.testing.assert_allclose(answers.values, (powers / powers.sum(1, keepdims=True)).reshape(-1)[answers.indices])
    assert {0, 70 * 3000 - 1} <= set(answers.indices) and answers.indices.size > 1000


@pytest.mark.parametrize(
    "value", ["log(a[i]) + sqrt(b[i])", "log(a[i]) + log(-b[i])", "log(a[i] * (1 - a[i])) / b[i]", "a[i] ** b[i]"]
)
def test_inputs_are_drawn_where_the_outputs_are_finite(value):
    w = formula({"a": [999], "b": [999]}, f"y[i] = {value}")
    assert w.why_untestable is None
    assert np.isfinite(reference.expected(w, reference.random_inputs(w, 0))[0]).all()


def test_time_limits_allow_for_the_reference_of_one_long_sum():
    total, rows = (formula({"x": [2**14, 2**14]}, f"{left} = sum(x[i,j])") for left in ("y", "y[i]"))
    assert total.reference_s > 20 and rows.reference_s < 0.1


def test_gathered_places_span_their_table():
    w = formula({"ids": integers(5000), "table": [300]}, "k[t] = ids[t]", "y[t] = table[k[t]]")
    ids, _ = reference.random_inputs(w, 0)
    assert (ids.min(), ids.max()) == (-1, 300)


def test_a_formula_without_a_finite_output_cannot_be_tested():
    assert "finite" in formula({"x": [9]}, "y[i] = sqrt(-1 - x[i] ** 2)").why_untestable
    assert formula({"x": [9000]}, "y = log(sum(where(i == 7, x[i] ** 2, 0)))").why_untestable is None


def test_a_defined_tensor_is_read_at_constant_subscripts_and_under_a_long_sum():
    w = formula({"x": [70001, 3]}, "d[i,c] = 2 * x[i,c]", "y = sum(d[i,0] - d[i,2] + d[i + 1, 1])")
    (x,) = widened(inputs := reference.random_inputs(w, 0))
    wanted = 2 * (x[:, 0].sum() - x[:, 2].sum() + x[1:, 1].sum())
    assert reference.expected(w, inputs)[0] == pytest.approx(wanted)
