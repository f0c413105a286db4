"""A compiled model gives ONNX Runtime's answers, with tuned kernels or without, and its folder can be trusted."""

import dataclasses
import subprocess
import sys

import numpy as np
import onnx
import pytest
import tvm

from tests.fixtures import GPU
from tests.tuner.models.compiling import any_kernels, worst_error
from tests.tuner.models.small_models import TRANSFORMER_SHAPES, Builder, cnn, transformer
from tuner.models import ModelError
from tuner.models.check import TOLERANCES
from tuner.models.compile import defaults
from tuner.models.compile.compiler import compile_network
from tuner.models.compile.fusing import fuse_untuned
from tuner.models.compile.profile import profile
from tuner.models.compile.weights import WeightsFile
from tuner.models.network import read_network
from warmtune._runtime.bundle import read_manifest
from warmtune._runtime.detect import local_devices
from warmtune._runtime.model import CompiledModel

CPU = local_devices()[-1]
MODELS = {"cnn": (cnn, {}), "transformer": (transformer, TRANSFORMER_SHAPES)}


def read(folder, name, **options):
    write, shapes = MODELS[name]
    return read_network(write(folder / f"{name}.onnx"), shapes, **options)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_model_converted_to_float16_stays_close_on_every_run(tmp_path, name, kind):
    local = next((local for local in local_devices() if local.device.kind == kind), None) or pytest.skip("no GPU")
    network = read(tmp_path, name, dtype="float16")
    manifest = compile_network(network, any_kernels(network, local.device, tmp_path), local, tmp_path / "out")
    model = CompiledModel(tmp_path / "out")
    assert manifest.programs[0].untuned_flops == 0 < manifest.programs[0].tuned_flops
    assert {row.label: row.layers for row in profile(model.programs[0]) if row.tuned} == {
        workload.label: count for workload, count in network.workloads.items()
    }
    assert all(1e-5 < worst_error(model, network, seed) < TOLERANCES["float16"] / 5 for seed in (0, 1))


def error_without_winners(folder, builder, *outputs, **options):
    network = read_network(builder.save(folder / "m.onnx", *outputs), {}, **options)
    compile_network(network, {}, CPU, folder / "out")
    return worst_error(CompiledModel(folder / "out"), network)


def test_dropout_a_transposed_convolution_and_an_empty_tensor_may_follow_a_convolution(tmp_path):
    b = Builder()
    x = b.Conv(b.input("x", [2, 4, 6, 8]), b.random(6, 4, 3, 3))
    masked = b.Dropout(x)
    b.nodes[-1].output.append("mask")
    outputs = (
        b.Conv(b.Dropout(x, 0.5), b.random(2, 6, 1, 1)),
        b.Where("mask", masked, 0.0),
        b.Conv(b.ConvTranspose(x, b.random(6, 3, 2, 2), b.random(3), strides=[2, 2]), b.random(2, 3, 3, 3)),
        b.Concat(b.random(2, 0, 4, 6), x, axis=1),
    )
    assert error_without_winners(tmp_path, b, *outputs) < 1e-5


def test_in_float16_default_schedules_sum_in_float32(tmp_path):
    b = Builder()
    x = b.Abs(b.input("x", [1, 4096, 2, 2]))
    rows = b.Reshape(x, [4, 4096])

    def weights(*shape):
        return abs(b.random(*shape, scale=0.01))

    outputs = (
        b.Conv(x, weights(3, 4096, 1, 1)),
        b.Conv(b.Reshape(x, [1, 4096, 4]), weights(3, 4096, 1)),
        b.ConvTranspose(x, weights(4096, 3, 1, 1)),
        b.MatMul(rows, weights(4096)),
        b.Softmax(x, axis=1),
        b.LogSoftmax(rows),
    )
    assert error_without_winners(tmp_path, b, *outputs, dtype="float16") < 2e-3


def test_in_float16_a_norm_without_a_scale_does_not_overflow(tmp_path):
    b = Builder()
    x = b.Mul(b.input("x", [5, 8]), 300.0)
    centred = b.Sub(x, b.ReduceMean(x, axes=[-1]))
    unit = b.Div(centred, b.Sqrt(b.Add(b.ReduceMean(b.Pow(centred, 2.0), axes=[-1]), 1e-5)))
    assert error_without_winners(tmp_path, b, unit, dtype="float16") < 2e-3


