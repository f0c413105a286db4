"""Runs one CUDA config on random inputs, on the emulator or on a GPU, and compares its output with the reference."""

import functools
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.tuner.kernels.arguments import run_kernel
from tests.tuner.kernels.emulator import Emulated
from tuner.kernels import compiler
from tuner.kernels.space import KernelSpace
from tuner.kernels.tir import tvm
from tuner.ops.lib import reference
from warmtune._runtime.detect import local_devices
from warmtune._runtime.device import Device
from warmtune._runtime.signature import ALIGNMENT
from warmtune._runtime.views import view

H100 = Device("cuda", "H100", "sm_90", 132, "emulated", 80 << 30, 50 << 20, 232448, 3350, 67, 989)
A100 = Device("cuda", "A100", "sm_80", 108, "emulated", 80 << 30, 40 << 20, 166912, 2039, 19.5, 312)
T4 = Device("cuda", "T4", "sm_75", 40, "emulated", 16 << 30, 4 << 20, 65536, 320, 8.1, 65)
RTX5090 = Device("cuda", "RTX 5090", "sm_120", 170, "emulated", 32 << 30, 96 << 20, 101376, 1792, 105, 419)


def require(program):
    if shutil.which(program) is None:
        (pytest.fail if "CI" in os.environ else pytest.skip)(f"{program} is not installed")


@functools.cache
def local_gpu():
    return next((local.device for local in local_devices() if local.device.kind == "cuda"), None)


def check(workload, config, *, generic=False, device=H100, gpu=False, seed=0, runs=1, inputs=None):
    """Raises unless every output is right, with the same bits in every run. With `gpu`, it runs on the local one."""
    device = local_gpu() if gpu else device
    kernel = KernelSpace(workload, device).kernel(config)
    generic = generic and kernel.family.generic
    call = library_of(kernel, generic=generic, gpu=gpu)
    inputs = inputs or reference.random_inputs(workload, seed)
    outputs, *repeats = (
        run_kernel(kernel, functools.partial(call, seed=seed + turn), inputs, generic=generic) for turn in range(runs)
    )
    case = f"{workload.key} {config.to_json()} {generic=}"
    problem = reference.mismatch(workload, inputs, *outputs)
    assert problem is None, f"{problem}: {case}"
    bits = {b"".join(output.tobytes() for output in run) for run in (outputs, *repeats)}
    assert len(bits) == 1, f"the output differs between runs: {case}"


def library_of(kernel, *, generic=False, gpu=False):
    """A function that calls the kernel's library, for `run_kernel`."""
    return (_on_gpu if gpu else _emulated)(kernel, generic)


def _emulated(kernel, generic):
    require("g++")
    return Emulated(compiler.write_program(kernel, generic=generic), kernel.device).call


def _on_gpu(kernel, generic):
    with tempfile.TemporaryDirectory() as folder:
        compiler.compile_kernel(kernel, generic=generic, path=Path(folder) / "kernel.so")
        return call_on_gpu(tvm.runtime.load_module(f"{folder}/kernel.so"))


def call_on_gpu(library):
    def call(function, inputs, outputs, sizes, seed):
        """Each argument starts `ALIGNMENT` bytes into its allocation, and ends where that does."""
        arrays, lead = [*inputs, *outputs], np.zeros(ALIGNMENT, np.uint8)
        owners = [tvm.runtime.tensor(np.append(lead, each.reshape(-1).view(np.uint8)), tvm.cuda()) for each in arrays]
        addresses = (owner.data_ptr() + ALIGNMENT for owner in owners)
        views = (view(at, each.shape, each.dtype.name, "cuda", 0) for at, each in zip(addresses, arrays, strict=True))
        library[function](*views, *sizes)
        tvm.cuda().sync()
        for array, owner in zip(outputs, owners[len(inputs) :], strict=True):
            array[...] = owner.numpy()[ALIGNMENT:].view(array.dtype).reshape(array.shape)

    return call
