"""Calls from Relax to winners' libraries, exactly as they were checked, timed and served."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tvm
from tvm import relax

from tuner.models.passes.graph import Expr, array_of, constant
from tuner.models.passes.layers import find_layers, replace_layers
from tuner.workload import Workload
from warmtune._runtime.detect import LocalDevice
from warmtune._runtime.registry import open_device, register, registered_module


class Kernel(NamedTuple):
    library: Path
    workspace_bytes: int
    packed_bytes: int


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
            registered_module(name)["prepare"](weights, packed)
            device.sync()
            inputs[1] = constant(packed.numpy())
        # As a second output, the workspace shares memory with the tensors that are not alive at the time.
        types = [relax.TensorType(out.shape, out.dtype), relax.TensorType((kernel.workspace_bytes,), "uint8")]
        return relax.TupleGetItem(relax.call_dps_packed(name, inputs, types), 0)

    layers = find_layers(module, lambda workload: find(workload) is not None)
    return replace_layers(module, layers, call), used


def _bytes(count: int, device: Any) -> Any:
    return tvm.runtime.empty((count,), "uint8", device)
