"""Kernels for the quantised and grouped products, on the emulator, a GPU and the CPU."""

import dataclasses
import functools
import random

import numpy as np
import pytest

from tests.tuner.kernels import test_cpu_kernels as cpu
from tests.tuner.kernels.arguments import run_kernel
from tests.tuner.kernels.cuda_cases import random_case
from tests.tuner.kernels.cuda_check import A100, H100, RTX5090, T4, check, library_of, local_gpu
from tests.tuner.kernels.test_product_kernels import SMALL_H100, first_config
from tuner.kernels.compiler import build_module
from tuner.kernels.cpu.vectors import UNITS
from tuner.kernels.space import KernelSpace
from tuner.ops import OPERATORS, parse_workload
from tuner.ops.lib import reference

OPS = ["scaled_matmul", "dequant_matmul", "grouped_matmul"]
SCALED = {"op": "scaled_matmul", "operands": "float8_e4m3", "scaling": "row", "dtype": "bfloat16"}
DEQUANT = {"op": "dequant_matmul", "weights": "int4", "group_size": 128, "dtype": "bfloat16", "constant_weights": True}
GROUPED = {"op": "grouped_matmul", "groups": 5, "m": 200, "n": 24, "k": 72, "dtype": "float16"}
ENDS = {
    "empty groups": [0, 70, 70, 70, 199],
    "one group takes all": [0, 0, 200, 200, 200],
    "no rows": [0] * 5,
    "bad ends": [-(2**31), 90, 3, 2**31 - 1, 7],
}
WIDE = {"m": 250, "n": 264, "k": 272}
CORNERS = {
    "block scales across a wide tile": (SCALED | WIDE | {"scaling": "block"}, {"tile_n": 192, "multicast": 1}),
    "two bands through one slot": (SCALED | WIDE, {"tile_m": 256, "tile_n": 128, "store": 1}),
    "integers in turns": (SCALED | WIDE | {"operands": "int8", "epilogue": ["bias"]}, {"pingpong": 1, "tile_n": 96}),
    "split block scales": (
        SCALED | {"m": 3, "n": 300, "k": 777, "scaling": "block", "operands": "int8", "constant_weights": True},
        {"tile_n": 112, "split_k": 3, "prefetch": 32},
    ),
    "two bands with zeros": (
        DEQUANT | WIDE | {"group_size": 16, "zero_points": True, "epilogue": ["bias", "residual"]},
        {"tile_m": 128, "tile_n": 256, "warpgroups": 2},
    ),
    "scaled sums with zeros": (
        DEQUANT | {"m": 11, "n": 136, "k": 768, "zero_points": True},
        {"scale_sums": 1, "tile_m": 16, "tile_n": 128, "k_bytes": 512, "split_k": 2},
    ),
    "groups that cross deep steps": (
        DEQUANT | {"m": 9, "n": 131, "k": 960, "group_size": 192, "weights": "int8", "dtype": "float16"},
        {"k_bytes": 512, "split_k": 2, "prefetch": 32},
    ),
}
AWKWARD = [
    SCALED | {"m": 1, "n": 1, "k": 1, "scaling": "tensor"},
    SCALED | {"m": 3, "n": 131, "k": 131, "scaling": "block", "operands": "int8", "dtype": "float32"},
    SCALED | {"m": 9, "n": 9, "k": 9, "operands": "int8", "constant_weights": True},
    DEQUANT | {"m": 1, "n": 1, "k": 2, "group_size": 1, "zero_points": True},
    DEQUANT | {"m": 1009, "n": 1, "k": 9, "group_size": 3, "weights": "int8"},
    DEQUANT | {"m": 2, "n": 37, "k": 48, "group_size": 24, "zero_points": True, "dtype": "float32"},
    DEQUANT | {"m": 7, "n": 5, "k": 8, "group_size": 4, "weights": "int8", "constant_weights": False},
    GROUPED | {"groups": 70, "m": 3, "n": 1, "k": 1},
]


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu(request):
    if request.param == "gpu" and (local_gpu() is None or local_gpu().sm != 90):
        pytest.skip("there is no Hopper GPU")
    return request.param == "gpu"


def runner(workload, family, *, gpu=False, wanted=()):
    """A function from inputs to the output of the family's first config that has the wanted knobs."""
    if family == "cpu_linear":
        return functools.partial(cpu.run, workload, cpu.CPU, first_config(workload, cpu.CPU, [family], wanted))
    device = local_gpu() if gpu else {"simt": T4, "mma": A100}.get(family, SMALL_H100)
    kernel = KernelSpace(workload, device).kernel(first_config(workload, device, [family], wanted))
    call = functools.partial(library_of(kernel, gpu=gpu), seed=0)
    return lambda inputs: run_kernel(kernel, call, inputs)[0]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("op", OPS)
def test_cpu_output_matches_the_reference(op, seed):
    rng = random.Random(seed)
    workload, _ = random_case("simt", seed, T4, max_flops=2e7, max_elements=100_000, operator=OPERATORS[op])
    cpu.check("cpu_linear", workload.model_dump(), rng, generic=seed % 2 == 1)


