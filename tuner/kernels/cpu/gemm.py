"""Matmul, and convolution as implicit GEMM, around a register micro-kernel.

Weights are packed into panels a few vectors wide (a few rows may read a k×n matrix in place instead). The micro-kernel
keeps `register_m` rows of one panel's outputs in registers; each step loads one row of the panel and broadcasts one
input element for each output row. Inputs are read where they lie, through strides, so a convolution needs no im2col
copy; padding, a narrow type or `stage_input` has them copied once first. A thread works on blocks of `tile_m` ×
`tile_n` outputs, `tile_k` steps at a time, so that the part of a panel in use stays in L1 and the block's inputs in L2.
`raster` says which way the blocks run, and so whether the threads share out the inputs (0) or the weights (1).

A block of a transposed convolution belongs to one phase, and loops over that phase's taps only.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tuner.kernels.cpu import packing, vectors
from tuner.kernels.cpu.epilogue import Epilogue
from tuner.kernels.cpu.gemm_plan import KNOBS, Params, input_steps, planner
from tuner.kernels.cpu.loops import index, is_one, is_ragged, loop, share, shared_loop, sweep, tap_loops, unravel
from tuner.kernels.cpu.problem import Strides
from tuner.kernels.cpu.sizes import join
from tuner.kernels.cpu.vectors import span, splat
from tuner.kernels.family import Family, ceil_div
from tuner.kernels.products import PRODUCTS
from tuner.kernels.program import Array, Expr, Program, cast, every, minimum, select
from tuner.kernels.windows import Axis, Phase, Phases, flatten

_LINE = 16
"""The sums in a cache line."""
_AHEAD = 24
"""The steps by which a panel is prefetched."""


def _emit(p: Program, static: Params, sizes: Any) -> None:
    f = join(static, sizes)
    q = f.problem
    dtype = vectors.sum_type(q.dtype)
    sums = p.tensor("workspace", dtype)
    a = p.tensor("workspace", dtype, f.offsets[0]) if f.staged else p.tensor("a")
    if f.staged:
        packing.stage_input(p, q, a, f.lanes, f.staging_threads)
    if not f.packed:
        b = p.tensor("b")
    elif q.constant_weights:
        with p.preparing():
            packing.pack_panels(p, q, p.tensor("packed", dtype), f.width, f.depth, f.lanes, f.packing_threads)
        b = p.tensor("packed", dtype)
    else:
        b = p.tensor("workspace", dtype, f.offsets[1])
        packing.pack_panels(p, q, b, f.width, f.depth, f.lanes, f.packing_threads)
    epilogue = Epilogue(p, q.epilogue, q.dtype)

    axes = list(map(Axis, q.size, q.out_size, q.phase_kernel, q.stride, q.padding, q.dilation))
    phases = Phases(p, axes, q.interleavings) if q.interleavings else None
    by_panels = f.raster > 0
    order = select(by_panels, f.blocks_n, f.blocks_m), select(by_panels, f.blocks_m, f.blocks_n)
    with shared_loop(p, f.threads, q.groups, *order, q.phases) as (thread, (group, outer, inner, number)):
        phase = phases.split(number if isinstance(number, int) else cast(number, "int32"))[1] if phases else None
        first_strip, strips = share(p, select(by_panels, inner, outer), f.blocks_m, f.strips)
        first_panel, panels = share(p, select(by_panels, outer, inner), f.blocks_n, f.panels)
        with loop(p, f.turns, "turn") as turn, loop(p, panels, "panel") as j, loop(p, strips, "strip") as i:
            run, strip = unravel(p, first_strip + i, f.runs[0], f.strips_in_run)
            tile = _Tile(group, phase, run, p.let(strip * f.rows, "row"), p.let(first_panel + j, "panel"))
            place = select(f.turns > 1, (j * f.strips_in_block + i) * (f.rows * f.width), 0)
            saved = p.let(thread * f.sums_size + place, "saved")
            held = p.filled(
                vectors.vector_type(dtype, f.lanes), f.rows * f.width // f.lanes, "held", splat(0, f.lanes, dtype)
            )
            with p.when(turn > 0), p.unrolled(f.rows * f.width // f.lanes) as at:
                held[at] = sums[span(saved + at * f.lanes, f.lanes)]
            with p.when(turn >= f.turns - 1 if is_one(q.out.channel) and not phase else False):
                _prefetch_outputs(p, f, tile, epilogue)
            _multiply(p, f, tile, p.let(turn * f.depth, "channel"), a, b, held)
            with p.unrolled(f.rows * f.width // f.lanes) as at:
                sums[span(saved + at * f.lanes, f.lanes)] = held[at]
            with p.when(turn >= f.turns - 1):
                _finish(p, f, tile, sums, saved + _overlap(f, tile), epilogue)


class _Tile(NamedTuple):
    group: Expr
    phase: Phase | None
    run: Expr
    row: Expr
    """The tile's first row, counted from the start of the run."""
    panel: Expr


