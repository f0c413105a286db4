"""Every CUDA family, on seeded random shapes, types, epilogues and knobs. Odd seeds test the generic build.

On a GPU, `pytest -m gpu -n 8` shares the cases among processes, and `compute-sanitizer --target-processes all` in front
of it checks their memory accesses.
"""

import dataclasses
import subprocess

import pytest

from tests.tuner.kernels.cuda_cases import random_case
from tests.tuner.kernels.cuda_check import A100, H100, check, local_gpu, require
from tuner.kernels import compiler, families, nvrtc

FAMILIES = sorted(families("cuda"))
HOPPER_ONLY = {"wgmma"}
SMALL = {"max_flops": 2e7, "max_elements": 150_000}
LARGE = {"max_flops": 2e9, "max_elements": 2_000_000}


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("family", FAMILIES)
def test_emulated_output_matches_the_reference(family, seed):
    # With few multiprocessors, a small workload already gives a persistent block several tiles.
    device = dataclasses.replace(H100, cores=4) if seed % 4 >= 2 else H100
    if seed >= 8 and family not in HOPPER_ONLY:
        device = A100
    workload, config = random_case(family, seed, device, **SMALL)
    check(workload, config, generic=seed % 2 == 1, device=device, seed=seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("family", FAMILIES)
def test_gpu_output_matches_the_reference_with_the_same_bits_every_time(family, seed):
    if local_gpu() is None:
        pytest.skip("there is no GPU")
    case = random_case(family, seed, local_gpu(), **(SMALL if seed % 3 == 0 else LARGE))
    if case is None:
        pytest.skip("the family does not run on this GPU")
    check(*case, generic=seed % 2 == 1, gpu=True, seed=seed, runs=3)


@pytest.mark.parametrize(
    ("family", "device"),
    [(family, H100) for family in FAMILIES] + [(family, A100) for family in FAMILIES if family not in HOPPER_ONLY],
    ids=lambda value: getattr(value, "arch", value),
)
def test_nvcc_compiles_the_family(family, device, tmp_path):
    require("nvcc")
    case = random_case(family, 0, device, **LARGE)
    program = compiler.write_program(case[0], device, case[1], generic=device is H100)
    (tmp_path / "kernel.cu").write_text(compiler.build_module(program, device).imports[0].inspect_source("cuda"))
    arch = compiler.cuda_arch(device)
    command = ["nvcc", "-cubin", f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}", "kernel.cu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "kernel.cubin").read_bytes().startswith(b"\x7fELF")


def test_an_empty_compiler_log_leaves_pythons_shared_bytes_alone():
    cubin, log = nvrtc.compile_cubin('extern "C" __global__ void nothing() {}', "sm_80")
    assert cubin.startswith(b"\x7fELF") and log == ""
    assert [bytes([value])[0] for value in range(256)] == list(range(256))
    assert " ".encode()[0] == ord(" ")  # noqa: UP012
