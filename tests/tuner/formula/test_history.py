"""Which past formulas can seed a new one, and which formulas are served as matmuls."""

import math

import pytest

from tests.tuner.formula.cases import CASES, CPU, any_kernel, formula, run_on_cpu
from tests.tuner.kernels.cuda_check import H100
from tuner.kernels.space import KernelSpace
from tuner.ops import parse_workload
from tuner.ops.formula.reference import Reference
from tuner.ops.lib import reference
from tuner.ops.lib.distance import distance
from tuner.ops.lib.sampling import Block, Sampler


def test_a_structure_is_nearest_to_itself_and_then_to_its_kind():
    norm = formula({"x": [512, 1024]}, "y[i,c] = x[i,c] * rsqrt(mean(x[i,k] ** 2) + 1e-6)")
    renamed = formula({"a": [512, 1024]}, "b[r,j] = a[r,j] * rsqrt(mean(a[r,n] ** 2) + 1e-5)")
    larger = formula({"a": [1024, 2048]}, "b[r,j] = a[r,j] * rsqrt(mean(a[r,n] ** 2) + 1e-5)")
    centred = formula({"x": [512, 1024]}, "y[i,c] = x[i,c] - mean(x[i,k])")
    assert 0 == distance(norm, renamed) < distance(norm, larger) < distance(norm, centred) < math.inf
    assert distance(norm, CASES["transpose"][0]) == math.inf


def test_each_formula_is_known_for_its_kind():
    kinds = {"rotary": "map", "transpose": "transpose", "argmax": "rows", "column sums": "columns"}
    kinds |= {"max pool": "window", "distances": "contraction"}
    assert {name: CASES[name][0].group.removeprefix("formula ") for name in kinds} == kinds


@pytest.mark.parametrize(
    ("inputs", "lines", "fields"),
    [
        ({"a": [5, 7], "b": [7, 9]}, ["y[i,j] = sum(a[i,k] * b[k,j])"], {}),
        ({"w": [9, 7], "x": [5, 7]}, ["p[i,j,k] = w[j,k] * x[i,k]", "y[i,j] = sum(p[i,j,k])"], {"transpose_b": True}),
        ({"a": [7, 9], "b": [7, 5]}, ["t[j,i] = sum(a[k,j] * b[k,i])", "y[i,j] = t[j,i]"], {"transpose_a": True}),
        ({"a": [2, 5, 7], "b": [7, 1, 9]}, ["y[n,i,j] = sum(a[n,i,k] * b[k,0,j])"], {"m": 10}),
        ({"a": [2, 3, 5, 7], "b": [2, 3, 7, 9]}, ["y[n,h,i,j] = sum(a[n,h,i,k] * b[n,h,k,j])"], {"batch": 6}),
        ({"w": [9, 7], "v": [7]}, ["y[j] = sum(w[j,k] * v[k])"], {"m": 1, "transpose_b": True}),
        (
            {"r": [5, 9], "c": [9], "a": [5, 7], "b": [7, 9]},
            ["y[i,j] = r[i,j] + relu(c[j] + mean(a[i,k] * b[k,j]))"],
            {"epilogue": ["x / 7.0", "bias", "relu", "residual"]},
        ),
    ],
)
def test_a_matmul_is_recognised_however_it_is_spelt(inputs, lines, fields):
    w = formula(inputs, *lines, dtype="float16")
    assert w.lowered == parse_workload({"op": "matmul", "m": 5, "n": 9, "k": 7, "dtype": "float16", **fields})
    assert "mma" in KernelSpace(w, H100).families or "simt" in KernelSpace(w, H100).families
    kernel, _ = any_kernel(w, CPU)
    inputs = reference.random_inputs(w, 0)
    blocks = {each.name: Block(values) for each, values in zip(w.inputs, inputs, strict=True)}
    as_written = Reference(w.equations, blocks).answers(w.outputs[0], Sampler())
    assert as_written.mismatch(run_on_cpu(kernel, inputs)[0].reshape(-1)) is None


@pytest.mark.parametrize(
    "line",
    [
        "y[i,j] = max(a[i,k] * b[k,j])",
        "y[i,j] = sum(a[i,k] * b[k - 1, j])",
        "y[i,j] = sum(a[i,k] * b[k,j]) * i",
        "y[i,j] = sum(a[i,k] * b[k,j]) + a[i,j]",
        "y[i] = sum(a[i,k] * b[i,k])",
        "y[i,j] = sum(a[i,k] * b[l,j])",
    ],
)
def test_what_only_resembles_a_matmul_is_not_one(line):
    assert formula({"a": [6, 6], "b": [6, 6]}, line).lowered is None
