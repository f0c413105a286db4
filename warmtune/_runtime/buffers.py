"""Tensors in TVM's own memory, reached through its runtime library alone.

TVM's Python package offers the same, but importing it loads the whole compiler. Call `load_tvm_runtime` first.
"""

import ctypes
import functools
from typing import Any, Self

import numpy as np
import tvm_ffi
from numpy.typing import NDArray

from warmtune._runtime.dtypes import numpy_dtype
from warmtune._runtime.signature import Tensor


class Buffer:
    """A tensor on a device. It has the methods of TVM's `Tensor` for copying, and `from_dlpack` takes it."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.shape: tuple[int, ...] = tuple(tensor.shape)
        self.dtype = tensor.dtype
        self.device = tensor.device

    @classmethod
    def allocate(cls, tensor: Tensor, device: Any) -> Self:
        """Make a buffer whose values are not yet set."""
        shape, dtype = tvm_ffi.Shape(tensor.shape), tvm_ffi.dtype(numpy_dtype(tensor.dtype).name)
        return cls(_runtime("TVMTensorAllocWithScope")(shape, dtype, device, None))

    def copyfrom(self, source: Any) -> Self:
        """Set the values from an array on the host, or from another of TVM's tensors."""
        if isinstance(source, Buffer | tvm_ffi.core.Tensor):
            _runtime("TVMTensorCopyFromTo")(source, self.tensor)
            return self
        array = np.asarray(source, numpy_dtype(str(self.dtype)), order="C")
        if array.shape != self.shape:
            raise ValueError(f"the array must have the shape {list(self.shape)}, not {list(array.shape)}")
        _runtime("TVMTensorCopyFromBytes")(self.tensor, ctypes.c_void_p(array.ctypes.data), array.nbytes)
        return self

    def copyto(self, target: Any) -> Any:
        """Copy the values to another of TVM's tensors, or to a new buffer on a device."""
        if isinstance(target, tvm_ffi.Device):
            target = self.allocate(Tensor("copy", self.shape, str(self.dtype)), target)
        _runtime("TVMTensorCopyFromTo")(self.tensor, target)
        return target

    def numpy(self) -> NDArray[Any]:
        """Copy the values to a new array on the host."""
        array = np.empty(self.shape, numpy_dtype(str(self.dtype)))
        _runtime("TVMTensorCopyToBytes")(self.tensor, ctypes.c_void_p(array.ctypes.data), array.nbytes)
        return array

    def data_ptr(self) -> int:
        return int(self.tensor.data_ptr())

    def __setitem__(self, where: slice, source: Any) -> None:
        if where != slice(None):
            raise ValueError("only the whole buffer can be set, as in buffer[:] = array")
        self.copyfrom(source)

    def __dlpack__(self, **options: Any) -> Any:
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.tensor.__dlpack_device__()

    def __tvm_ffi_object__(self) -> Any:
        """Let TVM's functions take the buffer as its tensor."""
        return self.tensor

    def __repr__(self) -> str:
        return f"<{self.dtype} {list(self.shape)} on {self.device}>"


def synchronize(device: Any) -> None:
    """Wait for the work on a device's default stream. On a GPU this also makes its context the thread's current one."""
    _runtime("Device_StreamSync")(device, 0)


@functools.cache
def _runtime(name: str) -> Any:
    return tvm_ffi.get_global_func(f"runtime.{name}")