Reader = Callable[[Sequence[Expr]], tuple[list[Expr], Expr]]
"""From a tap to where each row of a tile starts in the input, and an offset that all of them add."""


def _pixels(f: Params, tile: _Tile) -> list[Expr]:
    """Rows past the end repeat the last one, and are never stored."""
    whole = (f.runs[1] % f.rows or f.rows) if isinstance(f.runs[1], int) else 1
    rows = (tile.row + row if row < whole else minimum(tile.row + row, f.runs[1] - 1) for row in range(f.rows))
    return [row + tile.run * f.runs[1] for row in rows]


def _window_reader(p: Program, f: Params, tile: _Tile, first: Expr) -> Reader:
    """A forward convolution's rows all move by the same amount from tap to tap."""
    q = f.problem
    outputs, taps = input_steps(q, staged=f.staged)
    starts = []
    for pixel in _pixels(f, tile):
        if f.evenly_spaced:
            offset = pixel * outputs.x
        else:
            image, *place = unravel(p, pixel, q.images, *q.out_size)
            offset = outputs.moved(image * outputs.image, place)
        starts.append(p.let(first + offset, "start"))
    return lambda tap: (starts, taps.moved(0, tap))


def _phase_reader(p: Program, f: Params, tile: _Tile, first: Expr, strides: Strides, phase: Phase) -> Reader:
    """Under each tap, a row of a phase reads either a pixel of the image or the line of zeros after it."""
    pixels = [unravel(p, pixel, f.problem.images, *f.problem.out_size) for pixel in _pixels(f, tile)]

    def source(output: Expr, tap: Expr, axis: Axis) -> Expr:
        at = p.let(output + index(tap * axis.dilation - axis.pad), "at")
        return select(every(at >= 0, at < axis.size), at, axis.size)

    def read(tap: Sequence[Expr]) -> tuple[list[Expr], Expr]:
        places = ((image, list(map(source, place, tap, phase.axes))) for image, *place in pixels)
        return [p.let(strides.moved(first + image * strides.image, place), "start") for image, place in places], 0

    return read


