"""Matmul and convolution as one strided convolution: a matmul is a 1×1 filter over one row of pixels, in groups."""

import math
from typing import NamedTuple

from tuner.kernels.program import Expr
from tuner.ops.conv2d import Conv2d
from tuner.ops.matmul import Matmul


class Strides(NamedTuple):
    """A tensor's strides, in elements. For weights, `image` steps from one output channel to the next."""

    group: int
    image: int
    y: int
    x: int
    channel: int


class Axis(NamedTuple):
    """The height or the width of an input, and the steps in it from output to output and from tap to tap."""

    extent: int
    stride: int
    dilation: int


class Problem(NamedTuple):
    dtype: str
    epilogue: tuple[str, ...]
    constant_weights: bool
    groups: int
    images: int
    size: tuple[int, int]
    out_size: tuple[int, int]
    channels: int
    n: int
    """The channels of one group: going in, and coming out."""
    a: Strides
    b: Strides
    out: Strides
    bias_stride: int = 0
    """The step in the bias from one group to the next."""
    kernel: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)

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
        """The padded image, or each output's taps side by side if that is shorter, as it is with wide gaps."""
        padded, taps = self.padded(axis), self.kernel[axis]
        return Axis(self.out_size[axis] * taps, taps, 1) if self.out_size[axis] * taps < padded.extent else padded

    @property
    def staged_size(self) -> tuple[int, int]:
        return self.staged(0).extent, self.staged(1).extent


def problem_of(w: Matmul | Conv2d) -> Problem:
    if isinstance(w, Matmul):
        a = Strides(w.m * w.k, 0, 0, *((1, w.m) if w.transpose_a else (w.k, 1)))
        b = Strides(w.n * w.k, w.k, 0, 0, 1) if w.transpose_b else Strides(w.n * w.k, 1, 0, 0, w.n)
        out = Strides(w.m * w.n, w.m * w.n, 0, w.n, 1)
        return Problem(w.dtype, w.epilogue, w.constant_weights, w.batch, 1, (1, w.m), (1, w.m), w.k, w.n, a, b, out)

    def strides(channels: int, height: int, width: int) -> Strides:
        channels_first = w.layout == "NCHW" and height * width > 1  # one pixel lies the same in both layouts
        inner = (width, 1, height * width) if channels_first else (width * channels, channels, 1)
        return Strides(channels // w.groups * inner[2], channels * height * width, *inner)

    channels, n = w.in_channels // w.groups, w.out_channels // w.groups
    size, out_size = (w.height, w.width), (w.out_height, w.out_width)
    a, out = strides(w.in_channels, *size), strides(w.out_channels, *out_size)
    b = strides(channels, *w.kernel)._replace(group=n * w.gemm.k)
    window = (w.kernel, w.stride, w.dilation, w.padding)
    return Problem(
        w.dtype, w.epilogue, w.constant_weights, w.groups, w.batch, size, out_size, channels, n, a, b, out, n, *window
    )
