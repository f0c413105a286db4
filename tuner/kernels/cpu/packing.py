"""Copies that put operands in the order, and the type, in which the arithmetic reads them."""

import math

from tuner.kernels.cpu import vectors
from tuner.kernels.cpu.loops import is_ragged, loop, shared_loop, sweep, tap_loops, threads_for, unravel
from tuner.kernels.cpu.problem import Problem, Strides
from tuner.kernels.family import ceil_div, round_up
from tuner.kernels.program import Array, Expr, Program, every, minimum
from tuner.kernels.tir import tirx
from tuner.kernels.windows import flatten
from tuner.ops.gated_matmul import weight_names


def staged_strides(q: Problem) -> Strides:
    """The strides of the staged input.

    It is padded, with a group's channels last, so each group is a block of its own.
    """
    image, *axes = (math.prod(q.staged_size[axis:]) * q.channels for axis in range(len(q.size) + 1))
    return Strides(q.images * image, image, tuple(axes), 1)


def staged_bytes(q: Problem) -> int:
    return round_up(4 * q.groups * staged_strides(q).group, 64)


def staging_threads(q: Problem, cores: int) -> int:
    return threads_for(staged_bytes(q) // 4, cores)


def stage_input(p: Program, q: Problem, staged: Array, lanes: int, threads: Expr) -> None:
    """Copy the input once, widened and with its zero border. Unlike im2col, it never outgrows the padded image."""
    source, to = p.tensor("a"), staged_strides(q)
    with shared_loop(p, threads, q.groups, q.images, *q.staged_size) as (_, (group, image, *place)):
        target = p.let(to.moved(group * to.group + image * to.image, place), "target")
        place = [_source(p, q, axis, at) for axis, at in enumerate(place)]
        start = p.let(q.a.moved(group * q.a.group + image * q.a.image, place), "start")
        bounds = (bound for at, size in zip(place, q.size, strict=True) for bound in (at >= 0, at < size))
        inside = tirx.convert(every(*bounds))
        with p.when(inside):
            for at, width in sweep(p, q.channels, lanes):
                values = vectors.load(source, start + at * q.a.channel, width, q.dtype, q.a.channel)
                staged[vectors.span(target + at, width)] = values
        with p.otherwise():
            for at, width in sweep(p, q.channels, lanes):
                staged[vectors.span(target + at, width)] = vectors.splat(0, width, staged.dtype)


def _source(p: Program, q: Problem, axis: int, place: Expr) -> Expr:
    """The coordinate in the input that belongs at a place in the staged copy."""
    if q.interleavings:
        return place
    if q.skips_gaps[axis]:
        output, tap = unravel(p, place, q.out_size[axis], q.kernel[axis])
        place = output * q.stride[axis] + tap * q.dilation[axis]
    return place - q.padding[axis]


def panel_bytes(q: Problem, width: int) -> int:
    return round_up(4 * q.groups * round_up(q.n * q.products, width) * q.k, 64)


def packing_threads(q: Problem, width: int, cores: int) -> int:
    return threads_for(panel_bytes(q, width) // 4, cores)


def pack_panels(p: Program, q: Problem, panels: Array, width: int, depth: Expr, lanes: int, threads: Expr) -> None:
    """Write the weights as [group, panel, block of `depth` channels, tap, channel, `width` outputs], zeros past n.

    A gated product's panel holds outputs of `gate` in its first half, and the same outputs of `up` in its second.
    """
    sources, columns = [p.tensor(name) for name in weight_names(q.gate)], width // q.products
    count, blocks = p.let(ceil_div(q.n, columns), "panels"), p.let(ceil_div(q.channels, depth), "blocks")
    with shared_loop(p, threads, q.groups, count, blocks) as (_, (group, panel, block)):
        first = p.let(block * depth, "first")
        length = p.let(block_length(q, first, depth), "length")
        with tap_loops(p, q.kernel) as taps, loop(p, length, "c") as c:
            step = first * q.taps + flatten(0, taps, q.kernel) * length + c
            target = p.let(((group * count + panel) * q.k + step) * width, "target")
            start = q.b.moved(group * q.b.group + panel * columns * q.b.image, taps) + (first + c) * q.b.channel
            start = p.let(start, "start")
            with p.when(tirx.convert(panel < q.n // columns if is_ragged(q.n, columns) else True)):
                for half, source in enumerate(sources):
                    for at in range(0, columns, lanes):
                        values = vectors.load(source, start + at * q.b.image, lanes, q.dtype, q.b.image)
                        panels[vectors.span(target + (half * columns + at), lanes)] = values
            if is_ragged(q.n, columns):
                with p.otherwise():
                    panels[vectors.span(target, width)] = vectors.splat(0, width, panels.dtype)
                    with loop(p, q.n % columns, "at") as column:
                        for half, source in enumerate(sources):
                            value = vectors.load(source, start + column * q.b.image, 1, q.dtype)
                            panels[target + half * columns + column] = value


def block_length(q: Problem, first: Expr, depth: Expr) -> Expr:
    return minimum(q.channels - first, depth) if is_ragged(q.channels, depth) else depth
