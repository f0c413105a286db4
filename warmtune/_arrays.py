"""One interface to NumPy, PyTorch and CuPy arrays.

Each library allocates and copies for itself, so all the work stays on the caller's stream. A caller who holds a PyTorch
or CuPy array has imported that package, so it is taken from `sys.modules`.
"""

import contextlib
import ctypes
import functools
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi

from warmtune._errors import WarmtuneError
from warmtune._runtime.dtypes import numpy_dtype
from warmtune._runtime.signature import Tensor
from warmtune._runtime.views import view

_NO_CONTEXT = contextlib.nullcontext()


class Place(NamedTuple):
    """The device that an array is on."""

    kind: str
    ordinal: int

    def __str__(self) -> str:
        return "the CPU" if self.kind == "cpu" else f"{self.kind}:{self.ordinal}"


CPU = Place("cpu", 0)


class ArrayLibrary:
    """What a kernel's call needs from an array library. This base class serves NumPy, which the others resemble."""

    name = "NumPy"

    def place(self, array: Any) -> Place:
        return CPU

    def dtype(self, name: str) -> Any:
        """Give the library's own object for one of warmtune's types."""
        return numpy_dtype(name)

    def address(self, array: Any) -> int | None:
        """Give the address of the array's memory, or None unless its elements are contiguous and row-major."""
        return int(array.ctypes.data) if array.flags.c_contiguous else None

    def objection(self, array: Any, *, written: bool) -> str | None:
        """Say why a kernel cannot take this array, if there is a reason other than its shape, type and place."""
        return "is read-only" if written and not array.flags.writeable else None

    def empty(self, tensor: Tensor, place: Place, alignment: int) -> tuple[Any, int]:
        """Allocate an array, and give it with its address."""
        dtype = numpy_dtype(tensor.dtype)
        spare = np.empty(tensor.size * dtype.itemsize + alignment, np.uint8)
        address = ctypes.addressof(ctypes.c_char.from_buffer(spare.data))  # much faster than `spare.ctypes.data`
        offset = -address % alignment
        return np.ndarray(tensor.shape, dtype, spare, offset), address + offset

    def export(self, array: Any, address: int, tensor: Tensor, place: Place) -> Any:
        """Show the array to TVM. NumPy's own DLPack export is faster, but refuses bfloat16 and read-only arrays."""
        if array.dtype.isbuiltin == 1 and array.flags.writeable:
            return tvm_ffi.from_dlpack(array.__dlpack__())
        return view(address, tensor.shape, tensor.dtype, *place)

    def mark_written(self, array: Any) -> None:
        """Tell the library that a kernel has changed the array's memory."""

    def to_bytes(self, array: Any) -> bytes:
        return bytes(array.tobytes())

    def on_current_stream(self, place: Place) -> contextlib.AbstractContextManager[object]:
        """Give a context in which kernels are launched on the library's current stream."""
        return _NO_CONTEXT

    def reuses_captured_memory(self) -> bool:
        """Tell whether a CUDA graph is being captured by a library that would hand the graph's memory out again."""
        return False


class CuPy(ArrayLibrary):
    name = "CuPy"

    def place(self, array: Any) -> Place:
        return Place("cuda", array.device.id)

    def address(self, array: Any) -> int | None:
        return int(array.data.ptr) if array.flags.c_contiguous else None

    def objection(self, array: Any, *, written: bool) -> str | None:
        return None

    def empty(self, tensor: Tensor, place: Place, alignment: int) -> tuple[Any, int]:
        array = sys.modules["cupy"].empty(tensor.shape, numpy_dtype(tensor.dtype))
        return array, array.data.ptr

    def export(self, array: Any, address: int, tensor: Tensor, place: Place) -> Any:
        return view(address, tensor.shape, tensor.dtype, *place)

    @contextlib.contextmanager
    def on_current_stream(self, place: Place) -> Iterator[None]:
        cuda = sys.modules["cupy"].cuda
        with cuda.Device(place.ordinal), _launching_on(place, cuda.get_current_stream().ptr):
            yield

    def reuses_captured_memory(self) -> bool:
        stream = sys.modules["cupy"].cuda.get_current_stream()
        return bool(stream.ptr and stream.is_capturing())


