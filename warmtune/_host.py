"""This host's devices, and the loading of a library for one of them."""

from pathlib import Path
from typing import Any

from warmtune._errors import NotTunedError, WarmtuneError
from warmtune._records import Schedule
from warmtune._runtime.detect import LocalDevice, gpu_problem, local_devices
from warmtune._runtime.libraries import load_tvm_runtime, use_threads_as_timed


def device_id(choice: str) -> str:
    """The id that `auto`, `cpu`, `cuda` or `cuda:N` has on this host. Anything else is an id already."""
    choice = choice.strip().lower()
    if choice.partition(":")[0] not in ("auto", "cpu", "cuda"):
        return choice
    for local in local_devices():
        if choice in ("auto", local.device.kind, f"{local.device.kind}:{local.ordinal}"):
            return local.device.id
    hint = f"; {problem}" if choice.startswith("cuda") and (problem := gpu_problem()) else ""
    raise NotTunedError(f"this host has no {choice}, only {_present()}{hint}")


def able_to_run(schedule: Schedule) -> list[LocalDevice]:
    """The local devices with the instruction set that the schedule's library was compiled for."""
    model = schedule.device.rpartition("-x")[0]
    able = [
        local
        for local in local_devices()
        if model.startswith(f"{local.device.kind}-") and model.endswith(f"-{local.device.arch.replace('_', '-')}")
    ]
    if not able:
        raise NotTunedError(f"a kernel for {schedule.device} cannot run on this host, which has {_present()}")
    built_by, runtime = (toolchain.partition(",")[0] for toolchain in (schedule.toolchain, able[0].device.toolchain))
    if built_by != runtime:
        raise NotTunedError(f"schedule {schedule.id} was built by {built_by}, and this host has {runtime}")
    return able


def load(library: Path, local: LocalDevice) -> Any:
    use_threads_as_timed(local.device)
    try:
        load_tvm_runtime(local.device.kind)
        import tvm_ffi

        return tvm_ffi.load_module(str(library))
    except (OSError, RuntimeError) as error:
        raise WarmtuneError(f"cannot load {library}: {error}") from None


def _present() -> str:
    return ", ".join(dict.fromkeys(local.device.id for local in local_devices()))
