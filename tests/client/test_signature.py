"""An operator that the client has never heard of, served by a mock, is called by its signature alone."""

import numpy as np
import pytest
import tvm
from tvm import te

import warmtune
from tests.client.served import JSON, mock
from warmtune._runtime.detect import local_devices
from warmtune._runtime.dtypes import DTYPES, numpy_dtype

HERE = local_devices()[-1].device
WORKLOAD = {"op": "toy", "size": 8, "options": {"mode": "Fast"}}
X, SCALE, SHIFT = np.arange(24, dtype="float32").reshape(3, 8)
KEEP, STEP = np.arange(8) % 3 == 0, np.array(5, "int64")
ANSWER = np.where(KEEP, X * SCALE + SHIFT, 0), np.arange(8) * 5


def described(tensors, roles):
    return [
        {"name": tensor.name, "shape": list(map(int, tensor.shape)), "dtype": str(tensor.dtype), "role": role}
        for tensor, role in zip(tensors, roles.split(), strict=True)
    ]


def answers(folder, main, main_roles, inputs, prepare=(), prepare_roles=""):
    """What a service answers to a lookup and to a download, for a library with these tensor expressions."""
    main = [*main, te.placeholder((0,), "uint8", "workspace")]
    functions = {
        name: te.create_prim_func(list(tensors)).with_attr("global_symbol", name)
        for name, tensors in (("main", main), ("prepare", prepare))
        if tensors
    }
    tvm.compile(tvm.IRModule(functions), "llvm").export_library(folder / "toy.so")
    signature = {"main": described(main, f"{main_roles} workspace"), "prepare": described(prepare, prepare_roles)}
    schedule = {
        **{"id": "7", "workload": WORKLOAD, "device": HERE.id, "toolchain": HERE.toolchain, "config": {}},
        **{"latency_us": 1.0, "workspace_bytes": 0, "packed_bytes": 64 if prepare else 0},
        "signature": signature | {"inputs": inputs, "alignment": 256},
    }
    match = 200, JSON, {"match": "exact", "distance": 0.0, "schedule": schedule}
    return match, (200, {"Content-Type": "application/octet-stream"}, (folder / "toy.so").read_bytes())


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """A kernel with five inputs, two of them constant, and two outputs. It is loaded from the cache."""
    folder = tmp_path_factory.mktemp("toy")
    x, scale, shift = (te.placeholder((8,), "float32", name) for name in ("x", "scale", "shift"))
    keep, step = te.placeholder((8,), "bool", "keep"), te.placeholder((), "int64", "step")
    packing = te.compute((2, 8), lambda row, i: te.if_then_else(row == 0, scale[i], shift[i]), "packed")
    packed = te.placeholder((2, 8), "float32", "packed")
    y = te.compute((8,), lambda i: te.if_then_else(keep[i], x[i] * packed[0, i] + packed[1, i], 0.0), "y")
    ramp = te.compute((8,), lambda i: step() * i.astype("int64"), "ramp")
    replies = answers(
        folder,
        *([x, packed, keep, step, y, ramp], "input packed input input output output"),
        ["x", "scale", "keep", "shift", "step"],
        *([scale, shift, packing], "constant constant packed"),
    )
    with mock(*replies, (503, {}, "")) as (server, seen), warmtune.Client(server, cache=folder, patience_s=0) as client:
        client.kernel(WORKLOAD | {"size": np.int64(8)}, device="cpu")
        assert seen[0].body["workload"] == WORKLOAD
        with pytest.raises(warmtune.UnavailableError):
            client.kernel(WORKLOAD | {"size": 9}, device="cpu")
        return client.kernel(dict(reversed(WORKLOAD.items())), device="cpu")


def is_answer(outputs):
    return type(outputs) is tuple and all(np.array_equal(*pair) for pair in zip(outputs, ANSWER, strict=True))


def test_any_number_of_inputs_constants_and_outputs(toy, tmp_path):
    outputs = toy(X, SCALE, KEEP, SHIFT, STEP)
    assert is_answer(outputs) and not any(output.ctypes.data % 256 for output in outputs)
    toy.bind(SCALE, SHIFT).save(tmp_path / "toy")
    for bound in (toy.bind(SCALE, SHIFT), toy.bind(weights=(SCALE, SHIFT)), warmtune.load(tmp_path / "toy")):
        assert is_answer(bound(X, KEEP, STEP))
    for out in (outputs, (np.zeros(16, "float32")[::2], np.zeros(8, "int64"))):
        out[0][...] = out[1][...] = -1
        given_back = toy(X, SCALE, KEEP, SHIFT, STEP, out=out)
        assert is_answer(out) and given_back[0] is out[0] and given_back[1] is out[1]


def test_wrong_counts_and_outputs_that_overlap_are_refused_by_name(toy):
    y, ramp = toy(X, SCALE, KEEP, SHIFT, STEP)
    with pytest.raises(TypeError, match=r"toy size=8 .* binds the arrays \(scale, shift\), but was given 1"):
        toy.bind(SCALE)
    with pytest.raises(TypeError, match=r"out must be a tuple of the arrays \(y, ramp\)"):
        toy(X, SCALE, KEEP, SHIFT, STEP, out=y)
    with pytest.raises(ValueError, match="ramp shares its memory with another output"):
        toy(X, SCALE, KEEP, SHIFT, STEP, out=(ramp.view("float32")[:8], ramp))


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_every_type_in_the_table_goes_in_and_out(tmp_path, library):
    package = pytest.importorskip(library)
    inputs = [te.placeholder((2,), numpy_dtype(name).name, f"{name} in") for name in DTYPES]
    outputs = [te.compute((2,), lambda i: x[1 - i], f"{x.dtype} out") for x in inputs]  # noqa: B023
    roles = "input " * len(inputs) + "output " * len(outputs)
    match, download = answers(tmp_path, inputs + outputs, roles, [x.name for x in inputs])
    match[2]["schedule"]["signature"]["alignment"] = 16
    for argument, name in zip(match[2]["schedule"]["signature"]["main"], [*DTYPES] * 2, strict=False):
        argument["dtype"] = name
    with mock(match, download) as (server, _):
        kernel = warmtune.Client(server, cache=tmp_path).kernel(WORKLOAD, device="cpu")
    dtypes = [numpy_dtype(name) if library == "numpy" else getattr(package, numpy_dtype(name).name) for name in DTYPES]
    results = kernel(*(package.asarray([0, 1], dtype=dtype) for dtype in dtypes))
    assert [(result.dtype, result.tolist()) for result in results] == [(dtype, [1, 0]) for dtype in dtypes]
