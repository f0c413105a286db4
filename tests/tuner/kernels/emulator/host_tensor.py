"""Presents a NumPy array as a CUDA tensor, which is what a library's host code insists on."""

import ctypes

import tvm_ffi

_CUDA = 2
_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4}


class _ManagedTensor(ctypes.Structure):
    """DLPack's DLManagedTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_described = []
"""TVM reads a description again when it drops the tensor, which a traceback can put off for any time."""


def as_cuda_tensor(array):
    code = _TYPE_CODES[array.dtype.name.rstrip("0123456789")]
    shape = (ctypes.c_int64 * array.ndim)(*array.shape)
    _described.append(_ManagedTensor(array.ctypes.data, _CUDA, 0, array.ndim, code, 8 * array.itemsize, 1, shape))
    return tvm_ffi.from_dlpack(_new_capsule(ctypes.addressof(_described[-1]), b"dltensor", None))
