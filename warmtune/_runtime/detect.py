"""Finds this host's devices. It loads no TVM and makes no CUDA context."""

import functools
import importlib.metadata
import math
import os
import platform
import re
from pathlib import Path
from typing import Any, NamedTuple

from warmtune._runtime.device import Device

_CPUS = Path("/sys/devices/system/cpu")
_CGROUP = Path("/sys/fs/cgroup")
_CUDA = 13
"""The CUDA release that TVM's runtime is linked against."""
_OLDEST_SM = 75
_INSTALL = "pip install 'warmtune[cuda]'"
_FLOAT32_LANES = {"avx512": 16, "avx2": 8, "neon": 4, "sse": 4}
_CUDA_FLOPS_PER_CLOCK = {75: (128, 1024), 80: (128, 2048), 90: (256, 4096), 100: (256, 8192), 103: (256, 8192)}
"""For each compute capability, one multiprocessor's FLOPs a clock: in float32, and in half types on tensor cores."""
_OTHER_CUDA_FLOPS_PER_CLOCK = (256, 1024)


class LocalDevice(NamedTuple):
    """A device of this host."""

    device: Device
    ordinal: int
    """CUDA's number for a GPU; 0 for the CPU."""


def local_devices(*, to_compile: bool = True) -> list[LocalDevice]:
    """List each GPU that can be used, and then the CPU. A process that only runs kernels can do without NVRTC."""
    return [*_gpus(to_compile)[0], LocalDevice(_cpu(), 0)]


def gpu_problem(*, to_compile: bool = True) -> str | None:
    """Say in one line what keeps a GPU, if the host has one, out of `local_devices`."""
    return _gpus(to_compile)[1]


def usable_cores() -> int:
    """Count the logical cores that this process may use, within its container's quota."""
    first_version = [_read(_CGROUP / f"cpu/cpu.cfs_{name}_us") for name in ("quota", "period")]
    quota, period = _read(_CGROUP / "cpu.max").split() or first_version
    limit = math.ceil(int(quota) / int(period)) if quota.isdigit() else math.inf
    return int(min(len(_affinity()), limit))


@functools.cache
def _gpus(to_compile: bool) -> tuple[tuple[LocalDevice, ...], str | None]:
    """Give the usable GPUs, and what is wrong with any others."""
    try:
        from cuda.bindings import driver
    except ImportError:
        light = "" if to_compile else ", or 'warmtune-client[cuda]' for the client alone"
        return (), f"CUDA's packages are not installed: {_INSTALL}{light}"
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError):
        return (), "the NVIDIA driver is not installed"
    if status != driver.CUresult.CUDA_SUCCESS:
        none_in_sight = status == driver.CUresult.CUDA_ERROR_NO_DEVICE
        return (), None if none_in_sight else f"the NVIDIA driver did not start: {status.name}"
    if (version := driver.cuDriverGetVersion()[1]) < 1000 * _CUDA:  # it would list GPUs, yet refuse every kernel
        return (), f"the NVIDIA driver is for CUDA {version // 1000}.{version % 1000 // 10}, and {_CUDA} is needed"
    toolchain = _tvm_version()
    if to_compile:
        major, minor = _nvrtc_version()
        if major != _CUDA:  # PyTorch may have installed another release
            return (), f"NVRTC {_CUDA} is not installed: {_INSTALL}"
        toolchain += f", nvrtc {major}.{minor}"
    found = [LocalDevice(_gpu(driver, i, toolchain), i) for i in range(driver.cuDeviceGetCount()[1])]
    old = next((local.device for local in found if local.device.sm < _OLDEST_SM), None)
    problem = f"{old.model} is {old.arch}, and CUDA {_CUDA} needs sm_{_OLDEST_SM} or later" if old else None
    return tuple(local for local in found if local.device.sm >= _OLDEST_SM), problem


def _nvrtc_version() -> tuple[int, int]:
    """Give NVRTC's major and minor version, or zeros if it is missing."""
    from cuda.bindings import nvrtc

    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except (RuntimeError, OSError):
        return 0, 0
    return major, minor


def _gpu(driver: Any, ordinal: int, toolchain: str) -> Device:
    _, handle = driver.cuDeviceGet(ordinal)

    def attribute(name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(driver.cuDeviceGetAttribute(which, handle)[1] or 0)

    sm = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    cores = attribute("MULTIPROCESSOR_COUNT")
    teraclocks = cores * attribute("CLOCK_RATE") / 1e9
    float32, half = _CUDA_FLOPS_PER_CLOCK.get(sm, _OTHER_CUDA_FLOPS_PER_CLOCK)
    return Device(
        kind="cuda",
        model=driver.cuDeviceGetName(256, handle)[1].split(b"\0")[0].decode().strip(),
        arch=f"sm_{sm}",
        cores=cores,
        toolchain=toolchain,
        memory_bytes=int(driver.cuDeviceTotalMem(handle)[1]),
        cache_bytes=attribute("L2_CACHE_SIZE"),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        peak_gbps=round(2 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8e6, 1),
        peak_float32_tflops=round(teraclocks * float32, 1),
        peak_half_tflops=round(teraclocks * half, 1),
    )


@functools.cache
def _cpu() -> Device:
    info = dict(re.findall(r"^(.+?)\s*: (.*)$", _read(Path("/proc/cpuinfo")), re.MULTILINE))
    arch = _vector_set(set(info.get("flags", "").split()))
    # A core's second hardware thread shares its multipliers, so kernels use one thread a core.
    physical = {_read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in _affinity()}
    cores = min(len(physical), usable_cores())
    caches = _cache_bytes()
    kilohertz = _read(_CPUS / "cpu0/cpufreq/cpuinfo_max_freq")
    megahertz = int(kilohertz) / 1e3 if kilohertz.isdigit() else float(info.get("cpu MHz", 0))
    tflops = round(cores * megahertz * _FLOAT32_LANES[arch] * (2 if arch == "sse" else 4) / 1e6, 3)
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory_limit = _read(_CGROUP / "memory.max") or _read(_CGROUP / "memory/memory.limit_in_bytes")
    # Arm processors give numbers in place of a name, and a kernel built for one may not run on another.
    numbers = f"{platform.machine()} {info.get('CPU implementer', '')} {info.get('CPU part', '')}"
    return Device(
        kind="cpu",
        model=" ".join(info.get("model name", numbers).split()),
        arch=arch,
        cores=cores,
        toolchain=_tvm_version(),
        memory_bytes=min(memory_bytes, int(memory_limit)) if memory_limit.isdigit() else memory_bytes,
        cache_bytes=caches[max(caches)] if caches else 8 << 20,
        shared_bytes=caches.get(2, 512 << 10),
        peak_gbps=0.0,
        peak_float32_tflops=tflops,
        peak_half_tflops=tflops,
    )


def _vector_set(flags: set[str]) -> str:
    if platform.machine().lower() in ("aarch64", "arm64"):
        return "neon"
    if {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= flags:
        return "avx512"
    return "avx2" if {"avx2", "fma", "f16c"} <= flags else "sse"


def _cache_bytes() -> dict[int, int]:
    """Give the size of each level of the CPU's cache."""
    sizes = {}
    for cache in _CPUS.glob("cpu0/cache/index*"):
        if size := re.fullmatch(r"(\d+)([KM])", _read(cache / "size")):
            sizes[int(_read(cache / "level"))] = int(size[1]) << (10 if size[2] == "K" else 20)
    return sizes


def _affinity() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _tvm_version() -> str:
    return f"tvm {importlib.metadata.version('apache-tvm')}"


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
