"""Chooses devices and starts their worker processes. It imports little, so that a command can do this first."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from service.logs import log
from service.problems import bad_field
from service.settings import Settings, prepare_home
from warmtune._runtime.detect import LocalDevice, gpu_problem, local_devices

MODULE = "service.worker"
NVIDIA_DRIVER = Path("/dev/nvidiactl")

Process = subprocess.Popen[bytes]


def choose_devices(choices: Sequence[str]) -> list[LocalDevice]:
    """Return the local devices named by `auto`, `cuda`, `cuda:N`, `cpu` or an id, or all of them if none is named."""
    present, problem, chosen = local_devices(), gpu_problem(), []
    if problem and NVIDIA_DRIVER.exists() and set(choices) <= {"auto"}:
        log.warning("a GPU is left unused: %s", problem)
    for choice in map(str.lower, choices):
        wanted = present[0].device.id if choice == "auto" else choice
        fitting = [local for local in present if wanted in _names(local)]
        if not fitting:
            ids = ", ".join(dict.fromkeys(local.device.id for local in present))
            hint = f" ({problem})" if problem and choice.startswith("cuda") else ""
            raise bad_field("device", f"this host has no {choice!r}{hint}; it has: {ids}")
        chosen += fitting
    return [local for local in present if local in chosen or not choices]


def _names(local: LocalDevice) -> tuple[str, ...]:
    return local.device.id, local.device.kind, f"{local.device.kind}:{local.ordinal}"


@contextlib.contextmanager
def head_start(settings: Settings, devices: Sequence[LocalDevice]) -> Iterator[dict[LocalDevice, Process]]:
    """Start the devices' workers, so that their compilers warm up while this process opens the store.

    A supervisor takes them out of the dictionary. Those that are left in it are ended.
    """
    if devices:
        prepare_home(settings)
    waiting = {local: spawn(settings, local, devices) for local in devices}
    try:
        yield waiting
    finally:
        for process in waiting.values():
            process.kill()
            process.communicate()


def spawn(settings: Settings, local: LocalDevice, devices: Sequence[LocalDevice]) -> Process:
    """Start the worker of one of these devices. It takes no job until `tell` has given it its id."""
    environment = os.environ | settings.environment()
    if not Path(__file__).is_relative_to(sys.prefix):  # run from a checkout, which may not be installed
        root = str(Path(__file__).parents[2])
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [root, environment.get("PYTHONPATH")]))
    # -P ignores a package named `service` in the working folder. A new session keeps Ctrl-C from the worker.
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", MODULE],
        stdin=subprocess.PIPE,
        stdout=sys.__stderr__,
        env=environment,
        bufsize=0,
        start_new_session=True,
    )
    # On a GPU host the CPU is seldom asked for, so its compilers start with its first job.
    warm = local.device.kind == devices[0].device.kind
    tell(process, device=asdict(local.device), ordinal=local.ordinal, warm=warm)
    return process


def tell(process: Process, **fields: object) -> None:
    """Send a worker a line of JSON."""
    assert process.stdin is not None
    with contextlib.suppress(BrokenPipeError):
        process.stdin.write(json.dumps(fields).encode() + b"\n")