class PyTorch(ArrayLibrary):
    name = "PyTorch"

    def place(self, array: Any) -> Place:
        if array.is_cpu:
            return CPU
        device = array.device
        return Place(device.type, device.index or 0)

    def dtype(self, name: str) -> Any:
        return _torch_dtype(name)

    def address(self, array: Any) -> int | None:
        return int(array.data_ptr()) if array.is_contiguous() and not array.is_neg() else None

    def objection(self, array: Any, *, written: bool) -> str | None:
        if array.requires_grad and sys.modules["torch"].is_grad_enabled():
            return "requires a gradient, and kernels have no backward pass: call it under torch.no_grad()"
        if sys.modules["torch"].autograd.forward_ad.unpack_dual(array).tangent is not None:
            return "has a tangent, and kernels have no forward-mode gradient"
        return None

    def empty(self, tensor: Tensor, place: Place, alignment: int) -> tuple[Any, int]:
        device = "cpu" if place.kind == "cpu" else str(place)
        array = sys.modules["torch"].empty(tensor.shape, dtype=self.dtype(tensor.dtype), device=device)
        return array, array.data_ptr()

    def export(self, array: Any, address: int, tensor: Tensor, place: Place) -> Any:
        return tvm_ffi.from_dlpack(sys.modules["torch"].utils.dlpack.to_dlpack(array))

    def mark_written(self, array: Any) -> None:
        """Autograd notices by its version that a tensor which it saved has changed."""
        sys.modules["torch"].autograd.graph.increment_version(array)

    def to_bytes(self, array: Any) -> bytes:
        return bytes(array.cpu().numpy().tobytes())

    def on_current_stream(self, place: Place) -> contextlib.AbstractContextManager[object]:
        return _NO_CONTEXT if place.kind == "cpu" else self._on_gpu(place)

    @contextlib.contextmanager
    def _on_gpu(self, place: Place) -> Iterator[None]:
        cuda = sys.modules["torch"].cuda
        # A kernel's library makes its tensors' GPU the current one, and `cuda.device` puts the caller's back.
        with cuda.device(place.ordinal), _launching_on(place, cuda.current_stream(place.ordinal).cuda_stream):
            yield


NUMPY, CUPY, PYTORCH = ArrayLibrary(), CuPy(), PyTorch()
_ARRAY_CLASSES = (("torch", "Tensor", PYTORCH), ("cupy", "ndarray", CUPY), ("numpy", "ndarray", NUMPY))


def library_of(array: object) -> ArrayLibrary | None:
    """Find the library that an array belongs to. Anything else has none."""
    array_class: type = type(array)
    return _library_of_class(array_class)


@functools.lru_cache(maxsize=64)
def _library_of_class(array_class: type) -> ArrayLibrary | None:
    for module, name, library in _ARRAY_CLASSES:
        if issubclass(array_class, getattr(sys.modules.get(module), name, ())):
            return library
    return None


def from_bytes(content: bytes, tensor: Tensor, place: Place, alignment: int) -> Any:
    """Copy a tensor's bytes into a new array on a device, with whichever installed library can reach that device."""
    array, _ = NUMPY.empty(tensor, CPU, alignment)
    array[...] = np.frombuffer(content, array.dtype).reshape(tensor.shape)
    if place == CPU:
        return array
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        return torch.from_numpy(array).to(str(place))
    if importlib.util.find_spec("cupy") is None:
        raise WarmtuneError(f"PyTorch with CUDA, or CuPy, is needed to put a kernel's weights on {place}")
    cupy = importlib.import_module("cupy")
    with cupy.cuda.Device(place.ordinal) as device:
        copy = cupy.asarray(array)
        device.synchronize()
    return copy


@functools.cache
def _torch_dtype(name: str) -> Any:
    return getattr(sys.modules["torch"], numpy_dtype(name).name)


def _launching_on(place: Place, stream: int) -> Any:
    return tvm_ffi.use_raw_stream(tvm_ffi.device(*place), int(stream))
