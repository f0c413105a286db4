"""Shows raw memory, on any device, to a TVM function as a tensor."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import tvm_ffi

from warmtune._runtime.dtypes import DTYPES

_DEVICE_TYPES = {"cpu": 1, "cuda": 2}
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_CAPSULE_NAME = b"dltensor"
_malloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", ctypes.CDLL(None)))
_FREE = ctypes.cast(ctypes.CDLL(None).free, ctypes.c_void_p).value
"""This is each header's deleter. One written in Python would be gone when the interpreter frees its last tensors."""
_HEADER = struct.Struct("P ii i BBH PP Q PP")
"""DLPack's `DLManagedTensor`: data, device, rank, type, shape and strides, offset, owner and deleter."""


def view(address: int, shape: Sequence[int], dtype: str, kind: str, ordinal: int) -> Any:
    """Wrap contiguous memory as a TVM tensor, without a copy. The caller must keep the memory alive."""
    extents = struct.pack(f"{len(shape)}q", *shape)
    if not (block := _malloc(_HEADER.size + len(extents))):
        raise MemoryError
    device, element = (_DEVICE_TYPES[kind], ordinal), (DTYPES[dtype].dlpack_code, DTYPES[dtype].bits, 1)
    header = _HEADER.pack(address, *device, len(shape), *element, block + _HEADER.size, 0, 0, 0, _FREE)
    ctypes.memmove(block, header + extents, _HEADER.size + len(extents))
    return tvm_ffi.from_dlpack(_new_capsule(block, _CAPSULE_NAME, None))
