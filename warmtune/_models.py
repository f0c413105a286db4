"""Compiled models, and winners inside a TVM pipeline of the user's own. TVM is imported when it is first needed."""

import functools
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from warmtune._client import Client
from warmtune._errors import NotTunedError, WarmtuneError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

_LIBRARIES = "warmtune.libraries"


class Model:
    """The folder that `warmtune model` wrote, loaded. `gpu` is CUDA's number for the GPU to put it on."""

    def __init__(self, folder: str | os.PathLike[str], *, gpu: int | None = None) -> None:
        _load_runtime()
        from warmtune._runtime.model import CompiledModel

        with _raising(WarmtuneError):
            self._compiled = CompiledModel(Path(folder), gpu)

    def __call__(self, /, **inputs: "ArrayLike") -> "dict[str, NDArray[Any]]":
        """Run on NumPy arrays, and give the outputs by their names in the ONNX file. Threads take turns."""
        with _raising(ValueError):
            return self._compiled.run(inputs)

    @property
    def inputs(self) -> Mapping[str, Any]:
        """The model's own input tensors, on its device, for `from_dlpack`. Write into them, then `launch`."""
        return MappingProxyType(self._compiled.inputs)

    @property
    def outputs(self) -> Mapping[str, Any]:
        """Likewise its outputs, which each run overwrites."""
        return MappingProxyType(self._compiled.outputs)

    def launch(self, stream: int = 0) -> None:
        """Compute `outputs` from `inputs`. On a GPU the work is queued on the CUDA stream with this handle."""
        self._compiled.launch(stream)


def relax_workloads(module: Any) -> list[dict[str, Any]]:
    """Each distinct `workload` in a Relax module with its `count`: the `layers` of `POST /v1/models`."""
    from tuner.models.passes.layers import find_layers

    counts = Counter(layer.workload for layer in find_layers(module))
    return [{"workload": w.model_dump(mode="json", exclude_defaults=True), "count": n} for w, n in counts.items()]


def relax_pass(client: Client, *, device: str = "auto") -> Any:
    """A pass that replaces operators with their stored winners, and leaves those that have none.

    Run it before `LegalizeOps`. It lists the libraries used in the module's attribute `warmtune.libraries`.
    """
    _load_runtime()
    import tvm

    from tuner.models.compile import linking
    from tuner.ops import Workload
    from warmtune._host import device_id
    from warmtune._runtime.detect import local_devices

    wanted = device_id(device)
    local = next((local for local in local_devices() if local.device.id == wanted), None)
    if local is None:
        raise NotTunedError(f"this host has no {wanted}, on which constant weights would be packed")

    def transform(module: Any, _context: Any) -> Any:
        @functools.cache
        def find(workload: Workload) -> linking.Kernel | None:
            try:
                kernel = client.kernel(workload.model_dump(mode="json"), device=wanted)
            except NotTunedError:
                return None
            return linking.Kernel(kernel.library, kernel.schedule.workspace_bytes, kernel.schedule.packed_bytes)

        module, used = linking.link(module, find, local)
        earlier = module.attrs.get(_LIBRARIES, ()) if module.attrs else ()
        libraries = {str(kernel.library) for workload in used.values() if (kernel := find(workload))}
        return module.with_attr(_LIBRARIES, sorted({*map(str, earlier), *libraries}))

    return tvm.transform.module_pass(transform, opt_level=0, name="ApplyWarmtuneWinners")


def register_library(library: str | os.PathLike[str]) -> None:
    """Let a module that `relax_pass` rewrote in another process call this one of its libraries."""
    _load_runtime()
    from warmtune._runtime.registry import register

    register(Path(library))


def _load_runtime() -> None:
    from warmtune._runtime.libraries import load_runtime

    load_runtime()


@contextmanager
def _raising(kind: type[Exception]) -> Iterator[None]:
    from warmtune._runtime.bundle import ModelError

    try:
        yield
    except ModelError as error:
        raise kind(str(error)) from None
