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
from warmtune._runtime.signature import Signature, in_order


class Kernel(NamedTuple):
    library: Path
    workspace_bytes: int
    packed_bytes: int
    schedule_id: str | None = None


Packer = Callable[[str, list[Expr], int], Expr]
"""A function that gives packed weights, from a library's registered name, the constants and the size in bytes."""


def link(
    module: Any, find: Callable[[Workload], Kernel | None], pack: Packer, finder: Finder = find_layers
) -> tuple[Any, list[Workload]]:
    """Replace each layer for which `find` has a kernel. Return the new module, and the workloads that it calls."""

    def call(workload: Workload, inputs: list[Expr]) -> Expr:
        kernel = find(workload)
        assert kernel is not None
        signature = workload.signature(kernel.workspace_bytes, kernel.packed_bytes)
        return call_library(register(kernel.library), signature, inputs, pack)

    layers = finder(module, lambda workload: find(workload) is not None)
    return replace_layers(module, layers, call), list(dict.fromkeys(layer.workload for layer in layers))


def call_library(name: str, signature: Signature, inputs: list[Expr], pack: Packer) -> Expr:
    """Return the output of the library that is registered under this name."""
    given = dict(zip(signature.inputs, inputs, strict=True))
    if signature.packed:
        given["packed"] = pack(name, in_order(signature.constants, given), signature.packed.shape[0])
    # The workspace is declared as a last output, so that Relax reuses its memory for other tensors.
    written = (*signature.outputs, signature.workspace)
    types = [relax.TensorType(each.shape, each.dtype) for each in written]
    results = relax.call_dps_packed(name, in_order(signature.main[: -len(written)], given), types)
    return relax.TupleGetItem(results, 0) if len(signature.outputs) == 1 else results


def packed_now(local: LocalDevice, name: str, constants: list[Expr], nbytes: int) -> Expr:
    """Pack constant weights on the device, and give the result as a constant."""
    device = open_device(local)
    packed = tvm.runtime.empty((nbytes,), "uint8", device)
    registered_module(name)["prepare"](*(tvm.runtime.tensor(array_of(each), device) for each in constants), packed)
    device.sync()
    return constant(packed.numpy())
