"""Attention: its reference, what the check catches, and the values that random cases never hold."""

import dataclasses
import random

import numpy as np
import pytest
from pydantic import ValidationError

from tests.tuner.kernels import test_cpu_kernels as cpu
from tests.tuner.kernels.cuda_check import A100, H100, T4, check, local_gpu
from tuner.kernels.space import KernelSpace
from tuner.ops import parse_workload
from tuner.ops.attention import Attention
from tuner.ops.lib import reference
from warmtune._runtime.dtypes import numpy_dtype

BASE = {"op": "attention", "batch": 3, "heads": 4, "kv_heads": 2, "q_len": 20, "kv_len": 150, "head_dim": 24}
FAMILIES = ["cpu_attention", "attention_simt", "attention_mma", "attention_wgmma"]


def attention(**fields):
    return parse_workload(BASE | fields)


def named_inputs(workload):
    return dict(zip((each.name for each in workload.inputs), reference.random_inputs(workload, 0), strict=True))


def textbook(w, inputs, *, edge=0, dropped=slice(0), rescale=True):
    """Attention on whole BHSD tensors, with the weights rounded as tensor cores need them. It can be made faulty."""
    q, k, v = (inputs[name].astype(np.float32) for name in "qkv")
    k, v = (np.repeat(each, w.group_size, axis=1) for each in (k, v))
    scores = q @ k.mT * np.float32(w.softmax_scale) + np.asarray(inputs.get("mask", 0), np.float32)
    lengths = inputs.get("kv_lengths", np.full(w.batch, w.kv_len))[:, None, None, None]
    keys = np.arange(w.kv_len)
    behind = np.arange(w.q_len)[:, None] + lengths - w.q_len + edge - keys
    seen = (keys < lengths) & ((behind >= 0) & (behind < (w.window or w.kv_len + 1)) if w.causal else True)
    scores = np.where(seen, scores, -np.inf)
    scores[..., dropped] = -np.inf
    tops = np.maximum.accumulate(scores.reshape(*scores.shape[:3], 2, -1).max(-1, initial=-1e30), axis=-1)
    weights = np.exp(scores - (tops[..., 1:] if rescale else np.repeat(tops, w.kv_len // 2, axis=-1)))
    rounded = weights.astype(numpy_dtype(w.dtype)).astype(np.float32)
    return (rounded @ v / np.maximum(weights.sum(-1, keepdims=True), 1)).astype(numpy_dtype(w.dtype))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "fields",
    [{}, {"causal": True, "kv_lengths": True}, {"causal": True, "window": 9, "scale": 0.7}, {"mask": [3, 1, 20]}],
)
def test_the_reference_agrees_with_the_textbook(fields, dtype):
    w = attention(dtype=dtype, **fields)
    inputs = named_inputs(w)
    assert reference.mismatch(w, list(inputs.values()), textbook(w, inputs)) is None


def test_layouts_pages_and_a_joint_projection_only_rearrange_the_same_numbers():
    plain = attention(q_len=150)
    q, k, v = inputs = reference.random_inputs(plain, 0)
    expected = reference.expected(plain, inputs)[0].swapaxes(1, 2)
    q, k, v = (each.swapaxes(1, 2) for each in (q, k, v))
    table = np.random.default_rng(0).permutation(18).reshape(3, 6)
    pools = [each.reshape(18, 25, 2, 24)[table.argsort(axis=None)] for each in (k, v)]
    cases = [
        ({}, [q, k, v]),
        ({"joint_qkv": True}, [np.concatenate((q, k, v), 2)]),
        ({"page_size": 25}, [q, *pools, table]),
    ]
    for fields, given in cases:
        np.testing.assert_allclose(
            reference.expected(attention(q_len=150, layout="BSHD", **fields), given)[0], expected
        )


@pytest.mark.parametrize("q_len", [1, 256])
@pytest.mark.parametrize("fault", [{"dropped": slice(1024, 1040)}, {"edge": -1}, {"rescale": False}], ids=str)
def test_the_sampled_check_catches_a_dropped_block_an_edge_off_by_one_and_a_skipped_rescale(fault, q_len):
    w = attention(batch=1, heads=8, q_len=q_len, kv_len=2048, head_dim=64, causal=True, dtype="bfloat16")
    blocks, (answers,) = reference.sampled_case(w, 0)
    inputs = {each.name: np.resize(block, each.shape) for each, block in zip(w.inputs, blocks, strict=True)}
    assert answers.mismatch(textbook(w, inputs).reshape(-1)[answers.indices]) is None
    assert answers.mismatch(textbook(w, inputs, **fault).reshape(-1)[answers.indices]) is not None


def test_spellings_that_mean_the_defaults_are_one_workload():
    short = {"op": "attention", "heads": 4, "q_len": 9, "head_dim": 48, "causal": True}
    spelt_out = {
        "batch": 1,
        "kv_heads": 4,
        "kv_len": 9,
        "scale": float(np.float32(48**-0.5)),
        "window": 9,
        "layout": "bhsd",
    }
    assert parse_workload(short).key == parse_workload(short | spelt_out).key


@pytest.mark.parametrize(
    "fields",
    [{"kv_heads": 3}, {"window": 5}, {"mask": [2, 1, 1]}, {"joint_qkv": True}, {"scale": 0}, {"head_dim": 2048}],
)
def test_a_refusal_names_the_field(fields):
    with pytest.raises(ValidationError) as refusal:
        attention(**fields)
    assert [error["loc"][1] for error in refusal.value.errors()] == list(fields)


def test_only_the_scores_that_a_query_sees_count_as_flops():
    for q_len, kv_len, window in ((5, 9, None), (9, 5, None), (7, 20, 3), (20, 20, 6)):
        behind = np.arange(q_len)[:, None] + kv_len - q_len - np.arange(kv_len)
        w = attention(q_len=q_len, kv_len=kv_len, window=window, causal=True)
        assert w.visible_pairs == np.count_nonzero((behind >= 0) & (behind < (window or kv_len)))


def test_every_workload_has_a_kernel_on_every_device():
    rng = random.Random(0)
    corners = [{"heads": 1, "kv_heads": 1, "q_len": 1, "kv_len": 1, "head_dim": size} for size in (1, 8, 256, 1024)]
    corners += [{"heads": 1009, "kv_heads": 1, "head_dim": 248, "mask": [1, 1009, 20], "kv_len": 1009}]
    for fields in (
        *(BASE | each | {"dtype": "float16"} for each in corners),
        *(Attention.random(rng) for _ in range(12)),
    ):
        for device in (T4, A100, H100, cpu.CPU, dataclasses.replace(cpu.CPU, arch="avx512")):
            assert KernelSpace(parse_workload(fields), device).sample(), (fields, device.arch)


def large_scores(inputs):
    inputs["q"] *= 60


def invalid_keys_are_nan(inputs):
    inputs["kv_lengths"][:] = 0, 7, 1000
    for name in "kv":
        inputs[name][0], inputs[name][1, :, 7:] = np.nan, np.nan
    inputs["mask"][0], inputs["mask"][1, ..., 7:] = np.nan, np.nan


def unused_pages_are_nan_and_their_numbers_wild(inputs):
    inputs["kv_lengths"][:] = 21, -5, 150
    table = inputs["page_table"]
    for name in "kv":
        pool = inputs[name] = np.concatenate((inputs[name], inputs[name][:2]))
        pool[table[0, 1], 5:], pool[table[0, 2:]], pool[table[1]], pool[table[2, 9], 6:] = [np.nan] * 4
    table[0, 2:], table[1], table[2, 0] = 2**31 - 1, -1, len(pool) - 1
    inputs["k"][-1], inputs["v"][-1] = 0.25, 0.5


def masks_hide_whole_rows(inputs):
    mask = inputs["mask"]
    mask[0, 0, 3], mask[1, 0, :, :140] = -np.inf, -np.inf
    mask[2, 0, 5], mask[2, 0, 6, :140] = [-3e38] * 2  # near the type's lowest value, which is not the same as -inf
    mask[2, 0, 7] = -1e9 * 2.0**64  # what a model's fill of -1e9 becomes


AWKWARD_VALUES = {
    large_scores: {"causal": True, "q_len": 170},
    invalid_keys_are_nan: {"kv_lengths": True, "causal": True, "mask": [3, 1, 1]},
    unused_pages_are_nan_and_their_numbers_wild: {"kv_lengths": True, "page_size": 16},
    masks_hide_whole_rows: {"mask": [3, 1, 20]},
}


def check_awkward_values(family, change, seed, *, gpu=False):
    w = attention(dtype="float32" if family == "attention_simt" else "bfloat16", **AWKWARD_VALUES[change])
    change(inputs := named_inputs(w))
    inputs, device = list(inputs.values()), local_gpu() if gpu else cpu.CPU if family == "cpu_attention" else H100
    configs = [config for config in KernelSpace(w, device).sample() if config.family == family]
    if not configs:
        pytest.skip("the family does not run on this GPU")
    config = random.Random(seed).choice([each for each in configs if (each.knobs.get("split_k", 1) > 1) <= seed % 2])
    if family == "cpu_attention":
        assert reference.mismatch(w, inputs, cpu.run(w, device, config, inputs)) is None
    else:
        check(w, config, inputs=inputs, gpu=gpu, generic=seed % 4 > 1)


@pytest.mark.parametrize("change", AWKWARD_VALUES)
@pytest.mark.parametrize("family", FAMILIES)
def test_awkward_values(family, change):
    check_awkward_values(family, change, list(AWKWARD_VALUES).index(change))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("change", AWKWARD_VALUES)
@pytest.mark.parametrize("family", FAMILIES[1:])
def test_awkward_values_on_a_gpu(family, change, seed):
    if local_gpu() is None:
        pytest.skip("there is no GPU")
    check_awkward_values(family, change, seed, gpu=True)
