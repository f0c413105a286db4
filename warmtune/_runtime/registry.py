"""Makes kernels' libraries callable from Relax's virtual machine.

Every library calls its function `main`, so they cannot be linked into one. Each is instead registered in the process
under a name made from its content. The virtual machine looks there for any function that its own library lacks.
"""

import hashlib
from pathlib import Path
from typing import Any

import tvm_ffi

from warmtune._runtime.bundle import registered_name
from warmtune._runtime.detect import LocalDevice
from warmtune._runtime.libraries import use_threads_as_timed

_MODULES: dict[str, Any] = {}


def open_device(local: LocalDevice) -> Any:
    """TVM's handle on a local device, set up to run kernels as they were timed."""
    use_threads_as_timed(local.device)
    return tvm_ffi.device(local.device.kind, local.ordinal)


def digest(path: Path) -> str:
    """The hash of a library's content, which names it in a compiled model's folder and in the registry."""
    return hashlib.sha256(path.read_bytes()).hexdigest()[:24]


def register(library: Path) -> str:
    """Make the library's `main` callable from Relax in this process, and give its name there."""
    name = registered_name(digest(library))
    if name not in _MODULES:
        module = tvm_ffi.load_module(str(library.resolve()))
        tvm_ffi.register_global_func(name, module["main"], override=True)
        _MODULES[name] = module
    return name


def registered_module(name: str) -> Any:
    """The loaded library to which `register` gave this name."""
    return _MODULES[name]
