"""From a config to a shared library: the family writes TIR, TVM generates code, the system's compiler links it."""

import functools
import hashlib
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import tvm
from tvm import tirx
from tvm.tirx.build import split_host_device_mods, tir_to_runtime

from tuner.kernels import families, nvrtc
from tuner.kernels.copy_weights import copy_weights
from tuner.kernels.family import Family, Plan
from tuner.kernels.program import Program
from tuner.records import Config
from tuner.workload import Tensor, Workload
from warmtune._runtime.device import Device

_BASELINES = {"avx512": "x86-64-v4", "avx2": "x86-64-v3", "sse": "x86-64-v2", "neon": "generic"}


def packed_bytes(workload: Workload, plan: Plan) -> int:
    """The size of what `prepare` writes; 0 unless the weights are constant."""
    return (plan.packed_bytes or workload.tensors[1].nbytes) if getattr(workload, "constant_weights", False) else 0


def binary_key(workload: Workload, device: Device, config: Config, *, generic: bool) -> str:
    """A digest of everything that the binary depends on."""
    family, plan = _plan(workload, device, config)
    signatures = _signatures(workload, plan)
    parts: tuple[object, ...] = (_code_digest(), family.name, device.arch, device.toolchain, plan.static_params)
    if generic and family.generic:
        parts += (list(plan.runtime_params), [(t.name, t.dtype) for tensors in signatures.values() for t in tensors])
    else:
        parts += (device.id, plan.runtime_params, signatures)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def compile_kernel(workload: Workload, device: Device, config: Config, *, generic: bool, path: Path) -> str:
    """Write the library to `path`, and return its source: CUDA for a GPU, TIR for a CPU."""
    if device.kind == "cuda" and tvm.get_global_func("ffi.Module.create.cuda", allow_missing=True) is None:
        raise RuntimeError("TVM's CUDA runtime did not load: it needs the NVIDIA driver and warmtune's `cuda` extra")
    program = write_program(workload, device, config, generic=generic)
    module = build_module(program, device)
    module.export_library(path, fcompile=_link, fpack_imports=_pack_imports)
    return str(module.imports[0].inspect_source("cuda") if device.kind == "cuda" else program.script())


def write_program(workload: Workload, device: Device, config: Config, *, generic: bool) -> Any:
    """The config's TIR module. A generic one takes flat tensors, and the plan's sizes after them."""
    family, plan = _plan(workload, device, config)
    generic = generic and family.generic

    def parameter(tensor: Tensor) -> Any:
        shape = (tirx.Var(f"{tensor.name}_size", "int64"),) if generic else tensor.shape
        return tirx.decl_buffer(shape, tensor.dtype, tensor.name, layout=None)

    signatures = {name: {t.name: parameter(t) for t in ts} for name, ts in _signatures(workload, plan).items()}
    sizes = {name: tirx.Var(name, "int32") for name in plan.runtime_params} if generic else plan.runtime_params
    program = Program(signatures, list(sizes.values()) if generic else [], device.sm)
    family.emit(program, plan.static_params, SimpleNamespace(**sizes))
    if "prepare" in signatures and not plan.packed_bytes:
        copy_weights(program, signatures["prepare"]["b"].shape, device.kind)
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
        # At no depth may TVM choose for itself: its count of a very long loop's steps overflows, and passes for few.
        with tvm.transform.PassContext(config={"tirx.UnrollLoop": {"explicit_unroll": True, "auto_max_depth": -1}}):
            program = passes.ConvertSSA()(passes.UnrollLoop()(program))
    program = passes.MakePackedAPI()(passes.SplitHostDevice()(passes.BindTarget(target)(program)))
    on_host, on_device = split_host_device_mods(program)
    on_host = passes.LowerIntrin()(passes.LowerTVMBuiltin()(passes.BF16StorageLegalize()(on_host)))
    kernels = {where: passes.LowerIntrin()(_may_alias(module)) for where, module in on_device.items()}
    with nvrtc.in_place_of_tvms_compiler(cuda_arch(device)):
        return tir_to_runtime(on_host, kernels, host)


def cuda_arch(device: Device) -> str:
    """Hopper's own instructions need the `a` variant."""
    return "sm_90a" if device.sm == 90 else device.arch


def cpu_target(device: Device) -> Any:
    """The baseline of the vector set, and not this very processor, so that any CPU of that set can run the library."""
    return tvm.target.Target({"kind": "llvm", "mtriple": _triple(), "mcpu": _BASELINES[device.arch]})


def _triple() -> str:
    return str(tvm.get_global_func("tvm.codegen.llvm.GetDefaultTargetTriple")())


def _plan(workload: Workload, device: Device, config: Config) -> tuple[Family, Plan]:
    family = families(device.kind).get(config.family)
    known = family and {(name, value) for name, values in family.knobs.items() for value in values}
    if family is None or config.knobs.keys() != family.knobs.keys() or not set(config.settings) <= (known or set()):
        raise ValueError(f"{config.to_json()} is no config of a {device.kind} kernel family")
    planner = family.planner(workload, device)
    plan = planner(config.knobs) if planner else None
    if plan is None:
        raise ValueError(f"{config.to_json()} does not fit {workload.label} on {device.id}")
    return family, plan


def _signatures(workload: Workload, plan: Plan) -> dict[str, tuple[Tensor, ...]]:
    main = (*workload.tensors, Tensor("workspace", (plan.workspace_bytes,), "uint8"))
    if not packed_bytes(workload, plan):
        return {"main": main}
    packed = Tensor("packed", (packed_bytes(workload, plan),), "uint8")
    return {"main": (main[0], packed, *main[2:]), "prepare": (main[1], packed)}


def _may_alias(module: Any) -> Any:
    """With `__restrict__`, the compiler may move a load above the wait for the previous kernel."""
    return tvm.IRModule({name: function.without_attr("tirx.noalias") for name, function in module.functions.items()})


@functools.cache
def _code_digest() -> str:
    """Any change to this package retires cached binaries, whether or not it raised a family's version."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _pack_imports(module: Any, _system_library: bool, prefix: str, folder: str) -> str:
    """TVM takes unoptimised host code for a system library, and would have its cubin register itself globally."""
    path = f"{folder}/imports.o"
    pack = tvm.get_global_func("runtime.ModulePackImportsToLLVM")
    pack(module, False, module["_get_target_string"](), prefix).write_to_file(path)
    return path


def _link(output: str, objects: list[str]) -> None:
    linker = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
    if linker is None:
        raise RuntimeError("no C compiler (cc, gcc or clang) is on PATH, and one is needed to link kernels")
    done = subprocess.run([linker, "-shared", "-o", output, *objects], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"linking failed: {done.stderr.strip()}")
