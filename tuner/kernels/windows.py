"""How a convolution's filter moves over its input, as sizes for a plan and as expressions for a kernel.

A transposed convolution is described by its phases. A phase is the outputs that are a whole number of strides apart,
and is an ordinary convolution at stride 1 with some of the taps, so no inserted zero is ever multiplied.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.program import Expr, Program, every, select
from tuner.ops.lib.convolution import Convolution
from tuner.ops.lib.transposed import TransposedConvolution

_EXTENTS = {"d": "slices", "h": "height", "w": "width"}


class Axis(NamedTuple):
    """Under tap `t`, output `i` reads input `i * stride - pad + t * dilation`."""

    size: Expr
    outputs: Expr
    kernel: Expr = 1
    stride: Expr = 1
    pad: Expr = 0
    dilation: Expr = 1

    @property
    def halo(self) -> Expr:
        """How many inputs a window covers after its first."""
        return (self.kernel - 1) * self.dilation


class Interleaving(NamedTuple):
    """How the phases of a transposed convolution share one axis of its output and of its filter."""

    whole: Expr = 1
    """The outputs of all phases."""
    filter: Expr = 1
    """The taps of all phases."""
    spacing: Expr = 1
    """The convolution's stride."""
    phases: Expr = 1
    rotation: Expr = 0
    """The first output of the phase that is numbered 0. That phase has the filter's first tap, and so the most taps."""
    common: Expr = 1
    """The greatest common divisor of the stride and the dilation. Only one phase in so many has any taps."""
    tap_step: Expr = 1
    inverse: Expr = 0
    """The inverse of a phase's dilation, modulo `tap_step`."""


