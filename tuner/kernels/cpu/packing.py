"""Copies that put operands in the order, and the type, in which the arithmetic reads them."""

import math

from tuner.kernels.cpu import vectors
from tuner.kernels.cpu.loops import loop, shared_loop, sweep, threads_for, unravel
from tuner.kernels.cpu.problem import Problem, Strides
from tuner.kernels.family import ceil_div, round_up
from tuner.kernels.program import Array, Expr, Program, every, minimum
from tuner.kernels.tir import tirx


def staged_strides(q: Problem) -> Strides:
    """The strides of the staged input.

    It is padded, with a group's channels last, so each group is a block of its own.
    """
    height, width = q.staged_size
    image = height * width * q.channels
    return Strides(q.images * image, image, width * q.channels, q.channels, 1)


def staged_bytes(q: Problem) -> int:
    return round_up(4 * q.groups * staged_strides(q).group, 64)


def stage_input(p: Program, q: Problem, staged: Array, lanes: int, cores: int) -> None:
    """Copy the input once, widened and with its zero border. Unlike im2col, it never outgrows the padded image."""
    source, to = p.tensor("a"), staged_strides(q)
    threads = threads_for(staged_bytes(q) // 4, cores)
    with shared_loop(p, threads, q.groups, q.images, *q.staged_size) as (_, (group, image, y, x)):
        target = p.let(group * to.group + image * to.image + y * to.y + x * to.x, "target")
        y, x = _source(p, q, 0, y), _source(p, q, 1, x)
        start = p.let(group * q.a.group + image * q.a.image + y * q.a.y + x * q.a.x, "start")
        inside = tirx.convert(every(y >= 0, y < q.size[0], x >= 0, x < q.size[1]))
        with p.when(inside):
            for at, width in sweep(p, q.channels, lanes):
                values = vectors.load(source, start + at * q.a.channel, width, q.dtype, q.a.channel)
                staged[vectors.span(target + at, width)] = values
        with p.otherwise():
            for at, width in sweep(p, q.channels, lanes):
                staged[vectors.span(target + at, width)] = vectors.splat(0, width, staged.dtype)


def _source(p: Program, q: Problem, axis: int, place: Expr) -> Expr:
    """The row or column of the input that belongs at a place in the staged copy."""
    if q.staged(axis) != q.padded(axis):
        output, tap = unravel(p, place, q.out_size[axis], q.kernel[axis])
        place = output * q.stride[axis] + tap * q.dilation[axis]
    return place - q.padding[axis]


def panel_bytes(q: Problem, width: int) -> int:
    return round_up(4 * q.groups * round_up(q.n, width) * q.k, 64)


def pack_panels(p: Program, q: Problem, panels: Array, width: int, depth: int, lanes: int, cores: int) -> None:
    """Write the weights as [group, panel, block of `depth` channels, tap, channel, `width` outputs], zeros past n."""
    source, count, blocks = p.tensor("b"), ceil_div(q.n, width), ceil_div(q.channels, depth)
    threads = threads_for(math.prod((q.groups, count, width, q.k)), cores)
    with shared_loop(p, threads, q.groups, count, blocks) as (_, (group, panel, block)):
        first = p.let(block * depth, "first")
        length = p.let(block_length(q, first, depth), "length")
        with loop(p, q.kernel[0], "y") as y, loop(p, q.kernel[1], "x") as x, loop(p, length, "c") as c:
            step = first * q.taps + (y * q.kernel[1] + x) * length + c
            target = p.let(((group * count + panel) * q.k + step) * width, "target")
            start = group * q.b.group + panel * width * q.b.image + y * q.b.y + x * q.b.x + (first + c) * q.b.channel
            start = p.let(start, "start")
            with p.when(tirx.convert(panel < q.n // width if q.n % width else True)):
                for at in range(0, width, lanes):
                    values = vectors.load(source, start + at * q.b.image, lanes, q.dtype, q.b.image)
                    panels[vectors.span(target + at, lanes)] = values
            if q.n % width:
                with p.otherwise():
                    panels[vectors.span(target, width)] = vectors.splat(0, width, panels.dtype)
                    with loop(p, q.n % width, "at") as column:
                        panels[target + column] = vectors.load(source, start + column * q.b.image, 1, q.dtype)


def block_length(q: Problem, first: Expr, depth: int) -> Expr:
    return minimum(q.channels - first, depth) if q.channels % depth else depth
