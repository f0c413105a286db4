"""Attention, gates, convolutions and formulas are found however a model spells them, and compute what it does."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.tuner.models.compiling import any_kernels
from tests.tuner.models.small_models import Builder
from tuner.models.check import Check
from tuner.models.compile.compiler import compile_network
from tuner.models.network import read_network
from warmtune._runtime.detect import local_devices
from warmtune._runtime.model import CompiledModel

LOWEST = float(np.finfo(np.float32).min)
TRIANGLE = np.tri(12, dtype=bool)


def of_kind(network, op):
    return [workload for workload in network.workloads if workload.op == op]


def attend(b, q, k, v, masked=lambda scores: scores):
    """Spell attention over tensors of the shape `[batch, heads, length, size]`."""
    scores = b.Div(b.MatMul(q, b.Transpose(k, perm=[0, 1, 3, 2])), 3.0)
    return b.MatMul(b.Softmax(masked(scores), axis=-1), v)


def added(visible, low):
    return np.where(visible, 0, low).astype(np.float32)


def padding(b):
    hidden = b.Sub(1.0, b.Cast(b.input("attention_mask", [2, 1, 1, 12], TensorProto.INT64), to=TensorProto.FLOAT))
    return b.Mul(hidden, LOWEST)


MASKS = {
    "none": (lambda b, s: s, (False, None, None)),
    "a triangle of -inf": (lambda b, s: b.Add(s, added(TRIANGLE, -np.inf)), (True, None, None)),
    "a triangle by where": (lambda b, s: b.Where(TRIANGLE, s, -1e4), (True, None, None)),
    "a band": (lambda b, s: b.Add(added(TRIANGLE & ~np.tri(12, k=-4, dtype=bool), LOWEST), s), (True, 4, None)),
    "a triangle that only discourages": (lambda b, s: b.Add(s, added(TRIANGLE, -2.0)), (False, None, (1, 1, 12))),
    "a triangle one key too wide": (
        lambda b, s: b.Add(s, added(np.tri(12, k=1, dtype=bool), LOWEST)),
        (False, None, (1, 1, 12)),
    ),
    "a bias for each head": (lambda b, s: b.Add(s, b.random(4, 12, 12)), (False, None, (1, 4, 12))),
    "padding": (lambda b, s: b.Add(s, padding(b)), (False, None, (2, 1, 1))),
}


@pytest.mark.parametrize(("masked", "wanted"), MASKS.values(), ids=MASKS)
def test_a_mask_becomes_the_least_that_means_the_same(checked, masked, wanted):
    b = Builder()
    q, k, v = (b.input(name, [2, 4, 12, 8]) for name in "qkv")
    (attention,) = of_kind(checked(b, attend(b, q, k, v, lambda scores: masked(b, scores))), "attention")
    assert (attention.causal, attention.window, attention.mask) == wanted
    assert attention.scale == pytest.approx(1 / 3)


FILLS = {
    "padding": (lambda b, s, keep: b.Where(keep, s, -1e9), 1),
    "a triangle and padding": (lambda b, s, keep: b.Where(keep, b.Where(TRIANGLE, s, -1e9), -1e9), 1),
    "padding and a triangle": (lambda b, s, keep: b.Where(~TRIANGLE, LOWEST, b.Where(keep, s, LOWEST)), 1),
    "padding over -inf": (lambda b, s, keep: b.Where(keep, b.Add(s, added(TRIANGLE, -np.inf)), -1e9), 1),
    "a constant that hides a row": (lambda b, s, keep: b.Where(np.tri(12, k=-1, dtype=bool), s, -1e9), 1),
    "a mild triangle and padding": (lambda b, s, keep: b.Where(keep, b.Where(TRIANGLE, s, -1e4), -1e9), 0),
}


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize(("filled", "fused"), FILLS.values(), ids=FILLS)
def test_a_replaced_score_leaves_no_trace_even_where_a_whole_row_is_replaced(tmp_path, filled, fused, dtype):
    b = Builder()
    q, k, v = (b.input(name, [2, 4, 12, 8]) for name in "qkv")
    keep = b.input("keep", [2, 1, 1, 12], TensorProto.BOOL)
    y = b.Add(
        attend(b, q, k, v, lambda scores: filled(b, scores, keep)), b.ReduceMax(b.Cast(keep, to=TensorProto.FLOAT))
    )
    network = read_network(b.save(tmp_path / "m.onnx", y, opset=17), {}, dtype=dtype)
    assert len(of_kind(network, "attention")) == fused
    local = local_devices()[-1]
    compile_network(network, any_kernels(network, local.device, tmp_path), local, tmp_path / "out")
    inputs = {name: b.random(2, 4, 12, 8, scale=scale) for name, scale in zip("qkv", (9, 9, 1), strict=True)}
    inputs["keep"] = np.arange(12) >= np.array([3, 12]).reshape(2, 1, 1, 1)
    (example,) = Check(network, [inputs]).examples
    assert max(example.errors(CompiledModel(tmp_path / "out").run(inputs)).values()) < (2e-2 if dtype else 1e-4)


def test_repeated_key_heads_are_read_once(checked):
    b = Builder()
    k, v = (b.Reshape(b.Expand(b.input(name, [2, 2, 1, 20, 8]), [2, 2, 3, 20, 8]), [2, 6, 20, 8]) for name in "kv")
    (attention,) = of_kind(checked(b, attend(b, b.input("q", [2, 6, 5, 8]), k, v)), "attention")
    assert (attention.heads, attention.kv_heads, attention.q_len, attention.kv_len) == (6, 2, 5, 20)


def test_three_projections_of_one_tensor_become_one_that_attention_reads_in_place(checked):
    b = Builder()
    x = b.input("x", [2, 40, 32])
    projections = (b.Add(b.MatMul(x, b.random(32, 32, scale=0.2)), b.random(32)) for _ in "qkv")
    mixed = attend(b, *(b.Transpose(b.Reshape(each, [2, 40, 4, 8]), perm=[0, 2, 1, 3]) for each in projections))
    merged = b.Reshape(b.Transpose(mixed, perm=[0, 2, 1, 3]), [80, 32])
    network = checked(b, b.MatMul(merged, b.random(32, 32)))
    assert [workload.op for workload in network.workloads] == ["matmul", "attention", "matmul"]
    assert not network.inventory.untuned


def test_attention_whose_weights_are_an_output_is_not_fused(checked):
    b = Builder()
    weights = b.Softmax(b.MatMul(b.input("q", [2, 12, 8]), b.input("k", [2, 8, 12])), axis=-1)
    assert not of_kind(checked(b, b.MatMul(weights, b.input("v", [2, 12, 8])), weights), "attention")


def test_a_gate_and_its_two_products_are_one_kernel(checked):
    b = Builder()
    x = b.input("x", [3, 5, 16])
    up, gate = b.MatMul(x, b.random(16, 24)), b.MatMul(x, b.random(16, 24))
    network = checked(b, b.Mul(up, b.Mul(gate, b.Sigmoid(gate))))
    assert [(workload.op, workload.activation) for workload in network.workloads] == [("gated_matmul", "silu")]


def test_any_function_of_a_product_joins_it_unless_a_step_is_used_elsewhere(checked):
    b = Builder()
    x = b.input("x", [6, 16])
    first, second = b.MatMul(x, b.random(16, 8)), b.MatMul(x, b.random(16, 12))
    shared = b.Tanh(second)
    network = checked(b, b.Mul(first, b.Tanh(first)), b.Mul(second, shared), shared)
    assert [workload.epilogue for workload in of_kind(network, "matmul")] == [("x * tanh(x)",), ()]


CONVOLUTIONS = {
    "conv1d": ("Conv", [2, 4, 19], [6, 2, 3], {"strides": [2], "pads": [2, 0], "dilations": [2]}),
    "conv3d": ("Conv", [1, 4, 5, 6, 7], [6, 2, 3, 2, 1], {"strides": [1, 2, 1], "pads": [2, 1, 0, 0, 1, 0]}),
    "conv_transpose1d": ("ConvTranspose", [2, 4, 9], [4, 3, 5], {"strides": [3], "pads": [1, 2]}),
    "conv_transpose2d": ("ConvTranspose", [2, 4, 5, 6], [4, 3, 3, 2], {"strides": [2, 2], "output_padding": [1, 0]}),
}


@pytest.mark.parametrize("op", CONVOLUTIONS)
def test_every_convolution_has_channels_last_and_takes_in_its_batch_norm(checked, op):
    b, (node, shape, filters, window) = Builder(), CONVOLUTIONS[op]
    y = getattr(b, node)(b.input("x", shape), b.random(*filters), group=2, **window)
    y = b.BatchNormalization(y, *(b.random(6, scale=0.2, mean=mean) for mean in (1, 0, 0, 1)))
    (convolution,) = of_kind(checked(b, b.Relu(y)), op)
    assert (convolution.layout[-1], convolution.epilogue) == ("C", ("bias", "relu"))


@pytest.mark.parametrize(
    ("size", "window", "strides", "op"),
    [
        ([400], [100], [100], "matmul"),
        ([20, 27], [10, 9], [10, 9], "matmul"),
        ([4, 16, 7], [2, 8, 7], [2, 8, 7], "matmul"),
        ([21, 27], [10, 9], [10, 9], "conv2d"),
        ([20, 27], [10, 9], [10, 3], "conv2d"),
        ([8, 8], [4, 4], [4, 4], "conv2d"),
    ],
)
def test_a_convolution_whose_large_windows_tile_its_input_is_a_matmul(checked, size, window, strides, op):
    b = Builder()
    y = b.Conv(b.input("x", [2, 3, *size]), b.random(5, 3, *window, scale=0.1), b.random(5), strides=strides)
    (product,) = (each for each in checked(b, b.Relu(y)).workloads if each.op != "formula")
    assert (product.op, product.epilogue) == (op, ("bias", "relu"))


LEFTOVERS = {
    "max pool": lambda b, x: b.MaxPool(b.Sub(x, 9.0), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    "average pool": lambda b, x: b.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4),
    "channel gate": lambda b, x: b.Mul(x, b.Sigmoid(b.GlobalAveragePool(x))),
    "instance norm": lambda b, x: b.InstanceNormalization(x, b.random(8), b.random(8)),
    "concatenation": lambda b, x: b.Concat(x, b.Neg(b.Transpose(x, perm=[0, 1, 3, 2])), axis=1),
    "pixel shuffle": lambda b, x: b.DepthToSpace(x, blocksize=2),
    "reversed slice": lambda b, x: b.Slice(x, [-2], [0], [3], [-3]),
    "padding": lambda b, x: b.Pad(x, [0, 0, 1, 2, 0, 0, 3, 0], 1.5),
    "gather": lambda b, x: b.Gather(x, [3, -1, 0, 0, 7], axis=2),
    "selection": lambda b, x: b.Where(b.Greater(x, 0.5), b.Exp(x), b.Cast(b.Less(x, 0.0), to=TensorProto.FLOAT)),
    "maximum": lambda b, x: b.ReduceMax(x, axes=[1, 3]),
}


@pytest.mark.parametrize("spell", LEFTOVERS.values(), ids=LEFTOVERS)
def test_what_no_other_operator_covers_is_tuned_as_formulas(checked, spell):
    b = Builder()
    assert of_kind(checked(b, spell(b, b.input("x", [2, 8, 16, 16]))), "formula")


def group_norm(b, x, shape, groups):
    """As PyTorch exports it."""
    rows = b.InstanceNormalization(b.Reshape(x, [0, groups, -1]), np.ones(groups, "f"), np.zeros(groups, "f"))
    return b.Add(b.Mul(b.Reshape(rows, shape), b.random(shape[1], 1, 1)), b.random(shape[1], 1, 1))


def gated(b, x):
    return b.Mul(x, b.Sigmoid(b.Conv(b.GlobalAveragePool(x), b.random(8, 8, 1, 1))))


def as_tokens(b, x):
    tokens = b.Transpose(b.Reshape(x, np.array([2, 8, 256])), perm=[0, 2, 1])
    mixed = b.MatMul(b.LayerNormalization(tokens, b.random(8), b.random(8)), b.random(8, 8))
    return b.Relu(b.Reshape(b.Transpose(mixed, perm=[0, 2, 1]), np.array([2, 8, 16, 16])))


BETWEEN_CONVOLUTIONS = {
    "pixels as tokens": (as_tokens, 0),
    "group norm": (lambda b, x: b.HardSigmoid(group_norm(b, x, [2, 8, 16, 16], 2)), 1),
    "resize and join": (
        lambda b, x: b.Concat(
            b.Resize(b.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), "", np.float32([1, 1, 2, 2])), x, axis=0
        ),
        1,
    ),
    "channel gate": (gated, 2),
    "wide pool of a costly value": (lambda b, x: b.AveragePool(b.Tanh(b.Concat(x, x, axis=0)), kernel_shape=[5, 5]), 2),
}


@pytest.mark.parametrize(("spell", "kernels"), BETWEEN_CONVOLUTIONS.values(), ids=BETWEEN_CONVOLUTIONS)
def test_what_lies_between_two_convolutions_takes_the_fewest_kernels(checked, tmp_path, spell, kernels):
    b = Builder()
    x = b.Conv(b.input("x", [2, 8, 16, 16]), b.random(8, 8, 1, 1, scale=0.3))
    checked(b, b.Conv(spell(b, x), b.random(8, 8, 1, 1)))
    formulas = [
        each for each in read_network(tmp_path / "m.onnx", {}, dtype="float16").workloads if each.op == "formula"
    ]
    inner = [each for each in formulas if all(t.dtype != "float32" or t.size <= 8 for t in each.tensors)]
    assert (len(inner), len(formulas)) == (kernels, kernels + 2)


@pytest.mark.parametrize("shape", [(2, 6, 20), (2, 3, 2, 1, 20), (12, 4, 5), (2, 6, 2, 2, 5), (1, 2, 120), (2, 24, 5)])
def test_a_reshape_of_a_transpose_keeps_its_order_whichever_axes_merge(checked, shape):
    b = Builder()
    moved = b.Reshape(b.Transpose(b.input("x", [2, 4, 5, 6]), perm=[0, 3, 1, 2]), np.array(shape))
    checked(b, b.Add(moved, b.random(*shape)))


def test_a_lookup_wraps_its_indices_and_adds_positions_in_one_kernel(checked):
    b = Builder()
    rows = b.Gather(b.random(50, 64), b.input("tokens", [4, 16], TensorProto.INT64))
    (formula,) = checked(b, b.Add(rows, np.broadcast_to(b.random(16, 64), (4, 16, 64)))).workloads
    assert [each.shape for each in formula.inputs] == [(50, 64), (4, 16), (1, 16, 64)]


def test_equal_formulas_are_one_workload_and_a_scan_is_reported_as_untuned(checked):
    b = Builder()
    x, y = b.input("x", [64, 64]), b.input("y", [64, 64])
    network = checked(b, b.Sin(x), b.Sin(y), b.CumSum(x, np.int64(1)))
    assert list(network.workloads.values()) == [2]
    assert list(network.inventory.untuned) == ["cumsum 64×64 float32"]


def test_a_function_that_no_test_input_keeps_finite_stays_out_of_the_kernel(tmp_path):
    b = Builder()
    product = b.MatMul(b.input("x", [6, 16]), b.random(16, 8))
    network = read_network(b.save(tmp_path / "m.onnx", b.Log(b.Sub(product, 1e4))), {})
    assert [workload.epilogue for workload in network.workloads] == [()]


def test_a_cast_to_a_half_type_and_back_still_rounds(checked):
    b = Builder()
    x = b.input("x", [64, 64])

    def rounding_error(exact):
        rounded = b.Transpose(b.Cast(exact, to=TensorProto.FLOAT16))
        return b.Sub(b.Transpose(exact), b.Cast(rounded, to=TensorProto.FLOAT))

    product = b.MatMul(x, np.eye(64, dtype=np.float32))
    direct = b.Sub(product, b.Cast(b.Cast(product, to=TensorProto.FLOAT16), to=TensorProto.FLOAT))
    assert of_kind(checked(b, rounding_error(x), direct), "formula")
