"""Every CUDA family, on seeded random shapes, types, epilogues and knobs. Odd seeds test the generic build.

On a GPU, `pytest -m gpu -n 8` shares the cases among processes. To check their memory accesses, put
`compute-sanitizer --target-processes all --report-api-errors no` in front and use `-n 3`, as many start too slowly.
"""

import dataclasses
import subprocess

import pytest

from tests.tuner.kernels.cuda_cases import random_case
from tests.tuner.kernels.cuda_check import A100, H100, RTX5090, T4, check, local_gpu, require
from tuner.kernels import compiler, families, nvrtc
from tuner.kernels.space import KernelSpace

FAMILIES = sorted(families("cuda"))
HOPPER_ONLY = {"wgmma", "wgmma_dequant", "wgmma_grouped", "wgmma_scaled", "attention_wgmma"}
ON_TURING = [
    "attention_simt",
    "depthwise",
    "depthwise_direct",
    "depthwise_planes",
    "fft_depthwise",
    "formula_contract",
    "formula_map",
    "formula_reduce",
    "formula_transpose",
    "gemv",
    "lines",
    "rowwise",
    "simt",
]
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
    program = compiler.write_program(KernelSpace(case[0], device).kernel(case[1]), generic=device is H100)
    (tmp_path / "kernel.cu").write_text(compiler.build_module(program, device).imports[0].inspect_source("cuda"))
    arch = compiler.cuda_arch(device)
    command = ["nvcc", "-cubin", f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}", "kernel.cu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "kernel.cubin").read_bytes().startswith(b"\x7fELF")


def nvrtc_accepts(workload, config, device):
    module = compiler.build_module(
        compiler.write_program(KernelSpace(workload, device).kernel(config), generic=True), device
    )
    cubin, _ = nvrtc.compile_cubin(module.imports[0].inspect_source("cuda"), compiler.cuda_arch(device))
    return cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("family", ON_TURING)
def test_the_oldest_gpus_get_only_instructions_that_they_have(family, dtype):
    cases = (random_case(family, seed, T4, **SMALL) for seed in range(100))
    workload, config = next(case for case in cases if case[0].dtype == dtype)
    assert nvrtc_accepts(workload, config, T4)
    check(workload, config, device=T4)


def test_no_other_family_offers_itself_to_the_oldest_gpus():
    assert [family for family in FAMILIES if random_case(family, 0, T4, **SMALL, tries=3000)] == ON_TURING


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - HOPPER_ONLY))
def test_nvrtc_compiles_the_family_for_gpus_after_hopper(family):
    assert nvrtc_accepts(*random_case(family, 1, RTX5090, **SMALL), RTX5090)


def test_a_compilers_error_is_not_buried_under_its_warnings():
    source = 'extern "C" __global__ void f() {\n' + "".join(f"int unused{i};\n" for i in range(50))
    with pytest.raises(RuntimeError) as failure:
        nvrtc.compile_cubin(source + 'asm("griddepcontrol.wait;"); }', "sm_80")
    assert "sm_90" in str(failure.value)[:200]


def test_an_empty_compiler_log_leaves_pythons_shared_bytes_alone():
    cubin, log = nvrtc.compile_cubin('extern "C" __global__ void nothing() {}', "sm_80")
    assert cubin.startswith(b"\x7fELF") and log == ""
    assert [bytes([value])[0] for value in range(256)] == list(range(256))
    assert " ".encode()[0] == ord(" ")  # noqa: UP012
