"""Loads and runs a compiled model, with TVM's runtime and without its compiler.

Sizes are fixed and there is no control flow, so a model makes the same calls on every run. Relax's virtual machine runs
it once, when it is loaded. The calls that it made are kept, with their tensors, and each later run repeats them. A
model therefore owns its memory, allocates nothing while it runs, and can be one CUDA graph.
"""

import importlib
import re
import threading
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi
from numpy.typing import ArrayLike, NDArray

from warmtune._runtime.buffers import Buffer, synchronize
from warmtune._runtime.bundle import WEIGHTS, Manifest, ModelError, read_manifest
from warmtune._runtime.detect import local_devices
from warmtune._runtime.dtypes import numpy_dtype
from warmtune._runtime.libraries import load_tvm_runtime
from warmtune._runtime.registry import digest, open_device, register

_POOLED_ALLOCATOR = 2
_PROCEED = 0
"""The answer by which an instrument lets the virtual machine make its call."""


class Step(NamedTuple):
    """One call of a kernel."""

    label: str
    tuned: bool
    function: Any
    arguments: tuple[Any, ...]


class CompiledModel:
    """A compiled model's folder, loaded on a device. `ordinal` is CUDA's number for the GPU to use."""

    def __init__(self, folder: Path, ordinal: int | None = None) -> None:
        manifest = self.manifest = read_manifest(folder)
        self.device = _find_device(manifest, ordinal)
        for name in (manifest.program, *manifest.kernels):
            if not (folder / name).is_file() or f"{digest(folder / name)}.so" != name:
                raise ModelError(f"{folder / name} is missing or damaged")
        labels = {register(folder / name): label for name, label in manifest.kernels.items()}
        self.inputs = {tensor.name: Buffer.allocate(tensor, self.device) for tensor in manifest.inputs}
        for tensor in manifest.inputs:
            self.inputs[tensor.name].copyfrom(np.zeros(tensor.shape, numpy_dtype(tensor.dtype)))
        self.steps: list[Step] = []
        steps = self.steps

        def note(function: Any, name: str, before: bool, _result: Any, *arguments: Any) -> int:
            if before and not name.startswith("vm.builtin."):
                steps.append(Step(labels.get(name) or _label(name, arguments), name in labels, function, arguments))
            return _PROCEED

        self._machine = _start_machine(folder / manifest.program, self.device)
        self._machine["set_instrument"](note)
        results = self._machine["main"](*self.inputs.values(), *_load_weights(folder, manifest, self.device))
        tensors = results if len(manifest.outputs) > 1 else [results]
        self.outputs = dict(zip(manifest.outputs, map(Buffer, tensors), strict=True))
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
        """Run the model on arrays on the host, and give its outputs as new ones."""
        if feeds.keys() != self.inputs.keys():
            raise ModelError(f"the model's inputs are {', '.join(self.inputs)}, not {', '.join(feeds) or 'none'}")
        with self._lock:
            for tensor in self.manifest.inputs:
                array, dtype = np.asarray(feeds[tensor.name]), numpy_dtype(tensor.dtype)
                if array.shape != tensor.shape or (array.dtype.kind == "f" and dtype.kind in "biu"):
                    wanted = f"{tensor.dtype} {list(tensor.shape)}"
                    raise ModelError(f"{tensor.name} must be {wanted}, not {array.dtype} {list(array.shape)}")
                self.inputs[tensor.name].copyfrom(array.astype(dtype, order="C", copy=False))
            synchronize(self.device)
            self.launch()
            synchronize(self.device)
            return {name: tensor.numpy() for name, tensor in self.outputs.items()}


def run_steps(steps: list[Step]) -> None:
    """Call each step's kernel on the current stream."""
    for step in steps:
        step.function(*step.arguments)


def _start_machine(program: Path, device: Any) -> Any:
    """Load a program into a new Relax virtual machine, which also needs the CPU for its shapes."""
    if b"relax.run." in program.read_bytes():  # TVM writes these few operators in Python, in its full package
        importlib.import_module("tvm.relax")
    machine = tvm_ffi.load_module(str(program.resolve()))["vm_load_executable"]()
    cpu, settings = tvm_ffi.device("cpu", 0), []
    for each in [cpu] if device == cpu else [device, cpu]:
        settings += [each.dlpack_device_type(), each.index, _POOLED_ALLOCATOR]
    machine["vm_initialization"](*settings)
    return machine


def _label(name: str, arguments: tuple[Any, ...]) -> str:
    """Describe an untuned function. TVM's `fused_add1_reshape_relu` becomes `add relu` and the shape that it writes."""
    words = [word for word in re.sub(r"\d+(?=_|$)", "", name).split("_") if word not in ("fused", "reshape", "tir")]
    shape = getattr(arguments[-1], "shape", ()) if arguments else ()
    return f"{' '.join(words) or 'copy'} {'×'.join(map(str, shape))}".strip()


def _find_device(manifest: Manifest, ordinal: int | None) -> Any:
    """Open a device with the model's instruction set, preferring the very model that it was compiled for."""
    wanted, present = manifest.device, local_devices(to_compile=False)
    for local in sorted(present, key=lambda local: local.device.id != wanted.id):
        if (local.device.kind, local.device.arch) == (wanted.kind, wanted.arch) and ordinal in (None, local.ordinal):
            load_tvm_runtime(local.device.kind)
            return open_device(local)
    here = ", ".join(f"{local.device.id} (number {local.ordinal})" for local in present)
    raise ModelError(f"the model was compiled for {wanted.id}, and this host has {here}")


def _load_weights(folder: Path, manifest: Manifest, device: Any) -> list[Buffer]:
    path, weights = folder / WEIGHTS, []
    if not path.is_file() or path.stat().st_size != sum(tensor.nbytes for tensor in manifest.weights):
        raise ModelError(f"{path} is missing or truncated")
    with path.open("rb") as file:
        for tensor in manifest.weights:
            values = np.fromfile(file, numpy_dtype(tensor.dtype), tensor.size)
            weights.append(Buffer.allocate(tensor, device).copyfrom(values.reshape(tensor.shape)))
    return weights
