"""The client's frozen copy of the released operators agrees with the service's parser, on any spelling."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

import warmtune
from tests.client.served import held_port
from tests.fixtures import matmul
from tuner.ops import parse_workload
from warmtune import _released
from warmtune._workload import Workload

SIZES = [1, 2, 4, 12, "12", " 4 ", 12.0, "4.0", "1_2"]
FLAGS = [True, False, 1, 0, "true", "No", "off", 1.0]
PAIRS = [1, 2, 3, "3", [1, 1], (3, 1), ["2", 3.0]]
FLOATS = ["float32", "FP32", " f32", "float", "Single", "float16", "fp16", "F16", "half", "bfloat16", "BF16"]
EPILOGUES = [[], ["bias"], (" Bias", "RELU"), ["residual", "bias", "gelu"], ["relu6", "silu", "silu"]]
PRODUCT = {"dtype": [*FLOATS, "int8", "I8", "s8"], "epilogue": EPILOGUES, "batch": SIZES}
PRODUCT |= {"allow_tf32": FLAGS, "constant_weights": FLAGS}
WRONG = [0, -1, 2**31, 1.5, True, None, "", "many", [], [1, 2, 3], [0, 1], float("nan"), ["bias", "bias"], ["relu"] * 9]


def spellings(names, required, optional):
    required, optional = ({name: st.sampled_from(values) for name, values in d.items()} for d in (required, optional))
    return st.fixed_dictionaries({"op": st.sampled_from(names), **required}, optional=optional)


SPELLED = st.one_of(
    spellings(
        ["matmul", " MatMul"], dict.fromkeys("mnk", SIZES), PRODUCT | {"transpose_a": FLAGS, "transpose_b": FLAGS}
    ),
    spellings(
        ["conv2d", "Conv2D"],
        dict.fromkeys(("height", "width", "in_channels", "out_channels"), SIZES) | {"kernel": PAIRS},
        PRODUCT
        | {"stride": PAIRS, "dilation": PAIRS, "padding": [*PAIRS, 0, [0, 1, 2, 3], [1, 2, 1, 2]]}
        | {"groups": [1, "2", 4], "layout": ["NCHW", "nhwc", " nchw "]},
    ),
    spellings(
        ["softmax", "layer_norm", "RMS_NORM"],
        {"rows": SIZES, "cols": SIZES},
        {"dtype": FLOATS, "eps": [1e-5, "1e-5", 1e-6, 0, -0.0, 1]},
    ),
)


@st.composite
def spoiled(draw):
    fields = draw(SPELLED)
    name = draw(st.sampled_from([*(name for name in fields if name != "op"), "strides"]))
    if draw(st.integers(0, 5)) == 0:
        return {key: value for key, value in fields.items() if key != name}
    return fields | {name: draw(st.sampled_from(WRONG))}


@settings(max_examples=600, deadline=None)
@given(SPELLED | spoiled())
def test_a_spelling_has_the_services_key_label_and_signature_or_is_refused_by_both(fields):
    ours = Workload(fields)
    try:
        theirs = parse_workload(fields)
    except ValidationError:
        assert ours.fault is not None
    else:
        assert (ours.fault, ours.key, ours.label) == (None, theirs.key, theirs.label)
        packed_bytes = 256 if ours.released.get("constant_weights") else 0
        assert _released.signature(ours.released, 128, packed_bytes) == theirs.signature(128, packed_bytes, 64)


def test_values_that_json_lacks_are_sent_as_their_plain_forms():
    fields = matmul(m=np.int64(8), dtype=np.dtype("float16"), epilogue=iter(["bias"]), transpose_b=np.True_)
    assert Workload(fields).fields == matmul(m=8, dtype="float16", epilogue=["bias"], transpose_b=True)
    assert json.loads(Workload(matmul(dtype=np.float16)).key)["dtype"] == "float16"


@pytest.mark.parametrize("method", ["submit", "lookup", "kernel"])
def test_with_the_service_down_an_invalid_workload_is_refused_at_once_and_a_later_kind_is_not(method, tmp_path):
    with held_port() as closed:
        server = f"127.0.0.1:{closed.getsockname()[1]}"
        patient, hasty = (warmtune.Client(server, cache=tmp_path, patience_s=seconds) for seconds in (3600, 0))
        for fields, message in (
            (matmul(strides=2), "strides: unknown field"),
            (matmul(m=0), "m: input should be greater"),
            (matmul(epilogue=["tanh"]), "epilogue: input should be 'bias'"),
            ({"m": 1}, "op: "),
            ("matmul", "should be a JSON object"),
        ):
            with pytest.raises(warmtune.RefusedError, match=message):
                getattr(patient, method)(fields, device="cuda:9")
        for fields in ({"op": "later"}, matmul(m={"min": 1, "max": 8}), matmul(epilogue=["x * x"])):
            with pytest.raises(warmtune.UnavailableError):
                getattr(hasty, method)(fields, device="cpu")
