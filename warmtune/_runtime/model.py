"""Loads and runs a compiled model, with TVM's runtime and without its compiler.

Sizes are fixed and there is no control flow, so a model makes the same calls on every run. Relax's virtual machine runs
it once, when it is loaded. The calls that it made are kept, with their tensors, and each later run repeats them. A
model therefore owns its memory, allocates nothing while it runs, and can be one CUDA graph.
"""

import importlib
import itertools
import re
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi
from numpy.typing import ArrayLike, NDArray

from warmtune._runtime.buffers import Buffer, synchronize
from warmtune._runtime.bundle import WEIGHTS, Manifest, ModelError, Packed, Program, read_manifest
from warmtune._runtime.detect import local_devices
from warmtune._runtime.dtypes import numpy_dtype
from warmtune._runtime.libraries import load_tvm_runtime
from warmtune._runtime.registry import digest, open_device, register, registered_module
from warmtune._runtime.signature import Tensor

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
        for name in manifest.libraries:
            if not (folder / name).is_file() or f"{digest(folder / name)}.so" != name:
                raise ModelError(f"{folder / name} is missing or damaged")
        labels = {register(folder / name): label for name, label in manifest.kernels.items()}
        weights = _load_weights(folder / WEIGHTS, manifest, self.device)
        self.programs = [
            LoadedProgram(folder, each, manifest, self.device, [weights[key] for key in each.arguments], labels)
            for each in manifest.programs
        ]

    def program_for(self, shapes: Mapping[str, Sequence[int]]) -> "LoadedProgram":
        """Return the first program whose inputs of these names have these shapes."""
        wanted = {name: tuple(shape) for name, shape in shapes.items()}
        for each in self.programs:
            if wanted.items() <= each.shapes.items():
                return each
        there = "; or for ".join(_spell_shapes(each.shapes) for each in self.programs)
        raise ModelError(f"the model was not compiled for {_spell_shapes(wanted)}, but for {there}")

    def run(self, feeds: dict[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """Run the program that takes these arrays, which are on the host, and give its outputs as new ones."""
        first = self.programs[0]
        if len(self.programs) == 1 or feeds.keys() != first.inputs.keys():
            return first.run(feeds)
        return self.program_for({name: np.shape(array) for name, array in feeds.items()}).run(feeds)


class LoadedProgram:
    """The model for one shape of each input, with tensors of its own."""

    def __init__(
        self,
        folder: Path,
        program: Program,
        manifest: Manifest,
        device: Any,
        weights: list[Buffer],
        labels: Mapping[str, str],
    ) -> None:
        self.program, self.device, self.on_gpu = program, device, manifest.device.kind == "cuda"
        self.shapes = {tensor.name: tensor.shape for tensor in program.inputs}
        self.inputs = {tensor.name: Buffer.allocate(tensor, device) for tensor in program.inputs}
        for tensor in program.inputs:
            self.inputs[tensor.name].copyfrom(np.zeros(tensor.shape, numpy_dtype(tensor.dtype)))
        self.steps: list[Step] = []
        steps = self.steps

        def note(function: Any, name: str, before: bool, _result: Any, *arguments: Any) -> int:
            if before and not name.startswith("vm.builtin."):
                steps.append(Step(labels.get(name) or _label(name, arguments), name in labels, function, arguments))
            return _PROCEED

        self._machine = _start_machine(folder / program.library, device)
        self._machine["set_instrument"](note)
        results = self._machine["main"](*self.inputs.values(), *weights)
        tensors = results if len(manifest.outputs) > 1 else [results]
        self.outputs = dict(zip(manifest.outputs, map(Buffer, tensors), strict=True))
        self._lock = threading.Lock()
        self._graph = None
        if self.on_gpu:
            from warmtune._runtime.cuda_graph import CudaGraph

            self._graph = CudaGraph(lambda: run_steps(steps), device)

    def launch(self, stream: int = 0) -> None:
        """Compute `outputs` from `inputs`. On a GPU this only queues the work, on the CUDA stream with this handle."""
        if self._graph is None:
            run_steps(self.steps)
        else:
            self._graph(stream)

    def run(self, feeds: dict[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """Run on arrays on the host, and give the outputs as new ones."""
        if feeds.keys() != self.inputs.keys():
            raise ModelError(f"the model's inputs are {', '.join(self.inputs)}, not {', '.join(feeds) or 'none'}")
        with self._lock:
            for tensor in self.program.inputs:
                array, dtype = np.asarray(feeds[tensor.name]), numpy_dtype(tensor.dtype)
                if array.shape != tensor.shape or (array.dtype.kind == "f" and dtype.kind in "biu"):
                    wanted = f"{tensor.dtype} {list(tensor.shape)}"
                    raise ModelError(f"{tensor.name} must be {wanted}, not {array.dtype} {list(array.shape)}")
                self.inputs[tensor.name].copyfrom(array.astype(dtype, order="C", copy=False))
            synchronize(self.device)
            self.launch()
            synchronize(self.device)
            return {name: tensor.numpy() for name, tensor in self.outputs.items()}


def _spell_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    return " and ".join(f"{name} {list(shape)}" for name, shape in shapes.items())


def run_steps(steps: list[Step]) -> None:
    """Call each step's kernel on the current stream."""
    for step in steps:
        step.function(*step.arguments)


def _start_machine(program: Path, device: Any) -> Any:
    """Load a program into a new Relax virtual machine, which also needs the CPU for its shapes."""
    if re.search(rb"relax\.run\.|tvm\.contrib\.", program.read_bytes()):  # Only TVM's full package has these operators.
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


def _load_weights(path: Path, manifest: Manifest, device: Any) -> dict[int | Packed, Buffer]:
    """Put every program's arguments on the device, each once. Weights that are only packed do not stay there."""
    starts = list(itertools.accumulate((tensor.nbytes for tensor in manifest.weights), initial=0))
    if not path.is_file() or path.stat().st_size != starts[-1]:
        raise ModelError(f"{path} is missing or truncated")

    def load(argument: int | Packed) -> Buffer:
        if isinstance(argument, int):
            tensor = manifest.weights[argument]
            values = np.fromfile(path, numpy_dtype(tensor.dtype), tensor.size, offset=starts[argument])
            return Buffer.allocate(tensor, device).copyfrom(values.reshape(tensor.shape))
        weights = list(map(load, argument.weights))
        packed = Buffer.allocate(Tensor("packed", (argument.nbytes,), "uint8"), device)
        registered_module(argument.library)["prepare"](*weights, packed)
        synchronize(device)
        return packed

    return {each: load(each) for each in {argument for program in manifest.programs for argument in program.arguments}}