def _multiply(p: Program, f: Params, tile: _Tile, channel: Expr, a: Array, b: Array, held: Array) -> None:
    """Add the products of one block of channels, from `channel` on, to `held`."""
    q, count, phase = f.problem, f.width // f.lanes, tile.phase
    strides = packing.staged_strides(q) if f.staged else q.a
    first = tile.group * strides.group + channel * strides.channel
    read = _phase_reader(p, f, tile, first, strides, phase) if phase else _window_reader(p, f, tile, first)
    length = p.let(packing.block_length(q, channel, f.depth), "length")
    if f.packed:
        panel, pitch = ((tile.group * f.panels + tile.panel) * q.k + channel * q.taps) * f.width, f.width
    else:
        panel, pitch = tile.group * q.b.group + channel * q.n + tile.panel * f.width - _overlap(f, tile), q.n
    panel, stored = p.let(panel, "weights"), b.dtype if f.packed else q.dtype
    with tap_loops(p, [axis.kernel for axis in phase.axes] if phase else q.kernel) as taps:
        starts, shift = read(taps)
        position = index(phase.filter_tap(taps)) if phase else flatten(0, taps, q.kernel)
        with loop(p, length // f.unroll, "c") as outer, p.unrolled(f.unroll) as inner:
            c = outer * f.unroll + inner
            step = p.let(panel + (position * length + c) * pitch, "step")
            tap = p.let(shift + c * strides.channel, "tap")
            for line in range(0, f.width, _LINE):
                vectors.prefetch(p, b, step + _AHEAD * pitch + line)
            weights = [p.let(vectors.load(b, step + column * f.lanes, f.lanes, stored), "b") for column in range(count)]
            for row, start in enumerate(starts):
                value = p.let(splat(a[start + tap], f.lanes), "a")
                for column, weight in enumerate(weights):
                    held[row * count + column] = value * weight + held[row * count + column]


def _overlap(f: Params, tile: _Tile) -> Expr:
    """How early a ragged last panel starts when it is read in place, so as to stay inside its rows."""
    n = f.problem.n
    return 0 if f.packed or not is_ragged(n, f.width) else f.width - minimum(n - tile.panel * f.width, f.width)


def _corner(f: Params, tile: _Tile) -> Expr:
    """Where the tile's first output is."""
    out = f.problem.out
    return tile.group * out.group + tile.run * out.image + tile.row * out.x + tile.panel * (f.columns * out.channel)


def _prefetch_outputs(p: Program, f: Params, tile: _Tile, epilogue: Epilogue) -> None:
    """Fetch the outputs' cache lines during the multiplication, so that they do not stall the stores after it."""
    with p.unrolled(f.rows) as row, p.unrolled(ceil_div(f.columns, _LINE)) as line:
        epilogue.prefetch(_corner(f, tile) + index(row) * f.problem.out.x + line * _LINE)


def _finish(p: Program, f: Params, tile: _Tile, sums: Array, saved: Expr, epilogue: Epilogue) -> None:
    q = f.problem
    first = p.let(tile.panel * f.columns, "column")
    rows = p.let(minimum(f.runs[1] - tile.row, f.rows), "rows") if is_ragged(f.runs[1], f.rows) else f.rows
    columns = p.let(minimum(q.n - first, f.columns), "columns") if is_ragged(q.n, f.columns) else f.columns
    corner, channel = p.let(_corner(f, tile), "corner"), p.let(tile.group * q.bias_stride + first, "channel")
    if is_one(q.out.channel) or tile.phase:
        with loop(p, rows, "row") as row:
            exists, start = True, corner + row * q.out.x
            if tile.phase:
                image, *place = unravel(p, tile.row + row, q.images, *q.out_size)
                exists, pixel = tile.phase.output(0, place)
                start = p.let(image * q.out.image + channel * q.out.channel + index(pixel) * q.out.x, "start")
            with p.when(exists):
                for at, lanes in sweep(p, columns, f.lanes if is_one(q.out.channel) else 1):
                    values = sums[span(saved + row * f.width + at, lanes)]
                    if q.gate:
                        values = epilogue.gate(
                            q.gate, values, sums[span(saved + row * f.width + f.columns + at, lanes)]
                        )
                    epilogue.store(values, start + at * q.out.channel, channel + at)
        return
    with loop(p, columns, "column") as column:
        for at, lanes in sweep(p, rows, 4):
            values = sums[span(saved + at * f.width + column, lanes, f.width)]
            epilogue.store(values, corner + column * q.out.channel + at, channel + column, along_channels=False)


FAMILY = Family("cpu_gemm", 2, PRODUCTS, KNOBS, planner, _emit, packing_knobs=("register_n", "tile_k"))