def test_the_manifest_of_the_first_format_is_read(tmp_path):
    (tmp_path / "model.json").write_text("""{
        "format": "warmtune-model-1",
        "device": {
            "kind": "cpu", "model": "A CPU", "arch": "avx2", "cores": 2, "toolchain": "tvm 0.27.0.post1",
            "memory_bytes": 8, "cache_bytes": 4, "shared_bytes": 2,
            "peak_gbps": 0.0, "peak_float32_tflops": 0.1, "peak_half_tflops": 0.1
        },
        "inputs": [{"name": "x", "shape": [2, 3], "dtype": "float32"}],
        "outputs": ["y"],
        "weights": [{"name": "weight0", "shape": [2048], "dtype": "uint8"}],
        "program": "a.so",
        "kernels": {"b.so": "matmul"},
        "tuned_flops": 12,
        "untuned_flops": 0
    }""")
    manifest = read_manifest(tmp_path)
    assert (manifest.device.id, manifest.programs[0].inputs[0].shape) == ("cpu-a-cpu-avx2-x2", (2, 3))


@pytest.fixture(scope="module")
def untuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("untuned")
    network = read(folder, "cnn")
    compile_network(network, {}, CPU, folder / "out")
    return network, folder / "out"


def test_layers_without_a_winner_get_default_schedules(untuned):
    network, out = untuned
    model = CompiledModel(out)
    assert worst_error(model, network) < 1e-5
    assert model.manifest.programs[0].tuned_flops == 0
    assert not any(row.tuned for row in profile(model.programs[0]))


def test_two_loaded_models_share_no_memory(untuned):
    first, second = (CompiledModel(untuned[1]).programs[0] for _ in range(2))
    pointers = [{t.data_ptr() for step in model.steps for t in step.arguments[-1:]} for model in (first, second)]
    assert not pointers[0] & pointers[1]


def test_wrong_inputs_are_refused_by_name(untuned):
    model = CompiledModel(untuned[1])
    with pytest.raises(ModelError, match=r"image must be float32 \[2, 3, 20, 20\], not float64 \[1, 3, 20, 20\]"):
        model.run({"image": np.zeros((1, 3, 20, 20))})
    with pytest.raises(ModelError, match="inputs are image, not x"):
        model.run({"x": np.zeros(1)})


@pytest.mark.parametrize("pattern", ["*.so", "weights.bin", "model.json"])
def test_a_damaged_file_is_named(untuned, tmp_path, pattern):
    for file in untuned[1].iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes() + b"?" * file.match(pattern))
    with pytest.raises(ModelError, match=next(tmp_path.glob(pattern)).name):
        CompiledModel(tmp_path)


def test_a_model_for_another_device_is_refused(untuned, tmp_path):
    manifest = CompiledModel(untuned[1]).manifest.model_copy(update={"device": dataclasses.replace(GPU, arch="sm_1")})
    (tmp_path / "model.json").write_text(manifest.model_dump_json())
    with pytest.raises(ModelError, match="compiled for cuda-test-gpu"):
        CompiledModel(tmp_path)


def test_only_a_compiled_model_is_ever_replaced(untuned, tmp_path):
    network = untuned[0]
    (tmp_path / "thesis.txt").write_text("mine")
    for out in (tmp_path, tmp_path / "thesis.txt"):
        with pytest.raises(ModelError, match="left as it is"):
            compile_network(network, {}, CPU, out)
    assert (tmp_path / "thesis.txt").read_text() == "mine"
    compile_network(network, {}, CPU, untuned[1])
    assert worst_error(CompiledModel(untuned[1]), network) < 1e-5


@pytest.mark.parametrize(("name", "dtype"), [("cnn", "float16"), ("transformer", "bfloat16")])
def test_default_schedules_compile_for_a_gpu(tmp_path, name, dtype):
    pytest.importorskip("cuda.bindings")
    module, _ = fuse_untuned(read(tmp_path, name, dtype=dtype).module, defaults.target_for(GPU), WeightsFile())
    executable = defaults.build(module, GPU)
    source = executable.mod.imports[0].imports[0].inspect_source("cuda")
    with defaults.compiling_with_headers(GPU):
        assert bytes(tvm.get_global_func("tvm_callback_cuda_compile")(source)).startswith(b"\x7fELF")
    assert "split_kernel_1" not in source  # the three projections' heads come from one kernel


def test_a_model_that_sorts_loads_in_a_process_that_has_not_imported_tvm(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        top (float[5] x) => (float[2] y) <int64[1] k = {2}> { y, places = TopK(x, k) }""")
    onnx.save(model, tmp_path / "m.onnx")
    compile_network(read_network(tmp_path / "m.onnx", {}), {}, local_devices()[-1], tmp_path / "out")
    script = "import numpy, warmtune; print(*warmtune.Model('out')(x=numpy.float32([3, 9, 1, 7, 5]))['y'])"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "9.0 7.0\n"
