"""Matmul and convolution as one strided convolution: a matmul is a 1×1 filter over one row of pixels, in groups."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tuner.kernels.family import ceil_div
from tuner.kernels.program import Expr
from tuner.kernels.windows import Interleaving, axes_of, interleavings_of
from tuner.ops.gated_matmul import GatedMatmul, split_gate
from tuner.ops.lib.convolution import Convolution
from tuner.ops.lib.product import Product
from tuner.ops.lib.transposed import TransposedConvolution
from tuner.ops.matmul import Matmul


class Strides(NamedTuple):
    """A tensor's strides, in elements. For weights, `image` steps from one output channel to the next."""

    group: int
    image: int
    axes: tuple[int, ...]
    channel: int

    @property
    def y(self) -> int:
        return self.axes[-2]

    @property
    def x(self) -> int:
        return self.axes[-1]

    def moved(self, start: Expr, place: Sequence[Expr]) -> Expr:
        """The index that is so many pixels along each axis from `start`."""
        return sum((at * stride for at, stride in zip(place, self.axes, strict=True)), start)


class Axis(NamedTuple):
    """One axis of an input, and the steps in it from output to output and from tap to tap."""

    extent: int
    stride: int
    dilation: int


class Problem(NamedTuple):
    """It has two axes or three. For a transposed convolution, `out_size` and `dilation` are those of one phase."""

    dtype: str
    epilogue: tuple[str, ...]
    constant_weights: bool
    groups: int
    images: int
    size: tuple[int, ...]
    out_size: tuple[int, ...]
    channels: int
    n: int
    """The channels of one group: going in, and coming out."""
    a: Strides
    b: Strides
    out: Strides
    bias_stride: int = 0
    """The step in the bias from one group to the next."""
    kernel: tuple[int, ...] = (1, 1)
    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0, 0, 0)
    gate: str | None = None
    """The activation of a gated product."""
    interleavings: tuple[Interleaving, ...] = ()
    """Only a transposed convolution has them."""
    skips_gaps: tuple[bool, ...] = (False, False)
    """Along each axis, whether a staged copy has each output's taps side by side. With wide gaps, that is shorter."""

    @property
    def products(self) -> int:
        """How many sums make one output."""
        return 2 if self.gate else 1

    @property
    def phases(self) -> int:
        return math.prod(axis.phases for axis in self.interleavings)

    @property
    def phase_kernel(self) -> tuple[int, ...]:
        """The most taps that add to one output."""
        return tuple(ceil_div(axis.filter, axis.tap_step) for axis in self.interleavings) or self.kernel

    @property
    def pixels(self) -> int:
        """The pixels of one output image."""
        return math.prod(self.out_size)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def k(self) -> int:
        return self.taps * self.channels

    def seen(self, axis: int, outputs: Expr) -> Expr:
        """The inputs that a run of outputs sees."""
        return (outputs - 1) * self.stride[axis] + (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def padded(self, axis: int) -> Axis:
        """The part of the padded image that the outputs span."""
        return Axis(self.seen(axis, self.out_size[axis]), self.stride[axis], self.dilation[axis])

    def staged(self, axis: int) -> Axis:
        """The padded image, or each output's taps side by side.

        A transposed convolution's image gains only a last line of zeros, which stands for everything outside it.
        """
        if self.interleavings:
            return Axis(self.size[axis] + 1, 1, self.dilation[axis])
        taps = self.kernel[axis]
        return Axis(self.out_size[axis] * taps, taps, 1) if self.skips_gaps[axis] else self.padded(axis)

    @property
    def staged_size(self) -> tuple[int, ...]:
        return tuple(self.staged(axis).extent for axis in range(len(self.size)))


def is_too_thin_to_pack(q: Problem) -> bool:
    """Whether a matmul is a few very long sums, whose copies in whole vectors would dwarf its tensors."""
    return bool(q.channels >= 2**22 and q.n <= 8 and q.pixels <= 8)


def problem_of(workload: Product | GatedMatmul) -> Problem:
    w, gate = split_gate(workload)
    if isinstance(w, Convolution):
        return _convolution(w)
    assert isinstance(w, Matmul)
    a = Strides(w.m * w.k, 0, (0, 1), w.m) if w.transpose_a else Strides(w.m * w.k, 0, (0, w.k), 1)
    b = Strides(w.n * w.k, w.k, (0, 0), 1) if w.transpose_b else Strides(w.n * w.k, 1, (0, 0), w.n)
    out, row = Strides(w.m * w.n, w.m * w.n, (0, w.n), 1), (1, w.m)
    return Problem(w.dtype, w.epilogue, w.constant_weights, w.batch, 1, row, row, w.k, w.n, a, b, out, gate=gate)


def _convolution(w: Convolution) -> Problem:
    rank = max(w.rank, 2)

    def strides(channels: int, size: tuple[int, ...]) -> Strides:
        size, pixels = (1,) * (rank - w.rank) + size, math.prod(size)
        channels_first = not w.channels_last and pixels > 1  # one pixel lies the same in both layouts
        pixel, channel = (1, pixels) if channels_first else (channels, 1)
        axes = tuple(math.prod(size[axis + 1 :]) * pixel for axis in range(rank))
        return Strides(channels // w.groups * channel, channels * pixels, axes, channel)

    channels, n = w.in_channels // w.groups, w.out_channels // w.groups
    a, out = strides(w.in_channels, w.size), strides(w.out_channels, w.out_size)
    b = strides(w.weight_channels[1], w.kernel)._replace(group=n * channels * math.prod(w.kernel))
    size, out_size, kernel, stride, padding, dilation = zip(*axes_of(w, rank), strict=True)
    window = (kernel, stride, dilation, padding + w.padding[w.rank :])
    q = Problem(
        w.dtype, w.epilogue, w.constant_weights, w.groups, w.batch, size, out_size, channels, n, a, b, out, n, *window
    )
    if not isinstance(w, TransposedConvolution):
        return q._replace(skips_gaps=tuple(out_size[i] * kernel[i] < q.padded(i).extent for i in range(rank)))
    interleavings = tuple(interleavings_of(w, rank))
    b, kernel = b._replace(image=b.channel, channel=b.image), tuple(axis.filter for axis in interleavings)
    return q._replace(b=b, kernel=kernel, interleavings=interleavings)