@pytest.mark.parametrize("fields", AWKWARD, ids=lambda fields: parse_workload(fields).label)
def test_an_awkward_workload_has_a_right_kernel_on_every_device(fields):
    workload = parse_workload(fields)
    configs = {device: first_config(workload, device, ["mma", "simt"]) for device in (T4, A100, H100, RTX5090)}
    assert all(configs.values())
    check(workload, configs[T4], device=T4)
    cpu.check("cpu_linear", fields, random.Random(0))


@pytest.mark.parametrize("op", OPS)
def test_every_small_workload_has_a_config_on_every_device(op):
    rng = random.Random(0)
    for _ in range(40):
        sizes = {"m": rng.randint(1, 20), "n": rng.choice((1, 7, 8, 17, 64)), "k": rng.choice((2, 6, 8, 18, 64))}
        groups = {"group_size": rng.choice((1, 2, sizes["k"]))} if op == "dequant_matmul" else {}
        workload = parse_workload(OPERATORS[op].random(rng) | sizes | groups)
        assert first_config(workload, dataclasses.replace(cpu.CPU, arch=rng.choice(list(UNITS))), ["cpu_linear"])
        assert first_config(workload, rng.choice((T4, A100, H100)), ["mma", "simt", f"wgmma_{op.split('_')[0]}"])


@pytest.mark.parametrize("name", CORNERS)
def test_what_random_cases_seldom_reach(name, gpu):
    fields, wanted = CORNERS[name]
    persistent = "split_k" not in wanted
    workload = parse_workload(fields | ({"m": 9000} if gpu and persistent else {}))
    device = local_gpu() if gpu else SMALL_H100 if persistent else H100
    check(workload, first_config(workload, device, ["wgmma_scaled", "wgmma_dequant"], wanted), device=device, gpu=gpu)


@pytest.mark.parametrize(
    ("family", "wanted"),
    [
        ("mma", {}),
        ("wgmma_grouped", {"pingpong": 1, "multicast": 1}),
        ("wgmma_grouped", {"tile_m": 128, "warpgroups": 2, "multicast": 2}),
    ],
)
def test_one_gpu_kernel_serves_any_ends(family, wanted, gpu):
    workload = parse_workload(GROUPED | ({"n": 1000} if gpu and wanted else {}))
    check_every_routing(workload, runner(workload, family, gpu=gpu, wanted=wanted))


def test_one_cpu_kernel_serves_any_ends():
    check_every_routing(workload := parse_workload(GROUPED), runner(workload, "cpu_linear", wanted={"register_n": 2}))


def check_every_routing(workload, run):
    """Rows that no group owns, and the weights of a group that has no rows, may hold anything."""
    for name, ends in ENDS.items():
        a, b, _ = inputs = [*reference.random_inputs(workload, 0)[:2], np.int32(ends)]
        meant = np.maximum.accumulate(np.clip(ends, 0, workload.m))
        spoilt = [a.copy(), b.copy(), inputs[2]]
        spoilt[0][meant[-1] :] = spoilt[1][np.diff(meant, prepend=0) == 0] = np.nan
        assert reference.mismatch(workload, inputs, run(spoilt)) is None, name


@pytest.mark.parametrize("family", ["cpu_linear", "simt", "wgmma_scaled"])
def test_every_fp8_value_is_read_exactly(family):
    workload = parse_workload(SCALED | {"m": 256, "n": 1, "k": 1, "scaling": "tensor", "dtype": "float32"})
    a, ones = np.arange(256, dtype=np.uint8).view("float8_e4m3fn")[:, None], np.ones(1, np.float32)
    out = runner(workload, family)([a, ones.astype(a.dtype)[:, None], ones, ones])
    np.testing.assert_array_equal(out, a.astype(np.float32))


def test_an_int8_sum_that_would_overflow_int32_is_right():
    workload = parse_workload(SCALED | {"m": 1, "n": 1, "k": 2**17 + 8, "operands": "int8", "dtype": "float32"})
    lowest, ones = np.full((1, workload.k), -128, np.int8), np.ones(1, np.float32)
    assert runner(workload, "cpu_linear")([lowest, lowest, ones, ones]) == 128**2 * workload.k


@pytest.mark.parametrize(("arch", "register"), [("avx2", "ymm"), ("avx512", "zmm")])
def test_the_cpu_multiplies_int8_in_pairs(monkeypatch, arch, register):
    monkeypatch.setattr("tuner.kernels.compiler._triple", lambda: "x86_64-linux-gnu")
    device = dataclasses.replace(cpu.CPU, arch=arch)
    workload = parse_workload(SCALED | {"m": 64, "n": 64, "k": 64, "operands": "int8"})
    config = first_config(workload, device, ["cpu_linear"], {"register_m": 4, "register_n": 2})
    assembly = build_module(cpu.program(workload, device, config), device).inspect_source("asm").splitlines()
    assert sum("vpmaddwd" in line and register in line for line in assembly) == 8
