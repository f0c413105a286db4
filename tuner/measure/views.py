"""Shows raw memory, on any device, to a TVM function as a tensor."""

import ctypes
from collections.abc import Sequence
from typing import Any

import tvm_ffi

from tuner.workload import ITEM_BYTES

_TYPE_CODES = {"int8": 0, "int32": 0, "uint8": 1, "float16": 2, "float32": 2, "bfloat16": 4}
_DEVICE_TYPES = {"cpu": 1, "cuda": 2}
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_CAPSULE_NAME = b"dltensor"
_DELETER = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_headers: dict[int, "_ManagedTensor"] = {}
"""Each stays alive until TVM lets go of its tensor."""


class _ManagedTensor(ctypes.Structure):
    """DLPack's `DLManagedTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", _DELETER),
    )


_release = _DELETER(_headers.pop)


def view(address: int, shape: Sequence[int], dtype: str, kind: str, ordinal: int) -> Any:
    """The caller keeps the memory alive."""
    header = _ManagedTensor(
        address, _DEVICE_TYPES[kind], ordinal, len(shape), _TYPE_CODES[dtype], 8 * ITEM_BYTES[dtype], 1
    )
    header.shape, header.deleter = (ctypes.c_int64 * len(shape))(*shape), _release
    _headers[ctypes.addressof(header)] = header
    return tvm_ffi.from_dlpack(_new_capsule(ctypes.addressof(header), _CAPSULE_NAME, None))
