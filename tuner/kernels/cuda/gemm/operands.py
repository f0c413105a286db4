"""Any matmul or convolution as a product of two operands, each indexed by a row and by k.

A convolution's image is such an operand without being copied: its rows are output pixels, and k runs over filter taps
and channels. The second operand's rows are always what is contiguous in the output, so with channels first the image
comes second. Each phase of a transposed convolution is one matrix of the batch.
"""

import math
from typing import Any, Literal, NamedTuple

from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.encodings import Encoding
from tuner.kernels.program import Expr, Program, every, maximum, within
from tuner.kernels.windows import Phase, axes_of, flatten, read_axes, window_sizes
from tuner.ops.lib.convolution import Convolution
from tuner.ops.lib.product import Product
from tuner.ops.lib.symbolic import gcd
from tuner.ops.lib.transposed import TransposedConvolution
from tuner.ops.matmul import Matmul
from warmtune._runtime.dtypes import size_in_bytes


class Operand(NamedTuple):
    tensor: Literal["a", "b"]
    source: Literal["matrix", "image", "filters"]
    """`filters` are the weights of a transposed convolution, of which a phase takes only some taps."""
    k_major: bool
    """Whether neighbours in memory differ in k, rather than in row."""
    vector: int
    """How many of those neighbours one aligned load can take."""
    rank: int = 0
    channels_last: bool = False
    encoding: Encoding | None = None
    """A quantised operand is decoded while it is loaded."""


def is_pointwise(conv: Convolution) -> bool:
    plain = max(*conv.kernel, *conv.stride) == 1 and not any(conv.padding)
    return plain and not isinstance(conv, TransposedConvolution)


def lowered_duplication(workload: Product) -> float:
    """How often each input is loaded when every filter tap loads its own."""
    if not isinstance(workload, Convolution):
        return 1.0
    return max(1.0, math.prod(workload.kernel) / math.prod(axis.stride for axis in axes_of(workload)))


def describe_operands(workload: Product) -> tuple[Operand, Operand, dict[str, int]]:
    """Both operands, and the sizes that `Addresses` and the output's tiling read."""
    batch, m, n, k = workload.gemm
    widest = 16 // size_in_bytes(workload.dtype)

    def matrix(tensor: Literal["a", "b"], rows: int, k_major: bool) -> tuple[Operand, dict[str, int]]:
        pitch = k if k_major else rows
        sizes = {f"{tensor}_pitch": pitch, f"{tensor}_batch_stride": rows * k}
        return Operand(tensor, "matrix", k_major, gcd(pitch, widest)), sizes

    sizes = {"batch": batch, "m": m, "n": n, "k": k, "out_batch_stride": m * n, "out_pitch": n}
    if isinstance(workload, Matmul):
        (a, a_sizes), (b, b_sizes) = matrix("a", m, not workload.transpose_a), matrix("b", n, workload.transpose_b)
        return a, b, sizes | a_sizes | b_sizes
    assert isinstance(workload, Convolution)
    conv, depth = workload, workload.in_channels // workload.groups
    image_sizes = {"channels": conv.in_channels, "group_channels": depth, **window_sizes(conv)}
    weights, weight_sizes = matrix("b", n, True)
    if isinstance(conv, TransposedConvolution):
        vector = math.gcd(n, widest) if conv.channels_last else 1
        weights, weight_sizes = Operand("b", "filters", False, vector, conv.rank, conv.channels_last), {"filters": n}
    if not conv.channels_last:
        plane = math.prod(conv.out_size)
        image = Operand("a", "image", False, math.gcd(plane, widest) if is_pointwise(conv) else 1, conv.rank)
        sizes |= {"m": n, "n": m, "out_batch_stride": n * plane, "out_pitch": plane}
        return weights, image, sizes | weight_sizes | image_sizes
    sizes |= {"out_batch_stride": n, "out_pitch": conv.out_channels}
    image = Operand("a", "image", True, math.gcd(depth, widest), conv.rank, channels_last=True)
    if is_pointwise(conv) and batch == 1:
        image, image_sizes = matrix("a", m, True)
    return image, weights, sizes | image_sizes | weight_sizes


