"""`dequant_matmul` as a variation of `wgmma`, which computes the transposed product.

Only the first operand of `wgmma` can come from registers, so that is the weights, and the rows of `a` are the narrow
side. The weights are shuffled ahead of time, so that one plain copy brings a step's worth with its scales, and a thread
unpacks its own 16 bytes straight into fragments. It does so while its previous products run.

With few rows, unpacking limits the speed. `scale_sums` then saves a quarter of it, by scaling the sums of every 128
terms instead of the weights.
"""

from tuner.kernels.cuda.gemm.wgmma.dequant.kernel import emit
from tuner.kernels.cuda.gemm.wgmma.dequant.plan import KNOBS, planner
from tuner.kernels.family import Family
from tuner.ops.dequant_matmul import DequantMatmul

FAMILY = Family(
    "wgmma_dequant", 1, (DequantMatmul,), KNOBS, planner, emit, packing_knobs=("tile_n", "warpgroups", "k_bytes")
)
