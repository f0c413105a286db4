"""Which workloads the variations of `wgmma` serve. Other families ask, and must not depend on those kernels' code."""

from tuner.ops.dequant_matmul import DequantMatmul
from tuner.ops.grouped_matmul import GroupedMatmul

SLICE = 16
"""The terms that one `wgmma` instruction sums."""
_MAX_GROUPS = 4096


def suits_wgmma(w: GroupedMatmul) -> bool:
    """Whether the copy engine can take the rows of `a` and of the output, and the table fits in shared memory."""
    return w.dtype != "float32" and w.n % 8 == w.k % 8 == 0 and w.groups <= _MAX_GROUPS


def can_be_shuffled(w: DequantMatmul) -> bool:
    """The copy engine needs rows of `a` that are multiples of 16 bytes, and a slice can have only one scale."""
    return w.dtype != "float32" and w.k % 8 == 0 and (w.group_size % SLICE == 0 or w.group_size == w.k)
