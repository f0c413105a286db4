"""Makes a Relax module call the winners' libraries, exactly as they were checked, timed and served."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tvm
from tvm import relax

from tuner.models.layers import Finder, find_layers, replace_layers
from tuner.models.passes.graph import Expr, array_of, constant
from tuner.ops import Workload
from warmtune._runtime.detect import LocalDevice
from warmtune._runtime.registry import open_device, register, registered_module
from warmtune._runtime.signature import in_order


class Kernel(NamedTuple):
    library: Path
    workspace_bytes: int
    packed_bytes: int
    schedule_id: str | None = None


def link(
    module: Any, find: Callable[[Workload], Kernel | None], local: LocalDevice, finder: Finder = find_layers
) -> tuple[Any, dict[str, Workload]]:
    """Replace each layer for which `find` has a kernel, and pack the layer's constant weights on the device.

    Returns the new module, and the workload behind each function name that it calls.
    """
    used: dict[str, Workload] = {}
    device = open_device(local)

    def call(workload: Workload, inputs: list[Expr]) -> Expr:
        kernel = find(workload)
        assert kernel is not None
        name, signature = register(kernel.library), workload.signature(kernel.workspace_bytes, kernel.packed_bytes)
        used[name] = workload
        given = dict(zip(signature.inputs, inputs, strict=True))
        if signature.packed:
            weights = [tvm.runtime.tensor(array_of(each), device) for each in in_order(signature.constants, given)]
            registered_module(name)["prepare"](*weights, packed := _bytes(kernel.packed_bytes, device))
            device.sync()
            given["packed"] = constant(packed.numpy())
        # The workspace is declared as a last output, so that Relax reuses its memory for other tensors.
        written = (*signature.outputs, signature.workspace)
        types = [relax.TensorType(each.shape, each.dtype) for each in written]
        results = relax.call_dps_packed(name, in_order(signature.main[: -len(written)], given), types)
        return relax.TupleGetItem(results, 0) if len(signature.outputs) == 1 else results

    layers = finder(module, lambda workload: find(workload) is not None)
    return replace_layers(module, layers, call), used


def _bytes(count: int, device: Any) -> Any:
    return tvm.runtime.empty((count,), "uint8", device)
