import contextlib
import json
import math
import random
from pathlib import Path

import pytest
from pydantic import ValidationError

from tests.tuner.kernels.cuda_check import H100
from tuner.devices.roofline import floor_us
from tuner.ops import OPERATORS, parse_workload

CONV = {"op": "conv2d", "height": 8, "width": 8, "in_channels": 4, "out_channels": 6, "kernel": 3}
MATMUL = {"op": "matmul", "m": 2, "n": 3, "k": 5}


@pytest.mark.parametrize(
    ("base", "one", "other"),
    [
        (CONV, {"kernel": 3}, {"kernel": [3, 3]}),
        (CONV, {"padding": [1, 2]}, {"padding": [1, 2, 1, 2]}),
        (CONV, {}, {"stride": 1, "groups": 1, "layout": "nchw", "dtype": "FP32", "epilogue": []}),
        (MATMUL, {"dtype": "half"}, {"dtype": "float16", "allow_tf32": True}),
        ({"op": "rms_norm", "rows": 2, "cols": 3}, {"eps": 0}, {"eps": -0.0}),
        (MATMUL, {}, {"op": " MatMul", "m": "2", "n": 3.0}),
    ],
)
def test_two_spellings_are_one_workload(base, one, other):
    first, second = parse_workload(base | one), parse_workload(base | other)
    assert first == second == parse_workload(json.loads(first.key))
    assert first.key == second.key


@pytest.mark.parametrize("line", Path(__file__).with_name("stored-keys.jsonl").read_text().splitlines())
def test_a_request_gives_the_key_that_released_stores_hold(line):
    """The dump, with its order of fields, goes into the stored digest of a request."""
    stored = json.loads(line)
    workload = parse_workload(stored["request"])
    found = workload.key, workload.label, workload.model_dump_json(exclude_defaults=True)
    assert found == (stored["key"], stored["label"], stored["dump"])


@pytest.mark.parametrize("op", OPERATORS)
def test_an_operators_examples_and_random_requests_are_workloads(op):
    operator, rng, valid = OPERATORS[op], random.Random(0), []
    for _ in range(50):
        with contextlib.suppress(ValidationError):
            valid.append(parse_workload(operator.random(rng)))
    assert len(valid) > 25
    for workload in (*valid, *map(parse_workload, operator.examples)):
        assert type(workload) is operator and workload == parse_workload(json.loads(workload.key))
        assert workload.label.startswith(workload.op) and all(map(math.isfinite, workload.coordinates))


def test_the_stored_key_leaves_out_defaults_and_sorts_its_fields():
    assert parse_workload(MATMUL | {"dtype": "bf16"}).key == '{"dtype":"bfloat16","k":5,"m":2,"n":3,"op":"matmul"}'


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        (CONV | {"strides": 2}, "strides"),
        (CONV | {"groups": 4}, "groups"),
        (CONV | {"dilation": 4}, "kernel"),
        (CONV | {"padding": [1, 2, 3]}, "padding"),
        (MATMUL | {"m": True}, "m"),
        (MATMUL | {"epilogue": ["bias", "bias"]}, "epilogue"),
        (MATMUL | {"dtype": "int8", "epilogue": ["gelu"]}, "epilogue"),
        ({"op": "softmax", "rows": 1, "cols": 1, "epilogue": ["relu"]}, "epilogue"),
    ],
)
def test_a_refusal_names_the_field(fields, field):
    with pytest.raises(ValidationError) as refusal:
        parse_workload(fields)
    assert [error["loc"][1] for error in refusal.value.errors()] == [field]


def test_the_roofline_leaves_out_inputs_that_a_stride_skips():
    strided = parse_workload(CONV | {"kernel": 1, "stride": 2})
    assert strided.moved_bytes == 4 * (4 * 4 * 4 + 6 * 4 + 6 * 4 * 4)
    assert floor_us(H100, strided) == pytest.approx(strided.moved_bytes / 3350e3)
    dense = parse_workload(CONV | {"padding": 1, "stride": 2})
    assert dense.moved_bytes == dense.nbytes


def test_different_workloads_have_different_labels():
    options = [{}, {"allow_tf32": True}, {"constant_weights": True}]
    windows = [{"stride": s} for s in (2, [2, 1], [1, 2])] + [{"dilation": d} for d in (2, [1, 2])]
    windows += [{"padding": p} for p in (1, [1, 0], [1, 1, 0, 0])]
    norms = [{"op": "rms_norm", "rows": 2, "cols": 3, "eps": eps} for eps in (1e-5, 1e-6)]
    workloads = [*(MATMUL | each for each in options), *(CONV | each for each in options + windows), *norms]
    assert len({parse_workload(fields).label for fields in workloads}) == len(workloads)
    odd = CONV | {"stride": [2, 1], "dilation": 2, "padding": [1, 0], "allow_tf32": True, "epilogue": ["bias"]}
    assert parse_workload(odd).label == "conv2d 1×8×8 4→6 3×3/2×1 d2 p1×0 NCHW float32 tf32 bias"
