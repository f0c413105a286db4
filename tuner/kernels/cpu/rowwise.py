"""Softmax, layer norm and RMS norm. A thread takes whole rows, and passes over each while it is in cache.

A reduction keeps `register_n` vectors of partial results, so that one addition need not wait for the last. Softmax
keeps its exponentials in a row of scratch, since a half type would round them twice.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from tuner.kernels.cpu import vectors
from tuner.kernels.cpu.loops import shared_loop, sweep
from tuner.kernels.cpu.sizes import CompiledIn, join, split
from tuner.kernels.cpu.vectors import UNITS, span, splat
from tuner.kernels.family import Family, Footprint, Knobs, Plan, Planner, round_up
from tuner.kernels.program import Expr, Program, cast
from tuner.kernels.tir import tirx
from tuner.ops.rowwise import Rowwise
from warmtune._runtime.device import Device

KNOBS = {"register_n": (1, 2, 4), "threaded": (0, 1)}
_LOWEST = -3.4028234663852886e38
_SMALLEST = 2.0**-126
"""The least `eps`, so that a row with no spread gives zeros rather than 0/0."""


class Params(NamedTuple):
    op: str
    dtype: str
    rows: int
    cols: int
    eps: float
    lanes: int
    """The lanes of all `register_n` vectors together."""
    threads: int


_COMPILED_IN = CompiledIn(always=("lanes",), if_one=("threads",))


def _planner(w: Rowwise, device: Device) -> Planner | None:
    def plan(knobs: Knobs) -> Plan | None:
        lanes = knobs["register_n"] * UNITS[device.arch].lanes
        threads = min(device.cores, w.rows) if knobs["threaded"] else 1
        if (knobs["register_n"] > 1 and lanes > w.cols) or (knobs["threaded"] and threads == 1):
            return None
        steps = w.cols // lanes + w.cols % lanes
        footprint = Footprint(threads, 1, 4 * knobs["register_n"], 8 * w.cols, steps, w.flops, w.nbytes)
        scratch = 4 * threads * round_up(w.cols, 32) if w.op == "softmax" else 64
        f = Params(w.op, w.dtype, w.rows, w.cols, w.eps, lanes, threads)
        return Plan(*split(f, _COMPILED_IN), footprint, scratch)

    return plan


def _reduce(
    p: Program, f: Params, term: Callable[[Expr, int], Expr], combine: Any = operator.add, start: float = 0
) -> Expr:
    """Combine `term(column, lanes)` over a row."""
    partial = {lanes: p.variable(splat(start, lanes), "partial") for lanes in (f.lanes, 1)}
    for at, lanes in sweep(p, f.cols, f.lanes):
        partial[lanes][0] = combine(term(at, lanes), partial[lanes][0])
    return p.let(combine(vectors.fold(p, partial[f.lanes][0], combine), partial[1][0]), "total")


def _emit(p: Program, static: Params, sizes: Any) -> None:
    f = join(static, sizes)
    x, out, scratch = p.tensor("x"), p.tensor("out"), p.tensor("workspace", "float32")
    scales = {name: p.tensor(name) for name in ("gamma", "beta") if p.has(name)}
    count = cast(f.cols, "float32")
    with shared_loop(p, f.threads, f.rows) as (thread, (row,)):
        start, kept = p.let(row * f.cols, "start"), thread * round_up(f.cols, 32)

        def value(at: Expr, lanes: int) -> Expr:
            return vectors.load(x, start + at, lanes, f.dtype)

        def centred(at: Expr, lanes: int) -> Expr:
            return p.let(value(at, lanes) - splat(centre, lanes), "centred")

        def square(at: Expr, lanes: int) -> Expr:
            difference = centred(at, lanes)
            return difference * difference

        def exponential(at: Expr, lanes: int) -> Expr:
            power = p.let(vectors.exp(p, centred(at, lanes)), "power")
            scratch[span(kept + at, lanes)] = power
            return power

        if f.op == "softmax":
            centre = _reduce(p, f, value, tirx.Max, _LOWEST)
            scale = p.let(1.0 / _reduce(p, f, exponential), "scale")
        else:
            centre = p.let(_reduce(p, f, value) / count, "mean") if f.op == "layer_norm" else 0.0
            scale = p.let(1.0 / tirx.sqrt(_reduce(p, f, square) / count + max(f.eps, _SMALLEST)), "scale")
        for at, lanes in sweep(p, f.cols, f.lanes):
            result = scratch[span(kept + at, lanes)] if f.op == "softmax" else centred(at, lanes)
            result *= splat(scale, lanes)
            if "gamma" in scales:
                result *= vectors.load(scales["gamma"], at, lanes, f.dtype)
            if "beta" in scales:
                result += vectors.load(scales["beta"], at, lanes, f.dtype)
            vectors.store(p, out, start + at, result, f.dtype)


FAMILY = Family("cpu_rowwise", 1, (Rowwise,), KNOBS, _planner, _emit)
