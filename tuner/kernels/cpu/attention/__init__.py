"""Attention in blocks of keys, with a running softmax, so that the scores never leave the cache.

A tile's rows are queries, and the heads that share their keys. `tile` takes one through its keys, and `arithmetic` has
the two ways in which it can be vectorised.
"""

from tuner.kernels.cpu.attention.kernel import emit
from tuner.kernels.cpu.attention.plan import KNOBS, planner
from tuner.kernels.family import Family
from tuner.ops.attention import Attention

FAMILY = Family("cpu_attention", 1, (Attention,), KNOBS, planner, emit)
