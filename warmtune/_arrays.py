"""NumPy, PyTorch and CuPy behind one face. Each allocates and copies for itself, so all stays on the caller's stream.

Neither PyTorch nor CuPy is ever imported here: whoever holds one of their arrays has done that.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi

from warmtune._runtime.signature import Tensor
from warmtune._runtime.views import view

ALIGNMENT = 64


class Place(NamedTuple):
    kind: str
    ordinal: int

    def __str__(self) -> str:
        return "the CPU" if self.kind == "cpu" else f"{self.kind}:{self.ordinal}"


class NumPy:
    name = "NumPy"

    def place(self, array: Any) -> Place:
        return Place("cpu", 0)

    def dtype(self, array: Any) -> str:
        return str(array.dtype.name if array.dtype.isnative else array.dtype)

    def address(self, array: Any) -> int | None:
        """None unless the elements are contiguous and row-major."""
        return int(array.ctypes.data) if array.flags.c_contiguous else None

    def objection(self, array: Any, *, written: bool) -> str | None:
        return "is read-only" if written and not array.flags.writeable else None

    def empty(self, tensor: Tensor, like: Any) -> Any:
        spare = np.empty(tensor.nbytes + ALIGNMENT, np.uint8)
        start = -spare.ctypes.data % ALIGNMENT
        return spare[start : start + tensor.nbytes].view(_dtype(tensor, like)).reshape(tensor.shape)

    def export(self, array: Any, address: int, tensor: Tensor, place: Place) -> Any:
        """The DLPack header is written here, since NumPy's own export refuses bfloat16 and read-only arrays."""
        return view(address, tensor.shape, tensor.dtype, *place)

    def on_current_stream(self, place: Place) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def reuses_captured_memory(self) -> bool:
        """Whether a CUDA graph is being captured by a library that would hand the graph's memory out again."""
        return False


class CuPy(NumPy):
    name = "CuPy"

    def place(self, array: Any) -> Place:
        return Place("cuda", array.device.id)

    def address(self, array: Any) -> int | None:
        return int(array.data.ptr) if array.flags.c_contiguous else None

    def objection(self, array: Any, *, written: bool) -> str | None:
        return None

    def empty(self, tensor: Tensor, like: Any) -> Any:
        return sys.modules["cupy"].empty(tensor.shape, _dtype(tensor, like))

    @contextlib.contextmanager
    def on_current_stream(self, place: Place) -> Iterator[None]:
        cuda = sys.modules["cupy"].cuda
        with cuda.Device(place.ordinal), _launching_on(place, cuda.get_current_stream().ptr):
            yield

    def reuses_captured_memory(self) -> bool:
        stream = sys.modules["cupy"].cuda.get_current_stream()
        return bool(stream.ptr and stream.is_capturing())


class PyTorch(NumPy):
    name = "PyTorch"

    def place(self, array: Any) -> Place:
        device = array.device
        return Place(device.type, device.index or 0)

    def dtype(self, array: Any) -> str:
        return str(array.dtype).removeprefix("torch.")

    def address(self, array: Any) -> int | None:
        return int(array.data_ptr()) if array.is_contiguous() and not array.is_neg() else None

    def objection(self, array: Any, *, written: bool) -> str | None:
        if array.requires_grad and sys.modules["torch"].is_grad_enabled():
            return "requires a gradient, and kernels have no backward pass: call it under torch.no_grad()"
        return None

    def empty(self, tensor: Tensor, like: Any) -> Any:
        torch = sys.modules["torch"]
        return torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype), device=like.device)

    def export(self, array: Any, address: int, tensor: Tensor, place: Place) -> Any:
        return tvm_ffi.from_dlpack(sys.modules["torch"].utils.dlpack.to_dlpack(array))

    @contextlib.contextmanager
    def on_current_stream(self, place: Place) -> Iterator[None]:
        if place.kind == "cpu":
            yield
            return
        cuda = sys.modules["torch"].cuda
        # The library makes its tensors' GPU the current one, and the guard puts the caller's back.
        with cuda.device(place.ordinal), _launching_on(place, cuda.current_stream(place.ordinal).cuda_stream):
            yield


_LIBRARIES = (("torch", "Tensor", PyTorch()), ("cupy", "ndarray", CuPy()), ("numpy", "ndarray", NumPy()))


def library_of(array: object) -> NumPy | None:
    for module, name, library in _LIBRARIES:
        if isinstance(array, getattr(sys.modules.get(module), name, ())):
            return library
    return None


def overlap(first: int, first_tensor: Tensor, second: int, second_tensor: Tensor) -> bool:
    return first < second + second_tensor.nbytes and second < first + first_tensor.nbytes


def _launching_on(place: Place, stream: int) -> Any:
    return tvm_ffi.use_raw_stream(tvm_ffi.device(*place), int(stream))


def _dtype(tensor: Tensor, like: Any) -> Any:
    """NumPy knows bfloat16 only from another package, so it is taken from an array that has it."""
    return like.dtype if tensor.dtype == "bfloat16" else tensor.dtype
