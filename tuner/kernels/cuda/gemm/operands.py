"""Any matmul or convolution as a product of two operands, each indexed by a row and by k.

A convolution's image is such an operand without being copied: its rows are output pixels, and k runs over filter taps
and channels. The second operand's rows are always what is contiguous in the output, so with NCHW the image comes
second.
"""

import math
from typing import Any, Literal, NamedTuple

from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.program import Expr, Program, every, within
from tuner.ops.conv2d import Conv2d
from tuner.ops.matmul import Matmul
from warmtune._runtime.dtypes import size_in_bytes


class Operand(NamedTuple):
    tensor: Literal["a", "b"]
    source: Literal["matrix", "NHWC", "NCHW"]
    k_major: bool
    """Whether neighbours in memory differ in k, rather than in row."""
    vector: int
    """How many of those neighbours one aligned load can take."""


def is_pointwise(conv: Conv2d) -> bool:
    return conv.kernel == (1, 1) and conv.stride == (1, 1) and not any(conv.padding)


def lowered_duplication(workload: Matmul | Conv2d) -> float:
    """How often each input is loaded when every filter tap loads its own."""
    return max(1.0, math.prod(workload.kernel) / math.prod(workload.stride)) if isinstance(workload, Conv2d) else 1.0


def describe_operands(workload: Matmul | Conv2d) -> tuple[Operand, Operand, dict[str, int]]:
    """Both operands, and the sizes that `Addresses` and the output's tiling read."""
    batch, m, n, k = workload.gemm
    widest = 16 // size_in_bytes(workload.dtype)

    def matrix(tensor: Literal["a", "b"], rows: int, k_major: bool) -> tuple[Operand, dict[str, int]]:
        pitch = k if k_major else rows
        sizes = {f"{tensor}_pitch": pitch, f"{tensor}_batch_stride": rows * k}
        return Operand(tensor, "matrix", k_major, math.gcd(pitch, widest)), sizes

    sizes = {"batch": batch, "m": m, "n": n, "k": k, "out_batch_stride": m * n, "out_pitch": n}
    if isinstance(workload, Matmul):
        (a, a_sizes), (b, b_sizes) = matrix("a", m, not workload.transpose_a), matrix("b", n, workload.transpose_b)
        return a, b, sizes | a_sizes | b_sizes
    conv, depth = workload, workload.in_channels // batch
    weights, weight_sizes = matrix("b", n, True)
    if conv.layout == "NCHW":
        plane = conv.out_height * conv.out_width
        image = Operand("a", "NCHW", False, math.gcd(plane, widest) if is_pointwise(conv) else 1)
        sizes |= {"m": n, "n": m, "out_batch_stride": n * plane, "out_pitch": plane}
        return weights, image, sizes | weight_sizes | _image_sizes(conv)
    sizes |= {"out_batch_stride": n, "out_pitch": conv.out_channels}
    image = Operand("a", "matrix" if is_pointwise(conv) and batch == 1 else "NHWC", True, math.gcd(depth, widest))
    image_sizes = matrix("a", m, True)[1] if image.source == "matrix" else _image_sizes(conv)
    return image, weights, sizes | image_sizes | weight_sizes


def _image_sizes(conv: Conv2d) -> dict[str, int]:
    return {
        "height": conv.height,
        "width": conv.width,
        "channels": conv.in_channels,
        "group_channels": conv.in_channels // conv.groups,
        "out_height": conv.out_height,
        "out_width": conv.out_width,
        **window_sizes(conv),
    }


def window_sizes(conv: Conv2d) -> dict[str, int]:
    pairs = {"kernel": conv.kernel, "stride": conv.stride, "pad": conv.padding, "dilation": conv.dilation}
    return {f"{name}_{axis}": pair[index] for name, pair in pairs.items() for index, axis in enumerate("hw")}


class Addresses:
    """An element's index is the sum of a part from its row and a part from k, so each is worked out once.

    A part is an offset and, in an image, a vertical and a horizontal position. Create this outside the launch.
    """

    def __init__(self, p: Program, operand: Operand, s: Any) -> None:
        self._operand, self._s = operand, s
        self.tensor = p.tensor(operand.tensor)
        if operand.source != "matrix":
            self._by = {
                name: Divisor(p, getattr(s, name))
                for name in ("out_width", "out_height", "kernel_w", "kernel_h", "group_channels")
            }

    def of_row(self, batch: Expr, row: Expr) -> tuple[Expr, ...]:
        s, operand = self._s, self._operand
        if operand.source == "matrix":
            pitch, stride = getattr(s, f"{operand.tensor}_pitch"), getattr(s, f"{operand.tensor}_batch_stride")
            return (batch * stride + (row * pitch if operand.k_major else row),)
        line, x = self._by["out_width"].divmod(row)
        image, y = self._by["out_height"].divmod(line)
        return self._part(image, batch * s.group_channels, y * s.stride_h - s.pad_h, x * s.stride_w - s.pad_w)

    def of_k(self, k: Expr) -> tuple[Expr, ...]:
        s, operand = self._s, self._operand
        if operand.source == "matrix":
            return (k if operand.k_major else k * getattr(s, f"{operand.tensor}_pitch"),)
        if operand.source == "NHWC":
            tap, channel = self._by["group_channels"].divmod(k)
            y, x = self._by["kernel_w"].divmod(tap)
        else:
            line, x = self._by["kernel_w"].divmod(k)
            channel, y = self._by["kernel_h"].divmod(line)
        return self._part(0, channel, y * s.dilation_h, x * s.dilation_w)

    def _part(self, image: Expr, channel: Expr, y: Expr, x: Expr) -> tuple[Expr, ...]:
        s = self._s
        if self._operand.source == "NHWC":
            return ((image * s.height + y) * s.width + x) * s.channels + channel, y, x
        return ((image * s.channels + channel) * s.height + y) * s.width + x, y, x

    def element(self, row_part: list[Expr], k_part: list[Expr]) -> tuple[Expr, Expr]:
        """The index, and whether the element is in the tensor rather than in its padding."""
        index, *position = (a + b for a, b in zip(row_part, k_part, strict=True))
        if not position:
            return index, True
        return index, every(within(position[0], self._s.height), within(position[1], self._s.width))
