"""Runs one CUDA config on random inputs, on the emulator or on a GPU, and compares its output with the reference."""

import functools
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.tuner.kernels.emulator import Emulated
from tuner import reference
from tuner.kernels import compiler, families
from tuner.workload import Tensor
from warmtune._runtime.detect import local_devices
from warmtune._runtime.device import Device

H100 = Device("cuda", "H100", "sm_90", 132, "emulated", 80 << 30, 50 << 20, 232448, 3350, 67, 989)
A100 = Device("cuda", "A100", "sm_80", 108, "emulated", 80 << 30, 40 << 20, 166912, 2039, 19.5, 312)
T4 = Device("cuda", "T4", "sm_75", 40, "emulated", 16 << 30, 4 << 20, 65536, 320, 8.1, 65)
RTX5090 = Device("cuda", "RTX 5090", "sm_120", 170, "emulated", 32 << 30, 96 << 20, 101376, 1792, 105, 419)
_GAP_BYTES = 4096


def require(program):
    if shutil.which(program) is None:
        (pytest.fail if "CI" in os.environ else pytest.skip)(f"{program} is not installed")


@functools.cache
def local_gpu():
    return next((local.device for local in local_devices() if local.device.kind == "cuda"), None)


def check(workload, config, *, generic=False, device=H100, gpu=False, seed=0, runs=1, inputs=None):
    """Raises unless every output is right, with the same bits in every run. With `gpu`, it runs on the local one."""
    device = local_gpu() if gpu else device
    family = families("cuda")[config.family]
    generic = generic and family.generic
    call = (_on_gpu if gpu else _emulated)(workload, device, config, generic)
    plan = family.planner(workload, device)(config.knobs)
    sizes = tuple(plan.runtime_params.values()) if generic else ()

    def run(function, inputs, *results, seed=seed):
        outputs = [_garbage(tensor.shape, reference.numpy_dtype(tensor.dtype)) for tensor in results]
        views = [[array.reshape(-1) if generic else array for array in arrays] for arrays in (inputs, outputs)]
        call(function, *views, sizes, seed)
        return outputs[0]

    inputs = inputs or reference.random_inputs(workload, seed)
    arguments = [_garbage(array.shape, array.dtype) for array in inputs]
    for argument, array in zip(arguments, inputs, strict=True):
        argument[...] = array
    if packed_bytes := compiler.packed_bytes(workload, plan):
        arguments[1] = run("prepare", [arguments[1]], Tensor("packed", (packed_bytes,), "uint8"))
    results = workload.tensors[-1], Tensor("workspace", (plan.workspace_bytes,), "uint8")
    out, *repeats = (run("main", arguments, *results, seed=seed + turn) for turn in range(runs))
    case = f"{workload.key} {config.to_json()} {generic=}"
    problem = reference.mismatch(workload, inputs, out)
    assert problem is None, f"{problem}: {case}"
    assert all(again.tobytes() == out.tobytes() for again in repeats), f"the output differs between runs: {case}"


def _garbage(shape, dtype):
    """NaNs, aligned to 64 bytes and no more, with a gap after them in which a stray access meets no other tensor."""
    nbytes = int(np.prod(shape)) * dtype.itemsize
    raw = np.full(nbytes + _GAP_BYTES, 0xFF, np.uint8)
    start = (64 - raw.ctypes.data) % 128
    return raw[start : start + nbytes].view(dtype).reshape(shape)


def _emulated(workload, device, config, generic):
    require("g++")
    return Emulated(compiler.write_program(workload, device, config, generic=generic), device).call


def _on_gpu(workload, device, config, generic):
    import tvm

    with tempfile.TemporaryDirectory() as folder:
        compiler.compile_kernel(workload, device, config, generic=generic, path=Path(folder) / "kernel.so")
        library = tvm.runtime.load_module(f"{folder}/kernel.so")

    def call(function, inputs, outputs, sizes, _seed):
        tensors = [tvm.runtime.tensor(array, tvm.cuda()) for array in (*inputs, *outputs)]
        library[function](*tensors, *sizes)
        tvm.cuda().sync()
        for array, tensor in zip(outputs, tensors[len(inputs) :], strict=True):
            array[...] = tensor.numpy().view(array.dtype)

    return call
