"""Loads and stores for formulas on a CPU. Neighbouring elements move as vectors, and shuffles sort out the lanes."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tuner.kernels.cpu import vectors
from tuner.kernels.cpu.arithmetic import CpuArithmetic
from tuner.kernels.cpu.vectors import lanes_of, span
from tuner.kernels.family import ceil_div
from tuner.kernels.formula.arithmetic import choose, constant, converted, like
from tuner.kernels.formula.evaluator import Evaluator, Row, cover
from tuner.kernels.formula.indices import Index
from tuner.kernels.program import Expr, Program
from tuner.kernels.tir import tirx
from tuner.ops.formula.nests import Buffer, Code
from warmtune._runtime.dtypes import DTYPES

Lane = tuple[Expr, int]
"""A value, and one of its lanes."""


class CpuEvaluator(Evaluator):
    def __init__(self, p: Program, code: Code, sizes: Any, lanes: int) -> None:
        super().__init__(p, code, sizes, CpuArithmetic(p), "int64")
        self._lanes = lanes

    def _runs(self, offsets: Collection[int], multiple: int) -> list[range]:
        """Vectors need no alignment. A run may hold unwanted elements only if `multiple` shows them to exist."""
        first = min(offsets)
        if max(offsets) - first + 1 == len(offsets) and len(offsets) % self._lanes == 0:
            return [range(start, start + self._lanes) for start in range(first, first + len(offsets), self._lanes)]
        return cover(offsets, self._lanes, lambda length: multiple % length == 0)

    def _load(self, buffer: Buffer, row: Row, offsets: Collection[int]) -> Mapping[int, Lane]:
        array, inside, lanes = self._arrays[buffer.name], self._inside(row), dict[int, Lane]()
        for run in self._runs(offsets, math.gcd(buffer.multiple, Index(0, row.base).factor)):
            value = vectors.splat(constant(0.0 if DTYPES[buffer.dtype].is_float else 0), len(run))
            loaded = self._p.variable(value, "loaded")
            with self._p.when(inside), self.scope():
                address = self.algebra.expression(Index(run[0], row.base))
                if DTYPES[buffer.dtype].is_float:
                    loaded[0] = vectors.load(array, address, len(run), buffer.dtype)
                else:
                    value = converted(array[span(address, len(run))], "int64")
                    loaded[0] = (
                        choose(value > like(value, 0), like(value, 1), value) if buffer.dtype == "bool" else value
                    )
            value = loaded[0]
            lanes |= {offset: (value, lane) for lane, offset in enumerate(run)}
        return lanes

    def _gathered(self, elements: Sequence[Lane]) -> Expr:
        sources, starts, total = [], dict[int, int](), 0
        for value, _ in elements:
            if id(value) not in starts:
                starts[id(value)], total = total, total + lanes_of(value)
                sources.append(value)
        picks = [starts[id(value)] + lane for value, lane in elements]
        if total == 1 or (len(sources) == 1 and picks == list(range(total))):
            return vectors.splat(sources[0], len(picks)) if total == 1 else sources[0]
        sources *= ceil_div(len(picks), total)  # TVM wants at least as many lanes as it picks.
        return self._p.let(tirx.Shuffle(sources, picks), "lanes")

    def _store(self, buffer: Buffer, row: Row, elements: Mapping[int, Lane], when: Expr) -> None:
        for run in self._runs(elements, 1):
            address, value = (
                self.algebra.expression(Index(run[0], row.base)),
                self._gathered([elements[at] for at in run]),
            )
            with self._p.when(when):
                vectors.store(self._p, self._arrays[buffer.name], address, value, buffer.dtype)
