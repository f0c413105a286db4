"""Bias, residual and activations, applied to sums in their own type before the one rounding."""

from tuner.kernels.cpu import vectors
from tuner.kernels.cpu.arithmetic import CpuArithmetic
from tuner.kernels.cpu.vectors import lanes_of, splat
from tuner.kernels.program import Expr, Program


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
                sums = CpuArithmetic(self._p).activate(step, sums)
                if done < len(self._steps):  # TVM looks through a `let`, at a cost exponential in the activations
                    sums = self._p.variable(sums, "activated")[0]
        vectors.store(self._p, self._tensors["out"], index, sums, self._dtype)

    def gate(self, activation: str, gate: Expr, up: Expr) -> Expr:
        """The output of a gated product, from its two sums."""
        return CpuArithmetic(self._p).activate(activation, gate) * up
