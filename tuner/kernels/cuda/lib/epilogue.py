"""Bias, residual and activations, applied to sums in their own type before the one rounding."""

import math

from tuner.kernels.cuda.lib import ptx
from tuner.kernels.program import Array, Expr, Program, const, dtype_of
from tuner.kernels.tir import tirx

_LOG2_E = math.log2(math.e)
_ERFC_SERIES = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_ERFC_SCALE = 0.3275911
"""Formula 7.1.26 of Abramowitz and Stegun, whose absolute error is under 1.5e-7."""


def activate(p: Program, step: str, value: Expr) -> Expr:
    zero = const(0, dtype_of(value))
    if step == "relu":
        return tirx.max(value, zero)
    if step == "relu6":
        return tirx.min(tirx.max(value, zero), 6.0)
    x = p.let(value, "x")
    if step == "silu":
        return x * ptx.approximate(p, "rcp", 1.0 + ptx.approximate(p, "ex2", x * -_LOG2_E))
    # gelu(x) = max(x, 0) - |x| erfc(|x| / √2) / 2, which needs no branch, unlike the library's erf
    size = p.let(tirx.abs(x), "size")
    t = ptx.approximate(p, "rcp", size * (_ERFC_SCALE * math.sqrt(0.5)) + 1.0)
    series: Expr = _ERFC_SERIES[0] / 2
    for coefficient in _ERFC_SERIES[1:]:
        series = series * t + coefficient / 2
    return tirx.max(x, zero) - series * (t * size) * ptx.approximate(p, "ex2", x * x * (-_LOG2_E / 2))


class Epilogue:
    """Finishes and stores runs of outputs that are neighbours in memory. Create it outside the launch."""

    def __init__(self, p: Program, steps: tuple[str, ...], out_dtype: str) -> None:
        self._p, self.steps, self.dtype = p, steps, out_dtype
        self.tensors = {name: p.tensor(name) for name in ("bias", "residual", "out") if p.has(name)}

    def load(self, name: str, index: Expr, count: int, when: Expr = True) -> Array:
        return ptx.load_values(self._p, self.tensors[name], index, count, self.dtype, when)

    def apply(self, value: Expr, addends: dict[str, Expr]) -> Expr:
        """One sum after every step, given its bias and residual."""
        for step in self.steps:
            value = value + addends[step] if step in addends else activate(self._p, step, value)
        return value

    def store(self, values: Array, count: int, index: Expr, channel: Expr, *, along_channels: bool = True) -> None:
        """Finish the first `count` of `values` and store them from `index` on. The caller has checked the bounds.

        They belong to `channel` and those after it or, without `along_channels`, all to `channel`. `count` is a power
        of two that divides `index` and, along channels, `channel` too.
        """
        p = self._p
        bias = self.load("bias", channel, count if along_channels else 1) if "bias" in self.steps else None
        residual = self.load("residual", index, count) if "residual" in self.steps else None
        with p.unrolled(count) as at:
            addends = {"bias": bias[at if along_channels else 0]} if bias else {}
            addends |= {"residual": residual[at]} if residual else {}
            values[at] = self.apply(values[at], addends)
        ptx.store_values(p, self.tensors["out"], index, values, count, self.dtype)