def axes_of(conv: Convolution, rank: int = 0) -> list[Axis]:
    """The axes, after as many of length 1 as make up `rank`. A transposed convolution gives its largest phase's."""
    if isinstance(conv, TransposedConvolution):
        gaps = (gap // math.gcd(gap, stride) for gap, stride in zip(conv.dilation, conv.stride, strict=True))
        axes = map(Axis, conv.size, conv.phase_size, conv.taps, (1,) * conv.rank, conv.padding, gaps)
    else:
        axes = map(Axis, conv.size, conv.out_size, conv.kernel, conv.stride, conv.padding, conv.dilation)
    return [*(Axis(1, 1),) * (rank - conv.rank), *axes]


def interleavings_of(conv: TransposedConvolution, rank: int = 0) -> list[Interleaving]:
    found = [Interleaving()] * (rank - conv.rank)
    for axis, (stride, step) in enumerate(zip(conv.stride, conv.tap_step, strict=True)):
        common, phases = stride // step, conv.phases[axis]
        rotation, inverse = -conv.padding[axis] % stride % phases, pow(conv.dilation[axis] // common, -1, step)
        found.append(
            Interleaving(conv.out_size[axis], conv.kernel[axis], stride, phases, rotation, common, step, inverse)
        )
    return found


def tap_counts(conv: Convolution) -> set[int]:
    """How many taps a window may have. Only the phases of a transposed convolution differ."""
    counts = {math.prod(conv.kernel)}
    if isinstance(conv, TransposedConvolution):
        counts = {1}
        for axis in interleavings_of(conv):
            along = {axis.filter // axis.tap_step, -(-axis.filter // axis.tap_step), *(0,) * (axis.common > 1)}
            counts = {count * taps for count in counts for taps in along}
    return counts


def _names(rank: int) -> list[tuple[str, ...]]:
    """The runtime parameters that hold each axis."""
    return [
        (extent, f"out_{extent}", *(f"{field}_{letter}" for field in Axis._fields[2:]))
        for letter, extent in list(_EXTENTS.items())[-rank:]
    ]


def _interleaving_names(rank: int) -> list[tuple[str, ...]]:
    return [tuple(f"{field}_{letter}" for field in Interleaving._fields) for letter in list(_EXTENTS)[-rank:]]


def window_sizes(conv: Convolution, rank: int = 0) -> dict[str, int]:
    """The runtime parameters that `read_axes` and `Phases` read."""
    rank = rank or conv.rank
    named: list[tuple[Any, Any]] = list(zip(_names(rank), axes_of(conv, rank), strict=True))
    if isinstance(conv, TransposedConvolution):
        named += zip(_interleaving_names(rank), interleavings_of(conv, rank), strict=True)
    return {name: value for names, values in named for name, value in zip(names, values, strict=True)}


def read_axes(s: Any, rank: int) -> list[Axis]:
    return [Axis(*(getattr(s, name) for name in names)) for names in _names(rank)]


def read_interleavings(s: Any, rank: int) -> list[Interleaving]:
    return [Interleaving(*(getattr(s, name) for name in names)) for names in _interleaving_names(rank)]


def flatten(lead: Expr, coordinates: Sequence[Expr], extents: Sequence[Expr]) -> Expr:
    """The row-major position of the coordinates, in the `lead`th block of these extents."""
    for coordinate, extent in zip(coordinates, extents, strict=True):
        lead = lead * extent + coordinate
    return lead


class Phase(NamedTuple):
    """One phase of a transposed convolution, as an ordinary convolution."""

    axes: list[Axis]
    interleavings: list[Interleaving]
    first_output: list[Expr]
    last_tap: list[Expr]
    """The tap of the whole filter that is the phase's first. The phase takes its taps backwards."""

    @property
    def taps(self) -> Expr:
        return math.prod(axis.kernel for axis in self.axes)

    def filter_tap(self, taps: Sequence[Expr]) -> Expr:
        """The position in the whole filter of one of the phase's taps."""
        axes = zip(self.last_tap, taps, self.interleavings, strict=True)
        places = [last - tap * axis.tap_step for last, tap, axis in axes]
        return flatten(0, places, [axis.filter for axis in self.interleavings])

    def output(self, image: Expr, place: Sequence[Expr]) -> tuple[Expr, Expr]:
        """Whether one of the phase's outputs exists, and its position among the pixels of the whole output."""
        axes = zip(self.first_output, place, self.interleavings, strict=True)
        pixel, extents = [first + at * axis.spacing for first, at, axis in axes], self.whole_size
        exists = every(*(at < extent for at, extent in zip(pixel, extents, strict=True)))
        return exists, flatten(image, pixel, extents)

    @property
    def whole_size(self) -> list[Expr]:
        return [axis.whole for axis in self.interleavings]


class Phases:
    """Finds a phase from its number. Create it outside the launch."""

    def __init__(self, p: Program, axes: Sequence[Axis], interleavings: Sequence[Interleaving]) -> None:
        self._p, self._axes, self.interleavings = p, axes, list(interleavings)
        self.count = math.prod(axis.phases for axis in interleavings)
        self.filter_taps = math.prod(axis.filter for axis in interleavings)
        self._divisors = [
            [Divisor(p, size) for size in (axis.phases, axis.common, axis.tap_step)] for axis in interleavings
        ]

    def split(self, number: Expr) -> tuple[Expr, Phase]:
        """The number over the count of phases, and the phase that the remainder names."""
        found = []
        for axis in reversed(range(len(self._axes))):
            number, index = self._divisors[axis][0].divmod(self._p.opaque(number))
            found.append(self._along(axis, index))
        axes, first_output, last_tap = map(list, zip(*reversed(found), strict=True))
        return self._p.opaque(number), Phase(axes, self.interleavings, first_output, last_tap)

    def _along(self, which: int, index: Expr) -> tuple[Axis, Expr, Expr]:
        """The taps of the phase are those for which `first + pad - tap * dilation` is a multiple of the stride."""
        p, axis, whole = self._p, self._axes[which], self.interleavings[which]
        by_phases, by_common, by_step = self._divisors[which]
        first = p.opaque(by_phases.divmod(p.opaque(index) + whole.rotation)[1], "first_output")
        reach, stray = by_common.divmod(first + axis.pad)
        inputs_back, remainder = by_step.divmod(p.opaque(reach))
        first_tap = p.opaque(by_step.divmod(p.opaque(remainder) * whole.inverse)[1], "first_tap")
        if isinstance(whole.filter, int) and whole.filter % whole.tap_step == 0:
            taps = axis.kernel
        else:
            taps, _ = by_step.divmod(whole.filter - first_tap + whole.tap_step - 1, "taps")
        last_tap = p.opaque(first_tap + (taps - 1) * whole.tap_step, "last_tap")
        pad = by_step.divmod(first_tap * axis.dilation)[0] + (taps - 1) * axis.dilation - inputs_back
        taps = p.opaque(select(stray < 1, taps, 0), "taps")
        return axis._replace(kernel=taps, pad=p.opaque(pad, "pad")), first, last_tap
