"""Stands in for the driver's cuTensorMapEncodeTiled, with the checks that its manual lists."""

import ctypes
import struct

import tvm

_TFLOAT32 = 11


def encode_tiled(destination, dtype, rank, base, *numbers):
    item = tvm.DataType(str(dtype)).bits // 8
    extents, strides = numbers[:rank], numbers[rank : 2 * rank - 1]
    box, steps = numbers[2 * rank - 1 : 3 * rank - 1], numbers[3 * rank - 1 : 4 * rank - 1]
    interleave, swizzle, _promotion, fill = numbers[4 * rank - 1 : 4 * rank + 3]
    rounds = numbers[4 * rank + 3 :] == (_TFLOAT32,)
    span = 16 << swizzle
    rules = {
        "there are 1 to 5 axes": 1 <= rank <= 5,
        "the map is aligned to 64 bytes": destination.value % 64 == 0,
        "the tensor is aligned to 16 bytes": base.value % 16 == 0,
        "extents are positive": all(extent >= 1 for extent in extents),
        "strides are multiples of 16 bytes, under 2**40": all(s % 16 == 0 and 0 <= s < 2**40 for s in strides),
        "a box's sides are 1 to 256": all(1 <= side <= 256 for side in box),
        "a box's rows are multiples of 16 bytes": box[0] * item % 16 == 0,
        "element strides are 1 to 8, and 1 along a row": all(1 <= step <= 8 for step in steps) and steps[0] == 1,
        "a swizzled box's rows are as wide as the swizzle": swizzle == 0 or (swizzle <= 3 and box[0] * item == span),
        "there is no interleaving, and the fill is zero": interleave == fill == 0,
    }
    for rule, holds in rules.items():
        if not holds:
            raise ValueError(f"a tensor map must satisfy: {rule} ({extents=}, {strides=}, {box=}, {steps=})")
    axes = [number for values in (extents, box, steps) for number in (*values, *[1] * (5 - rank))]
    encoded = struct.pack("Q4q19i", base.value, *strides, *[0] * (5 - rank), *axes, rank, item, span, rounds)
    ctypes.memmove(destination, encoded, len(encoded))
