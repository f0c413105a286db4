"""A cubin takes device memory until it is unloaded. A stand-in for the driver counts that exactly, with no GPU."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harness.processes import ROOT
from tuner.execution.measuring.server import _KEPT_MODULES, _load
from warmtune._runtime.libraries import load_runtime

MODULES = 5000


def test_cubins_are_unloaded_as_new_ones_come(tmp_path):
    pytest.importorskip("cuda.bindings")
    driver, source = tmp_path / "libcuda.so.1", Path(__file__).with_name("counting_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{driver.name}", source, "-o", driver], check=True)
    counts = subprocess.check_output(
        [sys.executable, "-m", "tests.tuner.test_unloading", driver],
        cwd=ROOT,
        env={**os.environ, "LD_PRELOAD": str(driver)},
    )
    loads, unloads = map(int, counts.split())
    assert (loads, loads - unloads) == (MODULES, _KEPT_MODULES)


def launch_many(driver):
    load_runtime()  # before anything imports TVM
    from tests.tuner.kernels.cuda_check import H100
    from tuner.kernels.compiler import compile_kernel
    from tuner.kernels.space import KernelSpace
    from tuner.ops import parse_workload
    from warmtune._runtime.views import view

    workload = parse_workload({"op": "matmul", "m": 64, "n": 64, "k": 64, "dtype": "float16"})
    space, library = KernelSpace(workload, H100), driver.with_name("kernel.so")
    config = next(c for c in space.sample() if c.family == "mma" and c.knobs["split_k"] == 1)
    compile_kernel(space.kernel(config), generic=True, path=library)
    tensors = [view(2**20, (tensor.size,), tensor.dtype, "cuda", 0) for tensor in workload.tensors]
    workspace = view(2**20, (space.plan(config).workspace_bytes,), "uint8", "cuda", 0)
    for number in range(MODULES):
        copy = Path(shutil.copy(library, driver.with_name(f"{number}.so")))
        _load(copy)["main"](*tensors, workspace, *space.plan(config).runtime_params.values())
        copy.unlink()
    print(*(ctypes.c_int.in_dll(ctypes.CDLL(driver), name).value for name in ("loads", "unloads")))


if __name__ == "__main__":
    launch_many(Path(sys.argv[1]))
