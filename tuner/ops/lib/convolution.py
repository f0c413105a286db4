"""What convolutions share, whatever their number of axes."""

import math
import random
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import ValidationInfo, field_validator

from tuner.arrays import Array
from tuner.ops.lib.draws import random_size
from tuner.ops.lib.fields import shortest_spelling
from tuner.ops.lib.product import Access, Gemm, Operands, Product
from tuner.ops.lib.sampling import Block, Sampler
from warmtune._runtime.dtypes import size_in_bytes


class Convolution(Product):
    """The base class of convolutions. `a` is the data and `b` the weights.

    `padding` holds the beginning of each axis, and then the end of each.
    """

    axes: ClassVar[tuple[str, ...]]
    """The fields that give the input's extents, outermost first."""

    if TYPE_CHECKING:  # Each operator declares its own fields, since stored digests depend on their order.
        batch: int
        in_channels: int
        out_channels: int
        stride: tuple[int, ...]
        padding: tuple[int, ...]
        dilation: tuple[int, ...]
        kernel: tuple[int, ...]
        groups: int
        layout: str

    @field_validator("groups", check_fields=False)
    @classmethod
    def _check_groups(cls, groups: int, info: ValidationInfo) -> int:
        for name in ("in_channels", "out_channels"):
            if info.data.get(name, groups) % groups:
                raise ValueError(f"{groups} does not divide {name} ({info.data[name]})")
        return groups

    @field_validator("kernel", check_fields=False)
    @classmethod
    def _check_kernel(cls, kernel: tuple[int, ...], info: ValidationInfo) -> tuple[int, ...]:
        for axis, name in enumerate(cls.axes):
            if {name, "padding", "dilation"} <= info.data.keys():
                span = (kernel[axis] - 1) * info.data["dilation"][axis] + 1
                cls._check_span(axis, span, sum(info.data["padding"][axis :: len(cls.axes)]), info.data)
        return kernel

    @classmethod
    def _check_span(cls, axis: int, span: int, padding: int, fields: dict[str, Any]) -> None:
        """Refuse a filter that leaves no output along an axis."""
        name = cls.axes[axis]
        if span > (padded := fields[name] + padding):
            raise ValueError(f"the filter spans {span}, more than the padded {name} of {padded}")

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def channels_last(self) -> bool:
        return self.layout.endswith("C")

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(getattr(self, name) for name in self.axes)

    @property
    def span(self) -> tuple[int, ...]:
        """The extent of the dilated filter along each axis."""
        return tuple((taps - 1) * gap + 1 for taps, gap in zip(self.kernel, self.dilation, strict=True))

    @property
    def total_padding(self) -> tuple[int, ...]:
        return tuple(sum(self.padding[axis :: self.rank]) for axis in range(self.rank))

    @property
    def out_size(self) -> tuple[int, ...]:
        axes = zip(self.size, self.total_padding, self.span, self.stride, strict=True)
        return tuple((size + padding - span) // stride + 1 for size, padding, span, stride in axes)

    @property
    def taps(self) -> tuple[int, ...]:
        """The most filter taps that add to one output, along each axis."""
        return self.kernel

    @property
    def moved_bytes(self) -> int:
        """A stride longer than the filter skips inputs, which need not be read."""
        read = (min(size, out * taps) for size, out, taps in zip(self.size, self.out_size, self.taps, strict=True))
        skipped = self.batch * self.in_channels * (math.prod(self.size) - math.prod(read))
        return self.nbytes - size_in_bytes(self.dtype, skipped)

    @property
    def gemm(self) -> Gemm:
        pixels, depth = self.batch * math.prod(self.out_size), self.in_channels // self.groups
        return Gemm(self.groups, pixels, self.out_channels // self.groups, math.prod(self.kernel) * depth)

    @property
    def weight_channels(self) -> tuple[int, int]:
        """The extents of the weights' leading axis and of their other axis of channels."""
        return self.out_channels, self.in_channels // self.groups

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        def arrange(lead: int, channels: int, size: tuple[int, ...]) -> tuple[int, ...]:
            return (lead, *size, channels) if self.channels_last else (lead, channels, *size)

        return (
            arrange(self.batch, self.in_channels, self.size),
            arrange(*self.weight_channels, self.kernel),
            arrange(self.batch, self.out_channels, self.out_size),
        )

    @property
    def channels(self) -> int:
        return self.out_channels

    @property
    def access(self) -> Access:
        (_, _, n, k), taps = self.gemm, math.prod(self.taps)
        runs = (k // taps, n) if self.channels_last else (self.size[-1], k)
        return Access(self.channels_last, True, runs, taps, math.prod(self.stride))

    @property
    def label(self) -> str:
        """The padding is shown unless it is the usual one, which centres the filter."""
        centring = tuple((side - 1) // 2 for side in self.span) * 2
        window = "×".join(map(str, self.kernel))
        window += f"/{shortest_spelling(self.stride, self.rank)}" if max(self.stride) > 1 else ""
        window += f" d{shortest_spelling(self.dilation, self.rank)}" if max(self.dilation) > 1 else ""
        window += f" p{shortest_spelling(self.padding, self.rank)}" if self.padding != centring else ""
        channels = f"{self.in_channels}→{self.out_channels}" + (f" g{self.groups}" if self.groups > 1 else "")
        image = "×".join(map(str, (self.batch, *self.size)))
        return " ".join((self.op, image, channels, window, *self._label_extras, self.layout, *self.options))

    @property
    def _label_extras(self) -> tuple[str, ...]:
        return ()

    def sample(self, sampler: Sampler) -> tuple[Array, Array, Array]:
        """The first and last pixels are two corners of an image. This adds the ends of their lines and planes."""
        groups, pixels, filters = super().sample(sampler)
        ends = np.cumprod(self.out_size[:0:-1], dtype=np.int64)
        return groups, np.union1d(pixels, [ends - 1, self.gemm.m - ends]), filters

    def operands(self, a: Block, b: Block, matrices: Array, rows: Array, columns: Array) -> Operands:
        data, weights, out = map(self._strides, self.shapes)
        depth = self.in_channels // self.groups
        channel, *taps = np.unravel_index(np.arange(self.gemm.k), (depth, *self.kernel))
        image, *pixel = np.unravel_index(rows, (self.batch, *self.out_size))
        corner = [pixel[axis] * self.stride[axis] - self.padding[axis] for axis in range(self.rank)]
        shifts = [tap * gap for tap, gap in zip(taps, self.dilation, strict=True)]
        windows = a.runs(offset(data, image, matrices * depth, *corner), offset(data, 0, channel, *shifts))
        for start, shift, size in zip(corner, shifts, self.size, strict=True):
            windows *= (start[:, None] + shift >= 0) & (start[:, None] + shift < size)
        channels = matrices * self.gemm.n + columns
        filters = b.runs(channels * weights[0], offset(weights, 0, channel, *taps))
        indices = offset(out, image, 0, *pixel)[:, None] + channels[:, None] * out[1]
        return Operands(windows, filters, indices, channels[:, None])

    def _strides(self, shape: tuple[int, ...]) -> list[int]:
        """The strides of the leading axis, of the channels, and of each spatial axis."""
        order = (0, self.rank + 1, *range(1, self.rank + 1)) if self.channels_last else range(self.rank + 2)
        return [math.prod(shape[axis + 1 :]) for axis in order]


def offset(strides: Sequence[int], *coordinates: Array | int) -> Array:
    """The index of elements in a flattened tensor."""
    return np.asarray(sum(stride * at for stride, at in zip(strides, coordinates, strict=True)))


def random_channels(rng: random.Random) -> dict[str, int]:
    """Random channels and groups, of each kind that has kernels of its own."""
    multiple = rng.choice((1, 2, 8, 16, 64))
    depth, filters, groups = random_size(rng, 256, multiple), random_size(rng, 256, multiple), 1
    match rng.choice(("dense", "dense", "dense", "stem", "depthwise", "depthwise", "narrow groups", "groups")):
        case "stem":
            depth = rng.choice((1, 3, 3, 4))
        case "depthwise":
            groups, depth, filters = depth, 1, rng.choice((1, 1, 1, 1, 2, 3))
        case "narrow groups":
            depth = filters = rng.choice((2, 4, 8, 16, 32))
            groups = random_size(rng, 64, rng.choice((1, 8)))
        case "groups":
            groups = rng.choice((2, 3))
    return {"in_channels": groups * depth, "out_channels": groups * filters, "groups": groups}


def random_window(rng: random.Random, rank: int, longest: int) -> dict[str, Any]:
    """A random kernel of up to `longest` taps a side, with its stride, padding and dilation."""

    def sides(*choices: int) -> int | list[int]:
        return rng.choice(choices) if rng.random() < 0.6 else [rng.choice(choices) for _ in range(rank)]

    kernel = [rng.choice((1, 2, 3, 3, 4, random_size(rng, longest))) for _ in range(rank)]
    centring, uneven = [(taps - 1) // 2 for taps in kernel], [rng.randrange(4) for _ in range(2 * rank)]
    return {
        "kernel": kernel,
        "stride": sides(1, 1, 1, 2, 2, 3),
        "padding": rng.choice((0, centring, centring, uneven)),
        "dilation": sides(1, 1, 1, 1, 1, 2, 3),
    }
