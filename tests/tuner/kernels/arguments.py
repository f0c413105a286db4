"""Calls a kernel by its signature, on arrays that expose a stray access or an unwritten output."""

import dataclasses

import numpy as np

from warmtune._runtime.dtypes import numpy_dtype
from warmtune._runtime.signature import ALIGNMENT, in_order

_GUARD_BYTES = 4096


def guarded(tensor):
    """An array of NaNs that is aligned as a library may demand and no more, and the bytes on both sides of it."""
    raw = np.full(tensor.nbytes + 2 * _GUARD_BYTES + 128, 0xFF, np.uint8)
    start = _GUARD_BYTES + (ALIGNMENT - raw.ctypes.data) % 128
    array = raw[start : start + tensor.nbytes].view(numpy_dtype(tensor.dtype)).reshape(tensor.shape)
    return array, (raw[:start], raw[start + tensor.nbytes :])


def run_kernel(kernel, call, inputs, *, generic=False):
    """The kernel's outputs. `call(function, inputs, outputs, sizes)` runs one function of its library."""
    signature, arrays, guards = kernel.signature, {}, []
    given = dict(zip(signature.inputs, inputs, strict=True))
    for argument in {*signature.main, *signature.prepare}:
        shape = given[argument.name].shape if argument.any_count else argument.shape
        arrays[argument.name], around = guarded(dataclasses.replace(argument, shape=shape))
        guards += around
    for name, values in given.items():
        arrays[name][...] = values
    passed = {name: array.reshape(-1) if generic else array for name, array in arrays.items()}
    sizes = tuple(kernel.runtime_params.values()) if generic else ()
    if signature.prepare:
        call("prepare", in_order(signature.constants, passed), [passed["packed"]], sizes)
    main, written = in_order(signature.main, passed), len(signature.outputs) + 1
    call("main", main[:-written], main[-written:], sizes)
    assert all((guard == 0xFF).all() for guard in guards), "the kernel wrote outside its arguments"
    return in_order(signature.outputs, arrays)
