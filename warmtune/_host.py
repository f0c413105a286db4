"""Finds the devices of this host that can run a schedule, and loads its library."""

from pathlib import Path
from typing import Any

from warmtune._errors import NotTunedError, WarmtuneError
from warmtune._records import Schedule
from warmtune._runtime.detect import LocalDevice, gpu_problem, local_devices
from warmtune._runtime.libraries import load_tvm_runtime, use_threads_as_timed


def device_id(choice: str) -> str:
    """Give the id that `auto`, `cpu`, `cuda` or `cuda:N` has on this host. Anything else is an id already."""
    choice = choice.strip().lower()
    kind = choice.partition(":")[0]
    if kind not in ("auto", "cpu", "cuda"):
        return choice
    for local in local_devices(to_compile=False):
        if choice in ("auto", local.device.kind, f"{local.device.kind}:{local.ordinal}"):
            return local.device.id
    raise NotTunedError(f"this host has no {choice}, only {_describe_host(kind)}")


def able_to_run(schedule: Schedule) -> list[LocalDevice]:
    """List the local devices with the instruction set that the schedule's library was compiled for."""
    model = schedule.device.rpartition("-x")[0]
    able = [
        local
        for local in local_devices(to_compile=False)
        if model.startswith(f"{local.device.kind}-") and model.endswith(f"-{local.device.arch.replace('_', '-')}")
    ]
    if not able:
        present = _describe_host(model.partition("-")[0])
        raise NotTunedError(f"a kernel for {schedule.device} cannot run on this host, which has {present}")
    built_by, runtime = (toolchain.partition(",")[0] for toolchain in (schedule.toolchain, able[0].device.toolchain))
    if built_by != runtime:
        raise NotTunedError(f"schedule {schedule.id} was built by {built_by}, and this host has {runtime}")
    return able


def load(library: Path, local: LocalDevice) -> tuple[bytes, Any]:
    """Load a library. Its content is given too, since the cache may delete the file while the kernel is in use."""
    use_threads_as_timed(local.device)
    try:
        load_tvm_runtime(local.device.kind)
        import tvm_ffi

        return library.read_bytes(), tvm_ffi.load_module(str(library))
    except (OSError, RuntimeError) as error:
        raise WarmtuneError(f"cannot load {library}: {error}") from None


def _describe_host(wanted_kind: str) -> str:
    """List this host's devices. If a GPU was wanted, add what keeps the host's own from being used."""
    present = ", ".join(dict.fromkeys(local.device.id for local in local_devices(to_compile=False)))
    problem = gpu_problem(to_compile=False) if wanted_kind == "cuda" else None
    return f"{present}; {problem}" if problem else present
