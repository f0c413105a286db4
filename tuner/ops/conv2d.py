"""The `conv2d` operator."""

import math
import random
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import ValidationInfo, field_validator

from tuner.arrays import Array
from tuner.ops.lib.draws import random_size
from tuner.ops.lib.fields import Pair, Sides, Size, UpperCase, shortest_spelling
from tuner.ops.lib.product import Access, Gemm, Operands, Product, has_formula, random_options
from tuner.ops.lib.sampling import Block, Sampler
from warmtune._runtime.dtypes import size_in_bytes


class Conv2d(Product):
    """A forward 2-D cross-correlation. `a` is the data and `b` the weights."""

    op: Literal["conv2d"]
    batch: Size = 1
    height: Size
    width: Size
    in_channels: Size
    out_channels: Size
    stride: Pair = (1, 1)
    padding: Sides = (0, 0, 0, 0)
    dilation: Pair = (1, 1)
    kernel: Pair
    groups: Size = 1
    layout: Annotated[Literal["NCHW", "NHWC"], UpperCase] = "NCHW"

    examples = ({"op": "conv2d", "height": 56, "width": 56, "in_channels": 64, "out_channels": 64, "kernel": [3, 3]},)

    @field_validator("groups")
    @classmethod
    def _check_groups(cls, groups: int, info: ValidationInfo) -> int:
        for name in ("in_channels", "out_channels"):
            if info.data.get(name, groups) % groups:
                raise ValueError(f"{groups} does not divide {name} ({info.data[name]})")
        return groups

    @field_validator("kernel")
    @classmethod
    def _check_kernel(cls, kernel: tuple[int, int], info: ValidationInfo) -> tuple[int, int]:
        for axis, name in enumerate(("height", "width")):
            if {name, "padding", "dilation"} <= info.data.keys():
                span = (kernel[axis] - 1) * info.data["dilation"][axis] + 1
                padded = info.data[name] + sum(info.data["padding"][axis::2])
                if span > padded:
                    raise ValueError(f"the filter spans {span}, more than the padded {name} of {padded}")
        return kernel

    @property
    def span(self) -> tuple[int, int]:
        """The height and width of input that one output sees."""
        return (self.kernel[0] - 1) * self.dilation[0] + 1, (self.kernel[1] - 1) * self.dilation[1] + 1

    @property
    def out_height(self) -> int:
        return (self.height + self.padding[0] + self.padding[2] - self.span[0]) // self.stride[0] + 1

    @property
    def out_width(self) -> int:
        return (self.width + self.padding[1] + self.padding[3] - self.span[1]) // self.stride[1] + 1

    @property
    def moved_bytes(self) -> int:
        """A stride longer than the filter skips inputs, which need not be read."""
        rows = min(self.height, self.out_height * self.kernel[0])
        columns = min(self.width, self.out_width * self.kernel[1])
        skipped = self.batch * self.in_channels * (self.height * self.width - rows * columns)
        return self.nbytes - size_in_bytes(self.dtype, skipped)

    @property
    def gemm(self) -> Gemm:
        pixels = self.batch * self.out_height * self.out_width
        taps = self.kernel[0] * self.kernel[1]
        return Gemm(self.groups, pixels, self.out_channels // self.groups, taps * self.in_channels // self.groups)

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        def arrange(lead: int, channels: int, height: int, width: int) -> tuple[int, ...]:
            return (lead, channels, height, width) if self.layout == "NCHW" else (lead, height, width, channels)

        return (
            arrange(self.batch, self.in_channels, self.height, self.width),
            arrange(self.out_channels, self.in_channels // self.groups, *self.kernel),
            arrange(self.batch, self.out_channels, self.out_height, self.out_width),
        )

    @property
    def channels(self) -> int:
        return self.out_channels

    @property
    def access(self) -> Access:
        (_, _, n, k), taps, channels_last = self.gemm, math.prod(self.kernel), self.layout == "NHWC"
        runs = (k // taps, n) if channels_last else (self.width, k)
        return Access(channels_last, True, runs, taps, math.prod(self.stride))

    @property
    def label(self) -> str:
        """The padding is shown unless it is the usual one, which centres the filter."""
        centring = tuple((side - 1) // 2 for side in self.span) * 2
        window = f"{self.kernel[0]}×{self.kernel[1]}"
        window += f"/{shortest_spelling(self.stride)}" if max(self.stride) > 1 else ""
        window += f" d{shortest_spelling(self.dilation)}" if max(self.dilation) > 1 else ""
        window += f" p{shortest_spelling(self.padding)}" if self.padding != centring else ""
        channels = f"{self.in_channels}→{self.out_channels}" + (f" g{self.groups}" if self.groups > 1 else "")
        image = f"{self.batch}×{self.height}×{self.width}"
        return " ".join(("conv2d", image, channels, window, self.layout, *self.options))

    @property
    def in_first_release(self) -> bool:
        return not has_formula(self.epilogue)

    def sample(self, sampler: Sampler) -> tuple[Array, Array, Array]:
        """The first and last pixels are two corners of an image, and this adds the other two."""
        groups, pixels, filters = super().sample(sampler)
        return groups, np.union1d(pixels, [self.out_width - 1, self.gemm.m - self.out_width]), filters

    def operands(self, a: Block, b: Block, matrices: Array, rows: Array, columns: Array) -> Operands:
        data, weights, out = map(self._strides, self.shapes)
        depth = self.in_channels // self.groups
        channel, tap_y, tap_x = np.unravel_index(np.arange(self.gemm.k), (depth, *self.kernel))
        image, out_y, out_x = np.unravel_index(rows, (self.batch, self.out_height, self.out_width))
        top, left = out_y * self.stride[0] - self.padding[0], out_x * self.stride[1] - self.padding[1]
        down, right = tap_y * self.dilation[0], tap_x * self.dilation[1]
        y, x = top[:, None] + down, left[:, None] + right
        starts = image * data[0] + matrices * depth * data[1] + top * data[2] + left * data[3]
        windows = a.runs(starts, channel * data[1] + down * data[2] + right * data[3])
        windows *= (y >= 0) & (y < self.height) & (x >= 0) & (x < self.width)
        channels = matrices * self.gemm.n + columns
        filters = b.runs(channels * weights[0], channel * weights[1] + tap_y * weights[2] + tap_x * weights[3])
        indices = (image * out[0] + out_y * out[2] + out_x * out[3])[:, None] + channels[:, None] * out[1]
        return Operands(windows, filters, indices, channels[:, None])

    def _strides(self, shape: tuple[int, ...]) -> list[int]:
        """The strides of the leading axis, the channel, the row and the column."""
        order = (0, 1, 2, 3) if self.layout == "NCHW" else (0, 3, 1, 2)
        return [math.prod(shape[axis + 1 :]) for axis in order]

    @classmethod
    def random(cls, rng: random.Random) -> Mapping[str, Any]:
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
        side = rng.choice((1, 1, 2, 3, 3, 3, 3, 5, 7, random_size(rng, 32)))
        kernel = (side, side) if rng.random() < 0.8 else (side, random_size(rng, 9))
        centring, uneven = [taps // 2 for taps in kernel], [rng.randrange(4) for _ in range(4)]
        return {
            "op": "conv2d",
            "batch": random_size(rng, 40),
            "height": 2 + random_size(rng, 70),
            "width": 2 + random_size(rng, 70),
            "in_channels": groups * depth,
            "out_channels": groups * filters,
            "groups": groups,
            "kernel": kernel,
            "stride": rng.choice((1, 1, 1, 1, 2, 2, (1, 2), (3, 1))),
            "padding": rng.choice((0, centring, centring, uneven)),
            "dilation": rng.choice((1, 1, 1, 1, 1, 1, 2, (1, 3))),
            "layout": rng.choice(("NHWC", "NHWC", "NCHW")),
            **random_options(rng),
        }


OPERATOR = Conv2d