class Addresses:
    """An element's index is the sum of a part from its row and a part from k, so each is worked out once.

    A part is an offset and, in an image, a position along each axis. Create this outside the launch.
    """

    def __init__(self, p: Program, operand: Operand, s: Any, name: str) -> None:
        """`name` is the input to read. A gated product has two in the place of `b`."""
        self._p, self._operand, self._s = p, operand, s
        self.tensor = p.tensor(name)
        self.held_dtype = self.tensor.dtype
        """The type of what `read` gives."""
        self.width = 1 + operand.rank if operand.source == "image" else 1
        """How many numbers a part has."""
        self._phase: Phase | None = None
        if operand.source != "matrix":
            self._axes = read_axes(s, operand.rank)
            self._by_outputs = [Divisor(p, axis.outputs) for axis in reversed(self._axes)]
            self._by_kernel = [Divisor(p, axis.kernel) for axis in reversed(self._axes)]
            self._by_channels = Divisor(p, s.group_channels)

    def enter(self, phase: Phase) -> None:
        """A block of a transposed convolution calls this first."""
        self._phase, self._axes = phase, phase.axes

    def pixel(self, row: Expr) -> tuple[Expr, list[Expr]]:
        """The image and the place in it of one row's output."""
        return _unravel(row, self._by_outputs)

    def of_row(self, batch: Expr, row: Expr) -> tuple[Expr, ...]:
        s, operand = self._s, self._operand
        if operand.source == "matrix":
            pitch, stride = getattr(s, f"{operand.tensor}_pitch"), getattr(s, f"{operand.tensor}_batch_stride")
            return (batch * stride + (row * pitch if operand.k_major else row),)
        if operand.source == "filters":
            return (self._in_filters(batch * s.group_channels, row, 0),)
        image, place = self.pixel(row)
        corner = [at * axis.stride - axis.pad for at, axis in zip(place, self._axes, strict=True)]
        return self._in_image(image, batch * s.group_channels, corner)

    def of_k(self, k: Expr) -> tuple[Expr, ...]:
        s, operand = self._s, self._operand
        if operand.source == "matrix":
            return (k if operand.k_major else k * getattr(s, f"{operand.tensor}_pitch"),)
        channel, taps = self._term(k)
        if self._phase and operand.source == "filters":
            return (self._in_filters(channel, 0, self._phase.filter_tap(taps)),)
        return self._in_image(0, channel, [tap * axis.dilation for tap, axis in zip(taps, self._axes, strict=True)])

    def _term(self, k: Expr) -> tuple[Expr, list[Expr]]:
        """The channel and the tap of a term of the sum. Forward convolutions take them in the order of the weights."""
        if not (self._operand.channels_last or self._phase):
            return _unravel(k, self._by_kernel)
        tap, channel = self._by_channels.divmod(k)
        if self._phase and self._operand.rank == 2:  # each phase has its own width, which may be 0
            return channel, list(self._p.divmod(tap, maximum(self._axes[1].kernel, 1)))
        outermost, inner = _unravel(tap, self._by_kernel[:-1])
        return channel, [outermost, *inner]

    def _in_image(self, image: Expr, channel: Expr, place: list[Expr]) -> tuple[Expr, ...]:
        s, extents = self._s, [axis.size for axis in self._axes]
        if self._operand.channels_last:
            return flatten(image, place, extents) * s.channels + channel, *place
        return flatten(image * s.channels + channel, place, extents), *place

    def _in_filters(self, channel: Expr, out_channel: Expr, tap: Expr) -> Expr:
        assert self._phase
        taps, filters = math.prod(axis.filter for axis in self._phase.interleavings), self._s.filters
        if self._operand.channels_last:
            return (channel * taps + tap) * filters + out_channel
        return (channel * filters + out_channel) * taps + tap

    def element(self, row_part: list[Expr], k_part: list[Expr]) -> tuple[Expr, Expr]:
        """The index, and whether the element is in the tensor rather than in its padding."""
        index, *place = (a + b for a, b in zip(row_part, k_part, strict=True))
        if not place:
            return index, True
        return index, every(*(within(at, axis.size) for at, axis in zip(place, self._axes, strict=True)))

    def read(self, index: Expr) -> Expr:
        return self.tensor[index]


def _unravel(value: Expr, divisors: list[Divisor]) -> tuple[Expr, list[Expr]]:
    """What is left of a value after dividing by each extent, innermost first, and the remainders, outermost first."""
    remainders = []
    for divisor in divisors:
        value, remainder = divisor.divmod(value)
        remainders.append(remainder)
    return value, remainders[::-1]
