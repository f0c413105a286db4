"""Small models on which a compiler easily goes wrong give the right answers, in float32 and in the half types."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto

from tests.tuner.models.compiling import any_kernels
from tests.tuner.models.small_models import TRANSFORMER_SHAPES, Builder, transformer
from tuner.models import ModelError
from tuner.models.check import Check
from tuner.models.compile.compiler import compile_network
from tuner.models.network import read_network
from tuner.models.onnx.samples import random_sample, read_samples
from tuner.models.passes import folding
from warmtune._runtime.detect import local_devices
from warmtune._runtime.model import CompiledModel

CPU = local_devices()[-1]
LOWEST = float(np.finfo(np.float32).min)


def compiled(folder, builder, *outputs, opset=17, dtype=None):
    network = read_network(builder.save(folder / "m.onnx", *outputs, opset=opset), {}, dtype=dtype)
    compile_network(network, {}, CPU, folder / "out")
    return network, CompiledModel(folder / "out")


def assert_matches(network, model, limit, **inputs):
    example = Check(network, [inputs] if inputs else None).examples[0]
    errors = example.errors(model.run(example.inputs))
    assert {name: error for name, error in errors.items() if error > limit} == {}


@pytest.mark.parametrize(("dtype", "limit"), [("float16", 3e-3), ("bfloat16", 2e-2)])
def test_angles_squares_statistics_and_guards_stay_in_float32(tmp_path, dtype, limit):
    b = Builder()
    places = b.Cast(b.input("places", [6, 1], TensorProto.INT64), to=TensorProto.FLOAT)
    x = b.MatMul(b.input("x", [6, 64]), np.eye(64, dtype=np.float32))
    speeds = np.geomspace(1, 1e-4, 64, dtype=np.float32)[None]
    length = b.Sqrt(b.ReduceSum(b.Mul(x, x), [1]))
    outputs = (
        b.Mul(x, b.Sin(b.MatMul(places, speeds))),
        b.Mul(x, b.Cos(b.Mul(places, speeds))),
        b.Div(x, b.Max(length, 1e-10)),
        b.MatMul(b.Div(x, b.Add(b.ReduceL2(x, axes=[1]), 1e-9)), b.random(64, 4)),
        b.InstanceNormalization(b.Reshape(x, [2, 3, 64]), b.random(3), b.random(3)),
        b.Log(b.ReduceSum(b.Exp(b.Div(x, 40.0)), [1])),
        b.Mul(b.Mul(x, 1e6), 1e-7),
        b.Log(b.Add(b.Softmax(x), 1e-20)),
    )
    network, model = compiled(tmp_path, b, *outputs, dtype=dtype)
    assert {workload.dtype for workload in network.workloads if "64×64" in workload.label} == {dtype}
    scales = np.array([300, 0, 1, 300, 1e-2, 20], np.float32)[:, None]
    exact = (b.random(6, 64) * scales).astype(dtype).astype(np.float32)
    assert_matches(network, model, limit, x=exact, places=np.arange(70001, 70007)[:, None])


@pytest.mark.parametrize("hidden", [LOWEST, -1e9, -1e4])
def test_a_row_that_is_wholly_masked_gives_what_float32_gives(tmp_path, hidden):
    b = Builder()
    q, k = b.input("q", [4, 8]), b.input("k", [8, 4])
    keep = b.Mul(b.Cast(b.input("keep", [1, 4], TensorProto.INT64), to=TensorProto.FLOAT), np.tri(4, dtype=np.float32))
    outputs = (
        b.Softmax(b.Add(b.MatMul(q, k), b.Mul(b.Sub(1.0, keep), hidden))),
        b.Softmax(b.Where(b.Greater(keep, 0.0), b.MatMul(b.Neg(q), k), hidden)),
        b.Softmax(b.Add(b.MatMul(b.Abs(q), k), np.triu(np.full((4, 4), hidden, np.float32)))),
    )
    network, model = compiled(tmp_path, b, *outputs, dtype="float16")
    assert_matches(network, model, 5e-3, q=b.random(4, 8), k=b.random(8, 4), keep=np.array([[0, 0, 1, 1]]))


def test_tiny_weights_are_narrowed_only_where_their_result_is_added_to_something_larger(tmp_path):
    b = Builder()
    x = b.MatMul(b.input("x", [6, 16]), b.random(16, 16))
    branch, alone = (b.Mul(b.Add(b.MatMul(x, b.random(16, n)), b.random(n)), b.random(n, scale=1e-7)) for n in (16, 8))
    token = b.Add(b.Concat(b.random(1, 16, scale=1e-7), x, axis=0), b.random(7, 16))
    network, model = compiled(tmp_path, b, b.Add(x, branch), alone, b.Softmax(token), dtype="float16")
    dtypes = {(each.op, each.outputs[0].shape[-1], each.dtype) for each in network.workloads}
    assert dtypes == {("matmul", 16, "float16"), ("matmul", 8, "float32"), ("softmax", 16, "float16")}
    assert_matches(network, model, 5e-3)


def test_a_tiny_bias_joins_its_product_in_float16_and_a_guard_does_not(tmp_path):
    b = Builder()
    x = b.input("x", [6, 16])
    biased = b.Relu(b.Add(b.MatMul(x, b.random(16, 16)), b.random(16, scale=1e-6)))
    guarded = b.Reciprocal(b.Add(b.MatMul(x, b.random(16, 8)), np.full(8, 1e-9, np.float32)))
    network, model = compiled(tmp_path, b, biased, guarded, dtype="float16")
    assert {each.n: each.epilogue for each in network.workloads if each.op == "matmul"} == {16: ("bias", "relu"), 8: ()}
    np.testing.assert_allclose(model.run({"x": np.zeros((6, 16), np.float32)})[network.output_names[1]], 1e9, 1e-6)


def test_softplus_keeps_its_negative_tail(tmp_path):
    b = Builder()
    network, model = compiled(tmp_path, b, b.Softplus(b.input("x", [161])))
    x = np.linspace(-80, 80, 161, dtype=np.float32)
    np.testing.assert_allclose(model.run({"x": x})[network.output_names[0]], np.logaddexp(0, x), 1e-5)


def test_the_check_pads_on_both_sides_at_the_usual_scale(tmp_path):
    b = Builder()
    network, _ = compiled(tmp_path, b, b.Mul(b.input("x", [1, 8]), b.input("mask", [1, 8])))
    assert [example.inputs["mask"][0, [0, -1]].tolist() for example in Check(network).examples] == [[1, 0], [0, 1]]


def test_the_check_allows_an_answer_where_onnx_runtime_overflows_on_large_inputs(tmp_path):
    b = Builder()
    network, model = compiled(tmp_path, b, b.Log(b.Sigmoid(b.input("x", [4, 64]))))
    assert Check(network).judge(model.run).problem is None


def test_a_model_saved_in_bfloat16_compiles_and_is_checked(tmp_path):
    b = Builder()
    x = b.MatMul(b.input("x", [4, 32], TensorProto.BFLOAT16), b.random(32, 64).astype(ml_dtypes.bfloat16))
    y = b.Cast(b.Sqrt(b.Cast(b.ReduceMean(b.Mul(x, x), axes=[1]), to=TensorProto.FLOAT)), to=TensorProto.BFLOAT16)
    network, model = compiled(tmp_path, b, b.Div(b.Relu(x), y))
    verdict = Check(network).judge(model.run)
    assert verdict.problem is None
    assert 0 < max(verdict.errors.values()) < 1e-2


def test_awkward_shapes_and_attributes_match_onnx_runtime(tmp_path):
    b = Builder()
    x = b.Conv(b.input("x", [2, 4, 5, 6]), b.random(4, 4, 1, 1))
    pooled = b.GlobalAveragePool(x)
    outputs = (
        b.Mul(pooled, b.Sigmoid(b.ReduceMax(b.ReduceMean(pooled, axes=[2, 3]), axes=[3]))),
        b.Softmax(pooled, axis=2),
        b.LayerNormalization(x, b.random(4, 5, 6), b.random(4, 5, 6), axis=1),
        b.LayerNormalization(x, b.random(6)),
        b.Resize(x, "", np.array([1, 1, 1.7, 0.6], np.float32), mode="linear"),
        b.Resize(x, "", np.array([1, 1, 2, 1.5], np.float32), mode="nearest"),
        b.ConvTranspose(x, b.random(4, 2, 3, 3), strides=[2, 2], output_shape=[10, 12]),
        b.ConvTranspose(x, b.random(4, 2, 3, 2), strides=[2, 3], dilations=[2, 2], group=2, pads=[1, 0, 0, 1]),
        b.AveragePool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1),
        b.Min(x, pooled, b.Max(x, 0.5)),
        b.Sum(x, pooled, x),
        b.Mod(x, 7.0, fmod=1),
        b.Pow(x, np.array(3)),
        b.Pad(b.Slice(x, [-1], [-99], [3], [-2]), [0, 1, 1, 0, 0, 0, 2, -1]),
        b.Concat(x, b.Tile(pooled, [1, 1, 5, 6]), axis=1),
        b.CumSum(x, np.array(2)),
        b.Cast(b.ArgMax(x, axis=1), to=TensorProto.FLOAT),
    )
    assert_matches(*compiled(tmp_path, b, *outputs), 1e-5)


@pytest.mark.parametrize("opset", [9, 10, 11])
def test_old_operator_sets_keep_their_meaning(tmp_path, opset):
    b = Builder()
    x, scales = b.input("x", [1, 2, 3, 4]), np.array([1, 1, 2, 2.5], np.float32)
    empty = np.zeros(0, np.float32)
    if opset == 11:
        resized = [b.Resize(x, empty, empty, [1, 2, 7, 8])]
    else:
        resized = [(b.Upsample if opset == 9 else b.Resize)(x, scales, mode=mode) for mode in ("nearest", "linear")]
    outputs = (b.Mul(x, b.LogSoftmax(b.random(1, 2, 3, 4), axis=1)), b.Softmax(x, axis=2), *resized)
    assert_matches(*compiled(tmp_path, b, *outputs, opset=opset), 1e-5)


def test_a_group_norm_keeps_a_small_variance_beside_a_large_mean(tmp_path):
    b = Builder()
    y = b.GroupNormalization(b.input("x", [1, 6, 20, 20]), b.random(6), b.random(6), num_groups=3)
    assert_matches(*compiled(tmp_path, b, y, opset=21), 1e-3, x=b.random(1, 6, 20, 20, scale=0.1, mean=500))


def test_a_group_norm_is_not_misled_by_its_first_positions(tmp_path):
    b = Builder()
    y = b.GroupNormalization(b.input("x", [1, 4, 32, 32]), b.random(4), b.random(4), num_groups=2, epsilon=1e-12)
    x = b.random(1, 4, 32, 32, scale=1e-3)
    x[:, :, 0, :16] += 1000
    assert_matches(*compiled(tmp_path, b, y, opset=21), 1e-4, x=x)


def test_a_nan_survives_maxima_and_clips(tmp_path):
    b = Builder()
    x = b.input("x", [2, 16])
    outputs = (b.Relu(x), b.Clip(x, 0.0, 6.0), b.Max(0.0, x), b.Min(x, 1.0), b.HardSigmoid(x), b.ReduceMax(x, axes=[1]))
    values = b.random(2, 16)
    values[0, 0] = np.nan
    for found in compiled(tmp_path, b, *outputs)[1].run({"x": values}).values():
        assert np.argwhere(np.isnan(found)).tolist() == [[0, 0]]


def test_wild_indices_wrap_and_integer_division_never_traps(tmp_path):
    b = Builder()
    n, table = b.input("n", [4], TensorProto.INT64), np.arange(5) * 10
    outputs = (
        b.Gather(table, n),
        b.GatherElements(table, n),
        b.GatherND(table, b.Unsqueeze(n, [1])),
        b.ScatterElements(table, n, [1, 2, 3, 4]),
        b.Div([7, -(2**63), -7, 7], n),
        b.Mod([7, -(2**63), -7, 7], n),
    )
    found = compiled(tmp_path, b, *outputs)[1].run({"n": np.array([0, -1, 2, 10**12 + 3])})
    wanted = [[0, 40, 20, 30]] * 3 + [[1, 10, 3, 4, 2], [0, -(2**63), -3, 0], [0, 0, 1, 7]]
    assert [values.tolist() for values in found.values()] == wanted


def test_every_node_that_cannot_be_compiled_is_listed_at_once(tmp_path):
    b = Builder()
    x = b.input("x", [3, 3])
    outputs = (
        b.Relu(b.NonZero(x)),
        b.Pad(b.Abs(x), [1] * 4, mode="odd"),
        b.Gather(x, [3]),
        b.Det(b.Det(b.Unsqueeze(x, [0]))),
    )
    with pytest.raises(ModelError, match=r"(?s)'nonzero0'.*'pad3': mode=odd.*'gather4': its index 3 .*'det6'.*'det7'"):
        read_network(b.save(tmp_path / "m.onnx", *outputs), {})


def test_tied_weights_are_stored_once(tmp_path):
    b = Builder()
    table = b.random(300, 16)
    logits = b.MatMul(b.Gather(table, b.input("ids", [5], TensorProto.INT64)), table.T.copy())
    network, model = compiled(tmp_path, b, logits)
    assert [workload.constant_weights for workload in network.workloads if workload.op == "matmul"] == [False]
    assert (tmp_path / "out/weights.bin").stat().st_size == table.nbytes
    assert_matches(network, model, 1e-5)


def test_random_inputs_look_like_real_ones(tmp_path):
    network = read_network(transformer(tmp_path / "m.onnx"), TRANSFORMER_SHAPES)
    right, left = (random_sample(network.simplified, seed) for seed in (0, 1))
    assert 25 < right["tokens"].max() < 50
    assert right["mask"][:, [0, -1]].tolist() == [[1, 0]] * 2
    assert left["mask"][:, [0, -1]].tolist() == [[0, 1]] * 2


def test_the_check_fails_a_wrong_rewrite_and_names_its_node(tmp_path, monkeypatch):
    fold = folding._scaled
    monkeypatch.setattr(folding, "_scaled", lambda graph, x, factor: fold(graph, x, factor * 1.1))
    b = Builder()
    y = b.Tanh(b.Neg(b.Mul(b.MatMul(b.Relu(b.input("x", [4, 8])), b.random(8, 8)), 0.1)))
    network, model = compiled(tmp_path, b, y)
    check = Check(network)
    assert check.first_difference(check.judge(model.run).failed.inputs, {}, CPU) == "Mul node 'mul2'"


@pytest.mark.parametrize("spoilt", [lambda x: abs(x).max() > 100, lambda x: abs(x).max() < 0.01])
def test_the_check_tries_large_and_small_inputs(tmp_path, spoilt):
    b = Builder()
    y = b.LpNormalization(b.input("x", [4, 8]))
    network, model = compiled(tmp_path, b, y)
    verdict = Check(network).judge(lambda inputs: {y: model.run(inputs)[y] * (not spoilt(inputs["x"]))})
    assert "scaled by" in verdict.problem


def test_the_check_allows_for_rounded_weights_where_large_inputs_magnify_them(tmp_path):
    b = Builder()
    weights = b.random(16, 32)
    pooled = b.ReduceMean(b.Abs(b.input("x", [1, 100_000, 16])), axes=[1])
    y = b.Tanh(b.Add(b.MatMul(pooled, 2 * (weights - weights.mean(axis=0))), b.random(32)))
    network, model = compiled(tmp_path, b, y, dtype="float16")
    check = Check(network)
    large = check._at_scale(256)
    assert large.errors(model.run(large.inputs))[y] > check.tolerance
    assert check.judge(model.run).problem is None


def test_every_formula_that_is_tuned_for_a_half_type_is_used(tmp_path):
    b = Builder()
    x, y = (b.MatMul(b.input(name, [2, 8, 8, 32]), b.random(32, 32)) for name in "xy")
    mixed = b.Add(x, b.Transpose(y, perm=[0, 2, 1, 3]))
    normed = b.LayerNormalization(mixed, b.random(32), b.random(32))
    twins = [b.Add(b.MatMul(normed, b.random(32, 32)), mixed) for _ in range(2)]
    network = read_network(b.save(tmp_path / "m.onnx", b.Concat(*twins, axis=1), opset=17), {}, dtype="float16")
    manifest = compile_network(network, any_kernels(network, CPU.device, tmp_path), CPU, tmp_path / "out")
    assert set(manifest.kernels.values()) == {workload.label for workload in network.workloads}


def test_the_users_samples_are_read_or_refused_by_name(tmp_path):
    file, path = read_network(transformer(tmp_path / "m.onnx"), TRANSFORMER_SHAPES).file, tmp_path / "samples.npz"
    ones = np.ones((3, 2, 9), np.int32)
    np.savez_compressed(path, tokens=ones, mask=ones)
    assert [sample["mask"].dtype for sample in read_samples(path, file)] == [np.int64] * 3
    for arrays, message in [
        ({"tokens": ones}, "inputs are tokens, mask"),
        ({"tokens": ones, "mask": ones[0]}, "same positive number of samples"),
        ({"tokens": ones * 0.5, "mask": ones}, r"tokens in .* is float64 \[3, 2, 9\], but the model takes int64"),
        ({"tokens": ones.astype(object), "mask": ones}, "numeric arrays"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(ModelError, match=message):
            read_samples(path, file)


def test_functions_constant_branches_and_split_shapes_are_resolved(tmp_path):
    text = """<ir_version: 10, opset_import: ["": 18, "local": 1]>
        model (float[2, 6] x) => (float[6, 2] y) {
            sizes = Shape(x)
            rows, columns = Split<num_outputs=2>(sizes)
            is_wide = Less(rows, columns)
            z = If(is_wide) <then_branch = a () => (float[2, 6] t) { t = local.Twice(x) },
                             else_branch = b () => (float[2, 6] e) { e = Neg(x) }>
            swapped = Concat<axis=0>(columns, rows)
            y = Reshape(z, swapped)
        }
        <domain: "local", opset_import: ["": 18]> Twice (v) => (w) { w = Add(v, v) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    network = read_network(tmp_path / "m.onnx", {})
    compile_network(network, {}, CPU, tmp_path / "out")
    assert_matches(network, CompiledModel(tmp_path / "out"), 0)


def test_onnx_runtimes_own_operators_are_translated(tmp_path):
    b = Builder()
    x = b.BiasGelu(b.input("x", [2, 3, 8]), b.random(8), domain="com.microsoft")
    y = b.LayerNormalization(b.Reshape(x, b.Shape(x)), b.random(8), b.random(8))
    proto = onnx.load(b.save(tmp_path / "m.onnx", y, opset=14))
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(proto, tmp_path / "m.onnx")
    network = read_network(tmp_path / "m.onnx", {})
    compile_network(network, {}, CPU, tmp_path / "out")
    assert_matches(network, CompiledModel(tmp_path / "out"), 1e-5)


def test_sequences_of_fixed_length_are_resolved(tmp_path):
    b = Builder()
    x = b.input("x", [3, 4])
    rows = b.SequenceErase(b.SplitToSequence(x, keepdims=0), np.array(0))
    grown = b.SequenceInsert(
        b.SequenceInsert(b.SequenceEmpty(), b.SequenceAt(rows, np.array(-1))), b.random(4), np.array(0)
    )
    pieces = b.SplitToSequence(x, [1, 3], axis=1)
    outputs = (
        b.ConcatFromSequence(grown, axis=0, new_axis=1),
        b.SequenceAt(pieces, np.array(1)),
        b.SequenceLength(rows),
    )
    assert_matches(*compiled(tmp_path, b, *outputs), 0)


def test_the_standards_attention_passes_the_check_with_a_left_padded_causal_mask(tmp_path):
    b = Builder()
    keep = b.And(b.input("mask", [1, 6], TensorProto.BOOL), np.tri(6, dtype=bool))
    y = b.Attention(*(b.input(name, [1, 2, 6, 8]) for name in "qkv"), b.Where(keep, 0.0, LOWEST))
    network, model = compiled(tmp_path, b, y, opset=23, dtype="float16")
    assert [workload.op for workload in network.workloads] == ["attention"]
    assert Check(network).judge(model.run).problem is None
