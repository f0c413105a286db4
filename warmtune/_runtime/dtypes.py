"""The one table of element types, with their sizes in bits."""

import functools
from typing import Any, NamedTuple

import numpy as np

_INT, _UINT, _FLOAT, _BFLOAT, _BOOL, _FLOAT8_E4M3FN = 0, 1, 2, 4, 6, 10

FP8 = "float8_e4m3fn"
"""The name that PyTorch, ml_dtypes and TVM give the FP8 type whose largest value is 448."""


class DType(NamedTuple):
    bits: int
    dlpack_code: int
    mantissa_bits: int = 0
    """The fraction bits that a floating-point type stores. An integer type has none."""
    spellings: tuple[str, ...] = ()
    """Other names that a request may use."""

    @property
    def is_float(self) -> bool:
        return self.mantissa_bits > 0

    @property
    def roundoff(self) -> float:
        """The largest relative error of rounding to this type; 0 for an integer."""
        return 2.0 ** -(self.mantissa_bits + 1) if self.is_float else 0.0

    @property
    def exponent_bits(self) -> int:
        return self.bits - 1 - self.mantissa_bits


DTYPES = {
    "float64": DType(64, _FLOAT, 52),
    "float32": DType(32, _FLOAT, 23, ("fp32", "f32", "float", "single")),
    "float16": DType(16, _FLOAT, 10, ("fp16", "f16", "half")),
    "bfloat16": DType(16, _BFLOAT, 7, ("bf16",)),
    FP8: DType(8, _FLOAT8_E4M3FN, 3, ("float8_e4m3", "e4m3", "fp8")),
    "int64": DType(64, _INT),
    "int32": DType(32, _INT),
    "int16": DType(16, _INT),
    "int8": DType(8, _INT, spellings=("i8", "s8")),
    "uint64": DType(64, _UINT),
    "uint32": DType(32, _UINT),
    "uint16": DType(16, _UINT),
    "uint8": DType(8, _UINT),
    "bool": DType(8, _BOOL),
}


def size_in_bytes(dtype: str, count: int = 1) -> int:
    """The whole bytes that `count` elements occupy."""
    return (count * DTYPES[dtype].bits + 7) // 8


@functools.cache
def numpy_dtype(dtype: str) -> np.dtype[Any]:
    import ml_dtypes  # noqa: F401  It teaches NumPy the names of bfloat16 and FP8.

    return np.dtype(dtype)
