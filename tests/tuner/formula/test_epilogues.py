"""Formulas of `x` as steps of a product's epilogue."""

import functools
import json

import numpy as np
import pytest
from pydantic import ValidationError

from tests.tuner.formula.cases import CPU, any_kernel, run_on_cpu
from tests.tuner.kernels.arguments import run_kernel
from tests.tuner.kernels.cuda_check import H100, check, library_of
from tuner.ops import parse_workload
from tuner.ops.lib import reference

MATMUL = {"op": "matmul", "m": 24, "n": 32, "k": 64}
CONV = {"op": "conv2d", "batch": 1, "height": 9, "width": 8, "in_channels": 8, "out_channels": 8, "kernel": 3}
TANH_GELU = "0.5 * x * (1 + tanh(0.7978845608 * (x + 0.044715 * x ** 3)))"
HARDSWISH = "x * relu6(x + 3) / 6"
LEAKY_RELU = "where(x > 0, x, 0.01 * x)"


def test_a_step_has_one_spelling():
    w = parse_workload(MATMUL | {"epilogue": ["Bias", "x*sigmoid( 1.702*x )", "maximum(x, 0)", "x * sigmoid(x)"]})
    assert json.loads(w.key)["epilogue"] == ["bias", "x * sigmoid(1.702 * x)", "relu", "silu"]
    assert not w.in_first_release and parse_workload(MATMUL | {"epilogue": ["gelu(x)"]}).in_first_release


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"epilogue": ["exp"]}, "'gelu', 'silu', or a formula of x"),
        ({"epilogue": ["x * y"]}, "column 5: y is unknown"),
        ({"epilogue": ["x[0]"]}, "column 1: x takes 0 subscripts"),
        ({"epilogue": ["2 * x"], "dtype": "int8"}, "int8 takes only"),
    ],
)
def test_a_bad_step_is_explained(fields, message):
    with pytest.raises(ValidationError) as refusal:
        parse_workload(MATMUL | fields)
    assert [message in error["msg"] for error in refusal.value.errors()] == [True]


def test_the_reference_tells_tanh_gelu_from_gelu():
    w, exact = (parse_workload(MATMUL | {"epilogue": [step]}) for step in (TANH_GELU, "gelu"))
    inputs = reference.random_inputs(w, 0)
    x = inputs[0] @ inputs[1]
    assert reference.mismatch(w, inputs, 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))) is None
    assert reference.mismatch(w, inputs, reference.expected(exact, inputs)[0]) is not None


def test_an_epilogue_without_a_finite_output_cannot_be_tested():
    assert parse_workload(MATMUL | {"epilogue": ["log(x)"]}).why_untestable is None
    assert "finite" in parse_workload(MATMUL | {"epilogue": ["relu", "log(-1 - x)"]}).why_untestable


@pytest.mark.parametrize(
    "fields",
    [
        MATMUL | {"dtype": "float16", "epilogue": ["bias", TANH_GELU, "residual"]},
        CONV | {"groups": 8, "layout": "NHWC", "epilogue": [HARDSWISH, LEAKY_RELU]},
        CONV | {"epilogue": ["bias", LEAKY_RELU, "x > 0.5"]},
    ],
)
def test_kernels_apply_the_steps(fields):
    w = parse_workload(fields)
    inputs = reference.random_inputs(w, 0)
    assert reference.mismatch(w, inputs, *run_on_cpu(any_kernel(w, CPU)[0], inputs)) is None
    check(w, any_kernel(w, H100)[1])


@pytest.mark.parametrize("step", ["relu", "relu6"])
def test_an_epilogue_keeps_a_nan(step):
    w = parse_workload(MATMUL | {"epilogue": [step]})
    a, b = reference.random_inputs(w, 0)
    a[3, 5] = np.nan
    on_gpu = any_kernel(w, H100)[0]
    emulated = run_kernel(on_gpu, functools.partial(library_of(on_gpu), seed=0), [a, b])
    for (out,) in (run_on_cpu(any_kernel(w, CPU)[0], [a, b]), emulated):
        assert np.isnan(out[3]).all() and np.isnan(out).sum() == w.n
