"""Loops for a CPU. Indices have 64 bits, since a padded or packed copy can be larger than the tensor it came from.

A size is a number in an exact build, and may be an expression in a generic one.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tuner.kernels.program import Expr, Program, cast, minimum
from tuner.kernels.tir import tirx

_ELEMENTS_A_THREAD = 8192
"""The fewest elements for which a thread is woken. Fewer are copied in less time than that takes."""


def threads_for(elements: int, cores: int) -> int:
    return max(1, min(cores, elements // _ELEMENTS_A_THREAD))


def index(value: Expr) -> Expr:
    return value if isinstance(value, int) else cast(value, "int64")


def is_one(size: Expr) -> bool:
    """Whether the size is known to be 1 while the kernel is written."""
    return isinstance(size, int) and size == 1


def is_ragged(size: Expr, step: Expr) -> bool:
    """Whether steps of this length may leave a remainder."""
    return not (isinstance(size, int) and isinstance(step, int) and size % step == 0)


@contextmanager
def loop(p: Program, extent: Expr, name: str, *, rolled: bool = True) -> Iterator[Expr]:
    with p.loop(_loop_extent(extent), name, rolled=rolled) as at:
        yield index(at)


@contextmanager
def parallel(p: Program, threads: Expr) -> Iterator[Expr]:
    with p.parallel(_loop_extent(threads), "thread") as thread:
        yield index(thread)


@contextmanager
def tap_loops(p: Program, kernel: Sequence[Expr]) -> Iterator[list[Expr]]:
    """A loop for each axis of a filter."""
    with ExitStack() as loops:
        names = "zyx"[-len(kernel) :]
        yield [loops.enter_context(loop(p, taps, name)) for taps, name in zip(kernel, names, strict=True)]


def unravel(p: Program, flat: Expr, *extents: Expr) -> list[Expr]:
    """The coordinates of a row-major position."""
    coordinates = []
    for axis, extent in reversed(list(enumerate(extents))):
        if is_one(extent):
            coordinate = 0
        elif all(map(is_one, extents[:axis])):
            coordinate = flat
        elif isinstance(flat, int) and isinstance(extent, int):
            flat, coordinate = divmod(flat, extent)
        else:
            flat, coordinate = p.let(tirx.truncdiv(flat, extent)), p.let(tirx.truncmod(flat, extent))
        coordinates.append(coordinate)
    return coordinates[::-1]


def share(p: Program, part: Expr, parts: Expr, total: Expr) -> tuple[Expr, Expr]:
    """The start and length of one of `parts` near-equal runs."""
    if is_one(parts) or not is_ragged(total, parts):
        return p.let(part * (total // parts), "first"), total // parts
    first = p.let(tirx.truncdiv(part * total, parts), "first")
    return first, p.let(tirx.truncdiv((part + 1) * total, parts) - first, "count")


@contextmanager
def shared_loop(p: Program, threads: Expr, *extents: Expr) -> Iterator[tuple[Expr, list[Expr]]]:
    """Each thread takes one run of a nest of loops. Yields the thread and the loops' indices."""
    total = p.let(math.prod(extents), "tasks")
    threads = 1 if is_one(threads) else p.let(minimum(threads, total), "threads")
    with parallel(p, threads) as thread:
        first, count = share(p, thread, threads, total)
        with loop(p, count, "task") as task:
            yield thread, unravel(p, first + task, *extents)


def sweep(p: Program, count: Expr, lanes: int) -> Iterator[tuple[Expr, int]]:
    """Cover `count` elements with whole vectors and then scalars. The caller's loop body is written once for each."""
    if isinstance(count, int):
        whole, rest = divmod(count, lanes)
    else:  # From a remainder, LLVM sees that the second loop is too short to vectorise.
        whole, rest = p.let(tirx.truncdiv(count, lanes), "whole"), 0 if lanes == 1 else tirx.truncmod(count, lanes)
    for start, turns, width in ((0, whole, lanes), (whole * lanes, rest, 1)):
        if not (isinstance(turns, int) and turns == 0):
            with loop(p, turns, "at") as at:
                yield p.let(start + at * width, "at"), width


def _loop_extent(extent: Expr) -> Expr:
    return extent if isinstance(extent, int) else cast(extent, "int32")
