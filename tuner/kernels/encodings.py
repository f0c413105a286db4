"""How the stored elements of a quantised operand stand for real numbers, in one form for every operator and device.

The element at a row and a term of the sum stands for `(stored - zero) * scale`. Its scale and zero are at
`row // scale_rows * scale_pitch + term // scale_terms`.
"""

from typing import NamedTuple

from tuner.ops.dequant_matmul import DEFAULT_ZEROS, DequantMatmul
from tuner.ops.lib.linear import Linear
from tuner.ops.scaled_matmul import SCALE_BLOCK, ScaledMatmul

LONGEST_INT32_SUM = (2**31 - 1) // 128**2
"""More products of int8 values than this could overflow an int32."""


class Encoding(NamedTuple):
    stored: str
    """`int4`, `int8` or FP8's name."""
    scale: str | None = None
    """The name of the input that has the scales, or None where they are applied to the sums instead."""
    scale_dtype: str = "float32"
    zero: str | int = 0
    """The name of the input that has the zeros, or the one zero of all elements."""


class ScaleLayout(NamedTuple):
    scale_rows: int
    scale_pitch: int
    scale_terms: int


def encodings_of(workload: Linear) -> dict[str, tuple[Encoding, ScaleLayout]]:
    """Those of `a` and `b` that are quantised, by name."""
    if isinstance(workload, DequantMatmul):
        zero = "zero" if workload.zero_points else DEFAULT_ZEROS[workload.bits]
        layout = ScaleLayout(1, workload.k // workload.group_size, workload.group_size)
        return {"b": (Encoding(workload.weights, "scale", workload.dtype, zero), layout)}
    if not isinstance(workload, ScaledMatmul):
        return {}
    layouts = [ScaleLayout(1, int(workload.scaling == "row"), workload.k)] * 2
    if workload.scaling == "block":
        layouts = [ScaleLayout(rows, workload.blocks, SCALE_BLOCK) for rows in (1, SCALE_BLOCK)]
    return {
        name: (Encoding(workload.operand_dtype, f"{name}_scale"), layout)
        for name, layout in zip("ab", layouts, strict=True)
    }


def can_scale_sums(workload: Linear) -> bool:
    """Whether the stored elements can be summed as they are, and each whole sum scaled once."""
    return isinstance(workload, ScaledMatmul) and workload.scaling != "block" and workload.k <= LONGEST_INT32_SUM
