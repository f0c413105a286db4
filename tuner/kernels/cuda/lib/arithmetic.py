"""The primitives from which a GPU computes the functions of formulas and epilogues."""

import math

from tuner.kernels.cuda.lib import ptx
from tuner.kernels.formula.arithmetic import Arithmetic, is_float
from tuner.kernels.program import Expr
from tuner.kernels.tir import tirx

_LOG2_E = math.log2(math.e)


class CudaArithmetic(Arithmetic):
    def exp(self, x: Expr) -> Expr:
        return ptx.approximate(self._p, "ex2", x * _LOG2_E)

    def sigmoid(self, x: Expr) -> Expr:
        return self.reciprocal(1.0 + ptx.approximate(self._p, "ex2", x * -_LOG2_E))

    def reciprocal(self, x: Expr) -> Expr:
        return ptx.approximate(self._p, "rcp", x)

    def library(self, function: str, *args: Expr) -> Expr:
        return tirx.call_pure_extern("float32", f"{function}f", *args)

    def extreme(self, op: str, a: Expr, b: Expr) -> Expr:
        if self._p.sm < 80 or not is_float(a):
            return super().extreme(op, a, b)
        result = self._p.array("float32", 1, op)
        ptx.ptx(self._p, f"{op[:3]}.NaN.f32", result[0], a, b)
        return result[0]
