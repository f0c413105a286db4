"""From a config to a shared library: the family writes TIR, TVM generates code, the system's compiler links it."""

import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tuner.kernels import nvrtc
from tuner.kernels.copy_weights import copy_weights
from tuner.kernels.kernel import PlannedKernel
from tuner.kernels.program import Program
from tuner.kernels.tir import LazyModule, tirx, tvm
from warmtune._runtime.device import Device
from warmtune._runtime.signature import Argument

_BUILD = LazyModule("tvm.tirx.build")
_BASELINES = {"avx512": "x86-64-v4", "avx2": "x86-64-v3", "sse": "x86-64-v2", "neon": "generic"}


def compile_kernel(kernel: PlannedKernel, *, generic: bool, path: Path) -> str:
    """Write the library to `path`, and return its source: CUDA for a GPU, TIR for a CPU."""
    on_gpu = kernel.device.kind == "cuda"
    if on_gpu and tvm.get_global_func("ffi.Module.create.cuda", allow_missing=True) is None:
        raise RuntimeError("TVM's CUDA runtime did not load: it needs the NVIDIA driver and warmtune's `cuda` extra")
    program = write_program(kernel, generic=generic)
    module = build_module(program, kernel.device)
    module.export_library(path, fcompile=link, fpack_imports=_pack_imports)
    return str(module.imports[0].inspect_source("cuda") if on_gpu else program.script())


def write_program(kernel: PlannedKernel, *, generic: bool, constants: Mapping[str, int] | None = None) -> Any:
    """The kernel's TIR module. A generic one takes flat tensors, then its runtime parameters but the `constants`."""
    generic = generic and (kernel.family.generic or constants is not None)

    def parameters(arguments: Sequence[Argument]) -> dict[str, Any]:
        """Declare a function's buffers, with the names that the family knows and the shapes that the caller passes."""
        buffers = {}
        for name, argument in zip(kernel.names_in_code(arguments), arguments, strict=True):
            shape = argument.shape
            if generic or argument.any_count:
                shape = (tirx.Var(f"{name}_size", "int64"), *(() if generic else shape[1:]))
            buffers[name] = tirx.decl_buffer(
                shape, argument.dtype, name, data_alignment=signature.alignment, layout=None
            )
        return buffers

    signature = kernel.signature
    functions = {"main": parameters(signature.main)}
    if signature.prepare:
        functions["prepare"] = parameters(signature.prepare)
    passed = {
        name: tirx.Var(name, "int32") for name in kernel.runtime_params if generic and name not in (constants or ())
    }
    sizes = kernel.runtime_params | passed
    offsets = {name: sizes.get(f"{name}_packed_at", 0) for name in kernel.packed_offsets}
    program = Program(functions, list(passed.values()), offsets, kernel.device.sm)
    kernel.family.emit(program, kernel.plan.static_params, SimpleNamespace(**sizes))
    if not kernel.plan.packed_bytes:
        for name in offsets:
            copy_weights(program, name, functions["prepare"][name].shape, kernel.device.kind)
    return program.module()


def build_module(program: Any, device: Device) -> Any:
    """Generate code. Programs are already flat and scheduled, so only the passes that finish a function run."""
    passes = tirx.transform
    if device.kind == "cuda":
        host = tvm.target.Target({"kind": "llvm", "opt-level": 0})  # it only checks arguments and launches
        target = tvm.target.Target({"kind": "cuda", "arch": cuda_arch(device)}, host)
    else:
        host = cpu_target(device)
        target = host.with_host(host)
        # TVM must never unroll by its own choice: its count of a very long loop's steps overflows, and looks small.
        with tvm.transform.PassContext(config={"tirx.UnrollLoop": {"explicit_unroll": True, "auto_max_depth": -1}}):
            program = passes.ConvertSSA()(passes.UnrollLoop()(program))
    program = passes.MakePackedAPI()(passes.SplitHostDevice()(passes.BindTarget(target)(program)))
    on_host, on_device = _BUILD.split_host_device_mods(program)
    on_host = passes.LowerIntrin()(passes.LowerTVMBuiltin()(passes.BF16StorageLegalize()(on_host)))
    kernels = {where: passes.LowerIntrin()(_may_alias(module)) for where, module in on_device.items()}
    with nvrtc.in_place_of_tvms_compiler(cuda_arch(device)):
        return _BUILD.tir_to_runtime(on_host, kernels, host)


def cuda_arch(device: Device) -> str:
    """The architecture to compile for. Hopper's own instructions need the `a` variant."""
    return "sm_90a" if device.sm == 90 else device.arch


def cpu_target(device: Device) -> Any:
    """Target the baseline of the vector set, so that any CPU of that set can run the library."""
    return tvm.target.Target({"kind": "llvm", "mtriple": _triple(), "mcpu": _BASELINES[device.arch]})


def _triple() -> str:
    return str(tvm.get_global_func("tvm.codegen.llvm.GetDefaultTargetTriple")())


def _may_alias(module: Any) -> Any:
    """Drop `__restrict__`, which lets the compiler move a load above the wait for the previous kernel."""
    return tvm.IRModule({name: function.without_attr("tirx.noalias") for name, function in module.functions.items()})


def _pack_imports(module: Any, _system_library: bool, prefix: str, folder: str) -> str:
    """Embed the cubin in an object file.

    TVM's own way takes unoptimised host code for a system library, and would have the cubin register itself globally.
    """
    path = f"{folder}/imports.o"
    pack = tvm.get_global_func("runtime.ModulePackImportsToLLVM")
    pack(module, False, module["_get_target_string"](), prefix).write_to_file(path)
    return path


def link(output: str, objects: list[str]) -> None:
    linker = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
    if linker is None:
        raise RuntimeError("no C compiler (cc, gcc or clang) is on PATH, and one is needed to link kernels")
    done = subprocess.run([linker, "-shared", "-o", output, *objects], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"linking failed: {done.stderr.strip()}")
