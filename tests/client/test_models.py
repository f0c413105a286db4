"""A compiled model, and winners in a user's own Relax pipeline, through the public package."""

import subprocess
import sys

import numpy as np
import pytest
import tvm
from tvm import relax

import warmtune
from tests.client.served import Served, store_kernel
from tests.fixtures import matmul
from tests.tuner.models.small_models import Builder
from tuner.models.compile.compiler import compile_network
from tuner.models.network import read_network
from warmtune._runtime.detect import local_devices

HERE = local_devices()[-1]
RNG = np.random.default_rng(0)
X, FIRST, BIAS, SECOND = (RNG.standard_normal(shape, np.float32) for shape in ((2, 3, 8), (8, 16), (16,), (5, 16)))
ANSWER = np.maximum(X @ FIRST + BIAS, 0) @ SECOND.T

ELSEWHERE = """
import sys, numpy as np, tvm, warmtune
from tvm import relax
folder, *libraries = sys.argv[1:]
for library in libraries:
    warmtune.register_library(library)
machine = relax.VirtualMachine(tvm.runtime.load_module(f"{folder}/net.so"), tvm.cpu())
inputs = [tvm.runtime.tensor(np.load(f"{folder}/{name}.npy")) for name in ("x", "second")]
np.save(f"{folder}/out.npy", machine["main"](*inputs).numpy())
"""


def two_layers():
    """The first has constant weights, and the second takes its weights as an argument."""
    x, second = (relax.Var(name, relax.TensorType(a.shape, "float32")) for name, a in (("x", X), ("second", SECOND)))
    builder = relax.BlockBuilder()
    with builder.function("main", [x, second]):
        with builder.dataflow():
            hidden = relax.op.nn.relu(relax.op.matmul(x, relax.const(FIRST)) + relax.const(BIAS))
            out = builder.emit_output(relax.op.matmul(hidden, relax.op.permute_dims(second)))
        builder.emit_func_output(out)
    return builder.get()


@pytest.fixture
def apply(sqlite_store, tmp_path):
    """Stores a winner for each workload, and applies the pass."""
    sqlite_store.add_worker(HERE.device)
    with Served(sqlite_store) as served, warmtune.Client(served.url, cache=tmp_path / "cache") as client:

        def apply(*workloads):
            for fields in workloads:
                store_kernel(sqlite_store, HERE.device, fields, tmp_path)
            return warmtune.relax_pass(client, device="cpu")(two_layers())

        yield apply


def test_the_listed_workloads_replace_their_operators_here_and_in_another_process(apply, tmp_path):
    layers = warmtune.relax_workloads(two_layers())
    assert [layer["workload"] for layer in layers] == [
        matmul(6, 16, 8, transpose_b=True, constant_weights=True, epilogue=["bias", "relu"]),
        matmul(6, 5, 16, transpose_b=True),
    ]
    module = apply(*(layer["workload"] for layer in layers))
    assert "R.matmul" not in module.script()

    tvm.compile(module, "llvm").export_library(tmp_path / "net.so")
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "second.npy", SECOND)
    subprocess.run([sys.executable, "-c", ELSEWHERE, tmp_path, *module.attrs["warmtune.libraries"]], check=True)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), ANSWER, atol=1e-4)


def test_a_less_fused_winner_serves_and_an_operator_without_one_stays(apply):
    module = apply(matmul(6, 16, 8, epilogue=["bias"]))
    assert [module.script().count(name) for name in ("call_dps_packed", "R.nn.relu", "R.matmul")] == [1, 1, 1]
    main = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]
    np.testing.assert_allclose(main(tvm.runtime.tensor(X), tvm.runtime.tensor(SECOND)).numpy(), ANSWER, atol=1e-4)


def test_a_model_is_called_on_arrays_or_launched_on_its_own_tensors(tmp_path):
    b = Builder()
    network = read_network(b.save(tmp_path / "m.onnx", b.MatMul(b.input("x.1", X.shape), FIRST)), {})
    compile_network(network, {}, HERE, tmp_path / "out")

    model = warmtune.Model(tmp_path / "out")
    first = model(**{"x.1": X})["matmul0"]
    model.inputs["x.1"].copyfrom(-X)
    model.launch()
    np.testing.assert_allclose(first, X @ FIRST, atol=1e-5)
    np.testing.assert_array_equal(np.from_dlpack(model.outputs["matmul0"]), -first)
    with pytest.raises(ValueError, match=r"inputs are x\.1"):
        model(x=X)
    with pytest.raises(warmtune.WarmtuneError, match="is not a compiled model"):
        warmtune.Model(tmp_path)
