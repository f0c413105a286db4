"""Quantised matmuls become the quantised operators however ONNX spells them, and compute what ONNX Runtime does."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.tuner.models.compiling import any_kernels, worst_error
from tests.tuner.models.small_models import Builder
from tuner.models import ModelError
from tuner.models.check import TOLERANCES, Check
from tuner.models.compile.compiler import compile_network
from tuner.models.network import read_network
from warmtune._runtime.detect import local_devices
from warmtune._runtime.model import CompiledModel

K, N = 48, 10


def network_of(builder, output, folder, dtype=None):
    return read_network(builder.save(folder / "m.onnx", output, opset=21), {}, dtype=dtype)


def integers(b, low, high, shape, dtype):
    return b.rng.integers(low, high, shape).astype(dtype)


def scales(b, *shape):
    return b.rng.uniform(0.01, 0.02, shape).astype(np.float32)


def dynamic(b, x, weights, zeros):
    """This is what ONNX Runtime's `quantize_dynamic` writes."""
    stored, scale, zero = (f"{x}.{part}" for part in ("stored", "scale", "zero"))
    b.nodes.append(helper.make_node("DynamicQuantizeLinear", [x], [stored, scale, zero]))
    sums = b.Cast(b.MatMulInteger(stored, weights, zero, zeros), to=TensorProto.FLOAT)
    return b.Relu(b.Add(b.random(len(zeros)), b.Mul(sums, b.Mul(scale, scales(b, len(zeros))))))


def pair(b, x):
    x = b.DequantizeLinear(b.QuantizeLinear(b.Flatten(x, axis=2), 0.03, np.uint8(100)), 0.03, np.uint8(100))
    weights = b.DequantizeLinear(integers(b, -127, 128, (N, K), np.int8), scales(b, N), np.zeros(N, np.int8), axis=0)
    return b.Gemm(x, weights, b.random(N), transB=1)


def blocks(b, x):
    weights = integers(b, -8, 8, (K, N), ml_dtypes.int4)
    return b.MatMul(x, b.DequantizeLinear(weights, scales(b, 3, N), axis=0, block_size=16))


def n_bits(b, x, bits, *more, **attributes):
    """The second block of 32 is only half full."""
    weights = integers(b, 0, 256, (N, 2, 4 * bits), np.uint8)
    sizes = {"K": K, "N": N, "bits": bits, "block_size": 32}
    return b.MatMulNBits(x, weights, scales(b, N, 2), *more, domain="com.microsoft", **sizes, **attributes)


SPELLINGS = {
    "dynamic": (
        lambda b, x: dynamic(b, x, integers(b, -128, 128, (K, N), np.int8), np.zeros(N, np.int8)),
        "scaled_matmul 6×10×48 int8 row float32 constant bias relu",
    ),
    "dynamic, with the weights' own zeros": (
        lambda b, x: dynamic(b, x, integers(b, 0, 256, (K, N), np.uint8), integers(b, 99, 150, N, np.uint8)),
        "scaled_matmul 6×10×48 int8 row float32 constant residual bias relu",
    ),
    "pairs around Gemm": (pair, "scaled_matmul 6×10×48 int8 row float32 constant bias"),
    "weights alone": (
        lambda b, x: b.MatMul(x, b.DequantizeLinear(integers(b, 0, 256, (K, N), np.uint8), 0.01, np.uint8(77))),
        "dequant_matmul 6×10×48 int8 g48 zeros float32 constant",
    ),
    "blocks of int4": (blocks, "dequant_matmul 6×10×48 int4 g16 float32 constant"),
    "four bits with zeros": (
        lambda b, x: n_bits(b, x, 4, integers(b, 0, 256, (N, 1), np.uint8), "", b.random(N), accuracy_level=4),
        "dequant_matmul 6×10×48 int4 g16 zeros float32 constant bias",
    ),
    "eight bits": (lambda b, x: n_bits(b, x, 8), "dequant_matmul 6×10×48 int8 g16 float32 constant"),
}


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_quantised_matmul_becomes_one_kernel(name, kind, tmp_path):
    local = next((each for each in local_devices() if each.device.kind == kind), None) or pytest.skip("no GPU")
    b, (spell, label) = Builder(), SPELLINGS[name]
    network = network_of(b, spell(b, b.input("x", [2, 3, K])), tmp_path)
    assert [workload.label for workload in network.workloads] == [label]
    compile_network(network, any_kernels(network, local.device, tmp_path), local, tmp_path / "out")
    assert worst_error(CompiledModel(tmp_path / "out"), network) < 1e-5


def test_narrow_weights_are_right_without_a_tuned_kernel(tmp_path):
    b = Builder()
    network = network_of(b, n_bits(b, b.input("x", [3, K]), 4), tmp_path)
    compile_network(network, {}, local_devices()[-1], tmp_path / "out")
    assert worst_error(CompiledModel(tmp_path / "out"), network) < 1e-5


def test_narrow_weights_stay_narrow_in_a_half_model(tmp_path):
    b = Builder()
    network = network_of(b, blocks(b, b.input("x", [3, K])), tmp_path, "float16")
    assert "dequant_matmul 3×10×48 int4 g16 float16 constant" in [workload.label for workload in network.workloads]


def test_reordered_groups_are_refused_by_name(tmp_path):
    b = Builder()
    with pytest.raises(ModelError, match="g_idx"):
        network_of(b, n_bits(b, b.input("x", [3, K]), 4, "", np.zeros(K, np.int32)), tmp_path)


def test_the_check_allows_for_rounded_activations_and_still_sees_a_wrong_answer(tmp_path):
    b = Builder()
    x = b.input("x", [32, 128])
    for _ in range(6):
        x = dynamic(b, x, integers(b, -128, 128, (128, 128), np.int8), np.zeros(128, np.int8))
    check = Check(network_of(b, x, tmp_path))
    assert TOLERANCES["float32"] < check.tolerance < 0.1
    assert check.judge(lambda _: {name: 1.2 * x for name, x in check.examples[0].outputs.items()}).failed
