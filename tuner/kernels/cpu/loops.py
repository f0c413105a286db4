"""Loops for a CPU. Indices have 64 bits, since a padded or packed copy can be larger than the tensor it came from."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tuner.kernels.program import Expr, Program, cast
from tuner.kernels.tir import tirx

_ELEMENTS_A_THREAD = 8192
"""The fewest elements for which a thread is woken. Fewer are copied in less time than that takes."""


def threads_for(elements: int, cores: int) -> int:
    return max(1, min(cores, elements // _ELEMENTS_A_THREAD))


def index(value: Expr) -> Expr:
    return value if isinstance(value, int) else cast(value, "int64")


@contextmanager
def loop(p: Program, extent: Expr, name: str, *, rolled: bool = True) -> Iterator[Expr]:
    with p.loop(extent if isinstance(extent, int) else cast(extent, "int32"), name, rolled=rolled) as at:
        yield index(at)


@contextmanager
def tap_loops(p: Program, kernel: Sequence[Expr]) -> Iterator[list[Expr]]:
    """A loop for each axis of a filter."""
    with ExitStack() as loops:
        names = "zyx"[-len(kernel) :]
        yield [loops.enter_context(loop(p, taps, name)) for taps, name in zip(kernel, names, strict=True)]


def unravel(p: Program, flat: Expr, *extents: int) -> list[Expr]:
    """The coordinates of a row-major position."""
    coordinates = []
    for extent in reversed(extents[1:]):
        if extent == 1 or isinstance(flat, int):
            flat, coordinate = (flat, 0) if extent == 1 else divmod(flat, extent)
        else:
            flat, coordinate = p.let(tirx.truncdiv(flat, extent)), p.let(tirx.truncmod(flat, extent))
        coordinates.append(coordinate)
    return [0 if extents[0] == 1 else flat, *reversed(coordinates)]


def share(p: Program, part: Expr, parts: int, total: int) -> tuple[Expr, Expr]:
    """The start and length of one of `parts` near-equal runs."""
    if total % parts == 0:
        return p.let(part * (total // parts), "first"), total // parts
    first = p.let(tirx.truncdiv(part * total, parts), "first")
    return first, p.let(tirx.truncdiv((part + 1) * total, parts) - first, "count")


@contextmanager
def shared_loop(p: Program, threads: int, *extents: int) -> Iterator[tuple[Expr, list[Expr]]]:
    """Each thread takes one run of a nest of loops. Yields the thread and the loops' indices."""
    total = 1
    for extent in extents:
        total *= extent
    threads = min(threads, total)
    with p.parallel(threads, "thread") as thread:
        first, count = share(p, index(thread), threads, total)
        with loop(p, count, "task") as task:
            yield index(thread), unravel(p, first + task, *extents)


def sweep(p: Program, count: Expr, lanes: int) -> Iterator[tuple[Expr, int]]:
    """Cover `count` elements with whole vectors and then scalars. The caller's loop body is written once for each."""
    whole = count // lanes if isinstance(count, int) else p.let(tirx.truncdiv(count, lanes), "whole")
    for start, turns, width in ((0, whole, lanes), (whole * lanes, count - whole * lanes, 1)):
        if not (isinstance(turns, int) and turns == 0):
            with loop(p, turns, "at") as at:
                yield p.let(start + at * width, "at"), width
