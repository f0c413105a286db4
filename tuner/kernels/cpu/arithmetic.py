"""The primitives from which a CPU computes the functions of formulas and epilogues, in vectors of any width."""

import functools
import math

from tuner.kernels.cpu import vectors
from tuner.kernels.cpu.vectors import lanes_of, splat, vector_type
from tuner.kernels.formula.arithmetic import Arithmetic, choose, compare, converted, like, widened
from tuner.kernels.program import Expr
from tuner.kernels.tir import tirx
from tuner.ops.lib.notation.nodes import Node

_SMALLEST_NORMAL = 2.0**-126
_BITS_OF_ROOT_HALF = 0x3F3504F3
_ATANH_SERIES = [2 / power for power in (9, 7, 5, 3, 1)]


class CpuArithmetic(Arithmetic):
    def exp(self, x: Expr) -> Expr:
        """The series overflows a little too soon, so a large argument is lowered first."""
        x = self._p.let(x, "x")
        is_large = x > like(x, 64)
        power = vectors.exp(self._p, choose(is_large, x - like(x, 2), x))
        return power * choose(is_large, like(x, math.exp(2)), like(x, 1))

    def decay(self, x: Expr) -> Expr:
        return vectors.exp(self._p, x)

    def sigmoid(self, x: Expr) -> Expr:
        return self.reciprocal(like(x, 1) + vectors.exp(self._p, x * like(x, -1)))

    def reciprocal(self, x: Expr) -> Expr:
        return like(x, 1) / x

    def limit(self, op: str, bound: Expr, x: Expr) -> Expr:
        return tirx.max(bound, x) if op == "maximum" else tirx.min(bound, x)  # In this order, a NaN passes through.

    def combine(self, reduction: Node, *values: Expr) -> Expr:
        """The extreme of many floats looks for NaNs apart, since one instruction tests two values."""
        if reduction.op == "sum" or reduction.kind != "float" or len(values) <= 2:
            return super().combine(reduction, *values)
        lanes = max(map(lanes_of, values))
        terms = [self.keep(widened(value, lanes)) for value in values]
        has_nan = functools.reduce(tirx.Or, (compare("ne", term, term) for term in terms))
        while len(terms) > 1:
            terms.append(self.keep(getattr(tirx, reduction.op)(terms.pop(0), terms.pop(0))))
        return self.keep(choose(has_nan, like(terms[0], math.nan), terms[0]))

    def library(self, function: str, *args: Expr) -> Expr:
        if function == "log":
            return self._log(*args)
        if function == "rsqrt":
            return self.reciprocal(tirx.sqrt(*args))
        return getattr(tirx, "Mod" if function == "fmod" else function)(*args)

    def _log(self, x: Expr) -> Expr:
        """With x = 2^e m and m between √½ and √2, log x = e log 2 + 2 atanh((m - 1) / (m + 1))."""
        p, lanes = self._p, lanes_of(x)
        is_tiny = x < like(x, _SMALLEST_NORMAL)
        bits = p.let(tirx.reinterpret(vector_type("int32", lanes), choose(is_tiny, x * like(x, 2**24), x)), "bits")
        shift = splat(23, lanes, "int32")
        exponent = p.let((bits - splat(_BITS_OF_ROOT_HALF, lanes, "int32")) >> shift, "exponent")
        m = p.let(tirx.reinterpret(vector_type("float32", lanes), bits - (exponent << shift)), "m")
        s = self.keep((m - like(x, 1)) / (m + like(x, 1)))
        whole = converted(exponent, "float32") - choose(is_tiny, like(x, 24), like(x, 0))
        finite = whole * like(x, math.log(2)) + s * vectors.polynomial(p.let(s * s), _ATANH_SERIES)
        special = choose(tirx.EQ(x, like(x, 0)), like(x, -math.inf), tirx.sqrt(x))  # The root keeps inf, and gives NaN.
        return choose(tirx.And(x > like(x, 0), x < like(x, math.inf)), finite, special)
