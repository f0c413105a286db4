"""Attention on Hopper's tensor cores, fed by the copy engine, after FlashAttention-3 (Shah et al., 2024).

Blocks are persistent. One warp has the copy engine fill rings of queries, keys and values in shared memory, and each of
the other warpgroups owns 64 rows of a tile. The weights stay in registers, as the second product's left operand.

Two knobs hide the softmax behind the products. With `overlap`, a warpgroup computes one block's softmax while the
tensor cores multiply the previous block's weights by its values. With `pingpong`, the warpgroups take turns to start
their products, so that one's softmax runs during another's.
"""

from tuner.kernels.cuda.attention.wgmma.kernel import emit
from tuner.kernels.cuda.attention.wgmma.plan import KNOBS, planner
from tuner.kernels.family import Family
from tuner.ops.attention import Attention

FAMILY = Family("attention_wgmma", 1, (Attention,), KNOBS, planner, emit)
