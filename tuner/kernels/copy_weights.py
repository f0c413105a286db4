"""The `prepare` of a family that has no packing of its own."""

import math
from collections.abc import Sequence

from tuner.kernels.cuda.lib.launch import launch
from tuner.kernels.program import Expr, Program, cast

_THREADS = 256


def copy_weights(p: Program, name: str, shape: Sequence[Expr], kind: str) -> None:
    """Copy one constant input to its place in `packed`."""
    with p.preparing():
        source = p.tensor(name)
        packed = p.tensor("packed", source.dtype, p.packed_offsets[name])
        count = p.let(math.prod(cast(extent, "int32") for extent in shape), "count")
        if kind == "cpu":
            with p.loop(count, rolled=False) as index:
                packed[index] = source[index]
            return
        with launch(p, (count + _THREADS - 1) // _THREADS, _THREADS) as at:
            index = p.let(at.block * _THREADS + at.thread)
            with p.when(index < count):
                packed[index] = source[index]
