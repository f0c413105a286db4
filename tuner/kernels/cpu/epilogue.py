"""Bias, residual and activations, applied to sums in their own type before the one rounding."""

import math

from tuner.kernels.cpu import vectors
from tuner.kernels.cpu.vectors import lanes_of, splat
from tuner.kernels.program import Expr, Program
from tuner.kernels.tir import tirx

_ERFC_SERIES = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_ERFC_SCALE = 0.3275911
"""Formula 7.1.26 of Abramowitz and Stegun, whose absolute error is under 1.5e-7."""


class Epilogue:
    """Finishes and stores outputs that are neighbours in memory. Create it outside any loop."""

    def __init__(self, p: Program, steps: tuple[str, ...], dtype: str) -> None:
        self._p, self._steps, self._dtype = p, steps, "int32" if dtype == "int8" else dtype
        self._tensors = {name: p.tensor(name) for name in ("bias", "residual", "out") if p.has(name)}

    def prefetch(self, index: Expr) -> None:
        for name in ("residual", "out"):
            if name in self._tensors:
                vectors.prefetch(self._p, self._tensors[name], index)

    def store(self, sums: Expr, index: Expr, channel: Expr, *, along_channels: bool = True) -> None:
        """Finish and store a vector.

        Its lanes belong to `channel` and those after it or, without `along_channels`, all to `channel`.
        """
        lanes = lanes_of(sums)
        for done, step in enumerate(self._steps, 1):
            if step == "residual":
                sums = sums + vectors.load(self._tensors[step], index, lanes, self._dtype)
            elif step == "bias":
                bias = vectors.load(self._tensors[step], channel, lanes if along_channels else 1, self._dtype)
                sums = sums + (bias if along_channels else splat(bias, lanes))
            else:
                sums = self._activate(step, self._p.let(sums, "x"))
                if done < len(self._steps):  # TVM looks through a `let`, at a cost exponential in the activations
                    sums = self._p.variable(sums, "activated")[0]
        vectors.store(self._p, self._tensors["out"], index, sums, self._dtype)

    def _activate(self, step: str, x: Expr) -> Expr:
        p, lanes = self._p, lanes_of(x)
        positive = tirx.max(splat(0, lanes, vectors.sum_type(self._dtype)), x)
        if step == "relu":
            return positive
        if step == "relu6":
            return tirx.min(splat(6, lanes), positive)
        one = splat(1, lanes)
        if step == "silu":
            return x / (one + vectors.exp(p, x * splat(-1, lanes)))
        # gelu(x) = max(x, 0) - |x| erfc(|x| / √2) / 2, which needs no branch, unlike the library's erf
        size = p.let(tirx.abs(x), "size")
        t = p.let(one / (size * splat(_ERFC_SCALE * math.sqrt(0.5), lanes) + one), "t")
        series = vectors.polynomial(t, [coefficient / 2 for coefficient in _ERFC_SERIES])
        return positive - series * (t * size) * vectors.exp(p, x * x * splat(-0.5, lanes))
