"""Loads and runs a compiled model.

Sizes are fixed and there is no control flow, so the model makes the same calls on every run. Relax's virtual machine
runs it once, as it is loaded; the calls that it made are kept, with their tensors, and made again from then on. The
model so owns its memory, allocates nothing, and can be one CUDA graph.
"""

import re
import threading
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tvm
from numpy.typing import ArrayLike, NDArray
from tvm.runtime.vm import VirtualMachine, VMInstrumentReturnKind

from warmtune._runtime.bundle import WEIGHTS, Manifest, ModelError, read_manifest
from warmtune._runtime.detect import local_devices
from warmtune._runtime.dtypes import numpy_dtype
from warmtune._runtime.registry import digest, open_device, register


class Step(NamedTuple):
    """One call of a kernel."""

    label: str
    tuned: bool
    function: Any
    arguments: tuple[Any, ...]


class CompiledModel:
    def __init__(self, folder: Path, ordinal: int | None = None) -> None:
        manifest = self.manifest = read_manifest(folder)
        self.device = _find_device(manifest, ordinal)
        for name in (manifest.program, *manifest.kernels):
            if not (folder / name).is_file() or f"{digest(folder / name)}.so" != name:
                raise ModelError(f"{folder / name} is missing or damaged")
        labels = {register(folder / name): label for name, label in manifest.kernels.items()}
        self.inputs = {
            t.name: tvm.runtime.tensor(np.zeros(t.shape, numpy_dtype(t.dtype)), self.device) for t in manifest.inputs
        }
        self.steps: list[Step] = []
        steps = self.steps

        def note(function: Any, name: str, before: bool, _result: Any, *arguments: Any) -> int:
            if before and not name.startswith("vm.builtin."):
                steps.append(Step(labels.get(name) or _label(name, arguments), name in labels, function, arguments))
            return int(VMInstrumentReturnKind.NO_OP)

        self._machine = VirtualMachine(tvm.runtime.load_module(str((folder / manifest.program).resolve())), self.device)
        self._machine.set_instrument(note)
        results = self._machine["main"](*self.inputs.values(), *_load_weights(folder, manifest, self.device))
        self.outputs = dict(zip(manifest.outputs, results if len(manifest.outputs) > 1 else [results], strict=True))
        self._lock = threading.Lock()
        self._graph = None
        if manifest.device.kind == "cuda":
            from warmtune._runtime.cuda_graph import CudaGraph

            self._graph = CudaGraph(lambda: run_steps(steps), self.device)

    def launch(self, stream: int = 0) -> None:
        """Compute `outputs` from `inputs`. On a GPU this only queues the work, on the CUDA stream with this handle."""
        if self._graph is None:
            run_steps(self.steps)
        else:
            self._graph(stream)

    def run(self, feeds: dict[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """From arrays on the host, to new ones."""
        if feeds.keys() != self.inputs.keys():
            raise ModelError(f"the model's inputs are {', '.join(self.inputs)}, not {', '.join(feeds) or 'none'}")
        with self._lock:
            for tensor in self.manifest.inputs:
                array, dtype = np.asarray(feeds[tensor.name]), numpy_dtype(tensor.dtype)
                if array.shape != tensor.shape or (array.dtype.kind == "f" and dtype.kind in "biu"):
                    wanted = f"{tensor.dtype} {list(tensor.shape)}"
                    raise ModelError(f"{tensor.name} must be {wanted}, not {array.dtype} {list(array.shape)}")
                self.inputs[tensor.name].copyfrom(array.astype(dtype, order="C", copy=False))
            self.device.sync()
            self.launch()
            self.device.sync()
            return {name: tensor.numpy() for name, tensor in self.outputs.items()}


def run_steps(steps: list[Step]) -> None:
    for step in steps:
        step.function(*step.arguments)


def _label(name: str, arguments: tuple[Any, ...]) -> str:
    """TVM's `fused_add1_reshape_relu` as `add relu`, with the shape that it writes."""
    words = [word for word in re.sub(r"\d+(?=_|$)", "", name).split("_") if word not in ("fused", "reshape", "tir")]
    shape = getattr(arguments[-1], "shape", ()) if arguments else ()
    return f"{' '.join(words) or 'copy'} {'×'.join(map(str, shape))}".strip()


def _find_device(manifest: Manifest, ordinal: int | None) -> Any:
    wanted, present = manifest.device, local_devices()
    for local in sorted(present, key=lambda local: local.device.id != wanted.id):
        if (local.device.kind, local.device.arch) == (wanted.kind, wanted.arch) and ordinal in (None, local.ordinal):
            return open_device(local)
    here = ", ".join(f"{local.device.id} (number {local.ordinal})" for local in present)
    raise ModelError(f"the model was compiled for {wanted.id}, and this host has {here}")


def _load_weights(folder: Path, manifest: Manifest, device: Any) -> list[Any]:
    path, weights = folder / WEIGHTS, []
    if not path.is_file() or path.stat().st_size != sum(
        t.size * numpy_dtype(t.dtype).itemsize for t in manifest.weights
    ):
        raise ModelError(f"{path} is missing or truncated")
    with path.open("rb") as file:
        for tensor in manifest.weights:
            values = np.fromfile(file, numpy_dtype(tensor.dtype), tensor.size)
            weights.append(tvm.runtime.tensor(values.reshape(tensor.shape), device))
    return weights
