"""Calls from Relax to winners' libraries, exactly as they were checked, timed and served.

Every library calls its function `main`, so they cannot be linked into one. Each is instead registered in the process
under a name made from its content, where Relax's virtual machine looks for what its own library lacks.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import relax

from tuner.models.passes.graph import Expr, array_of, constant
from tuner.models.passes.layers import find_layers, replace_layers
from tuner.workload import Workload
from warmtune._runtime.detect import LocalDevice
from warmtune._runtime.libraries import use_threads_as_timed

_LOADED: dict[str, Any] = {}


class Kernel(NamedTuple):
    library: Path
    workspace_bytes: int
    packed_bytes: int


def open_device(local: LocalDevice) -> Any:
    use_threads_as_timed(local.device)
    return tvm.device(local.device.kind, local.ordinal)


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:24]


def register(library: Path) -> str:
    """Make the library's `main` callable from Relax in this process, and give its name there."""
    name = f"warmtune.{digest(library)}"
    if tvm_ffi.get_global_func(name, allow_missing=True) is None:
        module = _LOADED[name] = tvm_ffi.load_module(str(library.resolve()))
        tvm_ffi.register_global_func(name, module["main"], override=True)
    return name


def link(module: Any, find: Callable[[Workload], Kernel | None], local: LocalDevice) -> tuple[Any, dict[str, Workload]]:
    """Put in each kernel that `find` has, and pack its constant weights on the device. Also gives the names called."""
    used: dict[str, Workload] = {}
    device = open_device(local)

    def call(workload: Workload, inputs: list[Expr]) -> Expr:
        kernel, out = find(workload), workload.tensors[-1]
        assert kernel is not None
        name = register(kernel.library)
        used[name] = workload
        if kernel.packed_bytes:
            weights, packed = tvm.runtime.tensor(array_of(inputs[1]), device), _bytes(kernel.packed_bytes, device)
            _LOADED[name]["prepare"](weights, packed)
            device.sync()
            inputs[1] = constant(packed.numpy())
        # As a second output, the workspace shares memory with the tensors that are not alive at the time.
        types = [relax.TensorType(out.shape, out.dtype), relax.TensorType((kernel.workspace_bytes,), "uint8")]
        return relax.TupleGetItem(relax.call_dps_packed(name, inputs, types), 0)

    layers = find_layers(module, lambda workload: find(workload) is not None)
    return replace_layers(module, layers, call), used


def _bytes(count: int, device: Any) -> Any:
    return tvm.runtime.empty((count,), "uint8", device)
