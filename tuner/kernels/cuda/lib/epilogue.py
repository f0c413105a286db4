"""Bias, residual and activations, applied to sums in their own type before the one rounding."""

from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.arithmetic import CudaArithmetic
from tuner.kernels.program import Array, Expr, Program


def activate(p: Program, step: str, value: Expr) -> Expr:
    """A named activation, or a formula of `x`."""
    return CudaArithmetic(p).activate(step, value)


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
