"""The quantised and grouped products, around the same kind of register micro-kernel as `cpu_gemm`.

Both operands are first decoded into 32-bit words: `a` once for each call, and the weights panel by panel, in `prepare`
when they are constant. A word is one float32 or, where int8 operands can be summed as integers, two int16 values, of
which one instruction multiplies and adds a whole vector of pairs. That does twice the work of a float32 instruction.

The weights of a `dequant_matmul` stay narrow in their panels, and are decoded in registers, if their groups are whole
words.
"""

from tuner.kernels.cpu.linear.kernel import emit
from tuner.kernels.cpu.linear.plan import KNOBS, planner
from tuner.kernels.family import Family
from tuner.kernels.products import LINEARS

FAMILY = Family("cpu_linear", 1, LINEARS, KNOBS, planner, emit, packing_knobs=("register_n",))
