"""Builds a Relax module, with default schedules for the operators that have no tuned kernel."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, s_tir
from tvm.relax.backend.cpu_generic import pipeline as stages
from tvm.s_tir import dlight

from tuner.kernels import nvrtc
from tuner.kernels.compiler import cpu_target
from warmtune._runtime.device import Device

_THREADS = 256
_WORTH_THREADS = 16384
"""The fewest iterations for which a CPU loop uses threads. A shorter loop ends before other threads have woken."""
_LANES = (16, 8, 4)
_HOOK = "tvm_callback_cuda_compile"
_PRELUDE = "#define INFINITY __int_as_float(0x7f800000)\n#define NAN __int_as_float(0x7fffffff)\n"
"""Definitions that TVM's CUDA source expects from math.h, which NVRTC lacks."""


def target_for(device: Device) -> Any:
    if device.kind == "cpu":
        return cpu_target(device)
    limits = {"max_num_threads": _THREADS, "max_threads_per_block": _THREADS, "thread_warp_size": 32}
    return tvm.target.Target({"kind": "cuda", "arch": device.arch, **limits}, "llvm")


def build(module: Any, device: Device) -> Any:
    """Compile a module whose untuned operators have been fused."""
    target = target_for(device)
    # dlight's Matmul rule is left out: its import takes 20 s, and matmuls have tuned kernels.
    gpu_rules = [_MergeOutputs(), dlight.gpu.Reduction(), _OneReduction(), dlight.gpu.Fallback()]
    rules = gpu_rules if device.kind == "cuda" else [_CpuRule()]
    pipeline = tvm.transform.Sequential(
        [
            relax.transform.DeadCodeElimination(),
            dlight.ApplyDefaultSchedule(*map(_SkipOnError, rules)),
            *stages.dataflow_lower_passes(target),
            *stages.finalize_passes(target),
        ]
    )
    with compiling_with_headers(device):
        return tvm.compile(module, target, relax_pipeline=pipeline)


class _SkipOnError(dlight.ScheduleRule):  # type: ignore[misc]
    """Wraps a schedule rule so that a function on which it raises an error is left to the next rule."""

    def __init__(self, rule: Any) -> None:
        self._rule = rule

    def apply(self, function: Any, target: Any, tunable: bool) -> Any:
        try:
            return self._rule.apply(function, target, tunable)
        except Exception:
            return None


class _MergeOutputs:
    """A GPU schedule rule that computes several element-wise outputs of one size, as from a split, in one kernel."""

    def apply(self, function: Any, _target: Any, _tunable: bool) -> Any:
        schedule = s_tir.Schedule(function)
        blocks = dlight.try_inline(schedule, dlight.normalize_prim_func(schedule))
        if len(blocks) < 2 or any(not b.is_injective() or schedule.get_consumers(b.block_rv) for b in blocks):
            return None
        merged = schedule.merge(*(schedule.fuse(*schedule.get_loops(block.block_rv)) for block in blocks))
        for loop, axis in zip(schedule.split(merged, [None, _THREADS]), ("blockIdx.x", "threadIdx.x"), strict=True):
            schedule.bind(loop, axis)
        return schedule


class _OneReduction:
    """dlight's rule for reductions along rows. It takes all of a function's reductions to share their loops."""

    def apply(self, function: Any, target: Any, tunable: bool) -> Any:
        blocks = dlight.normalize_prim_func(s_tir.Schedule(function))
        is_simple = sum(block.is_reduction() for block in blocks) == 1
        return dlight.gpu.GeneralReduction().apply(function, target, tunable) if is_simple else None


class _CpuRule:
    """The CPU schedule rule. It inlines blocks, shares the outer loops among threads, and vectorises the last axis."""

    def apply(self, function: Any, _target: Any, _tunable: bool) -> Any:
        schedule = s_tir.Schedule(function)
        for block in dlight.try_inline(schedule, dlight.normalize_prim_func(schedule)):
            loops = list(zip(schedule.get_loops(block.block_rv), block.dom_kind(), strict=False))
            spatial, summed = ([loop for loop, kind in loops if kind == wanted] for wanted in "SR")
            if not spatial or len(spatial) + len(summed) != len(loops):
                continue
            iterations = math.prod(int(schedule.get(loop).extent) for loop, _ in loops)
            last = int(schedule.get(spatial[-1]).extent)
            lanes = next((lanes for lanes in _LANES if last % lanes == 0), 1)
            runs, vector = schedule.split(spatial[-1], [None, lanes])
            schedule.reorder(*spatial[:-1], runs, *summed, vector)
            if iterations >= _WORTH_THREADS:
                schedule.parallel(schedule.fuse(*spatial[:-1]) if len(spatial) > 1 else runs)
            if lanes > 1:
                schedule.vectorize(vector)
            if summed:
                schedule.decompose_reduction(block.block_rv, summed[0])
        return schedule


@contextlib.contextmanager
def compiling_with_headers(device: Device) -> Iterator[None]:
    """Make TVM compile CUDA source with NVRTC, using headers from a toolkit or from Python packages.

    TVM's own hook needs a CUDA toolkit, and turns on fast math.
    """

    def compile_source(source: str) -> bytes:
        from cuda.pathfinder import find_nvidia_header_directory

        folders = filter(None, map(find_nvidia_header_directory, ("cudart", "cccl")))
        text = _PRELUDE + str(source)
        return nvrtc.compile_cubin(text, device.arch, "-default-device", *(f"-I{folder}" for folder in folders))[0]

    before = tvm_ffi.get_global_func(_HOOK, allow_missing=True)
    tvm_ffi.register_global_func(_HOOK, compile_source, override=True)
    try:
        yield
    finally:
        if before is not None:
            tvm_ffi.register_global_func(_HOOK, before, override=True)
