"""The `conv3d` operator."""

import random
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from tuner.ops.conv2d import Conv2d
from tuner.ops.lib.convolution import Convolution, random_channels, random_window
from tuner.ops.lib.draws import random_size
from tuner.ops.lib.fields import Faces, Size, Triple, UpperCase
from tuner.ops.lib.product import random_options


class Conv3d(Convolution):
    """A forward 3-D cross-correlation. `a` is the data and `b` the weights."""

    op: Literal["conv3d"]
    batch: Size = 1
    depth: Size
    height: Size
    width: Size
    in_channels: Size
    out_channels: Size
    stride: Triple = (1, 1, 1)
    padding: Faces = (0, 0, 0, 0, 0, 0)
    dilation: Triple = (1, 1, 1)
    kernel: Triple
    groups: Size = 1
    layout: Annotated[Literal["NCDHW", "NDHWC"], UpperCase] = "NCDHW"

    axes = ("depth", "height", "width")
    examples = (
        {"op": "conv3d", "depth": 8, "height": 28, "width": 28, "in_channels": 64, "out_channels": 64, "kernel": 3},
    )

    @property
    def slice_by_slice(self) -> Conv2d:
        """The convolution along the height and the width alone, with an image for each slice of the output."""
        window = self.kernel[1:], self.stride[1:], (*self.padding[1:3], *self.padding[4:]), self.dilation[1:]
        return Conv2d.like(self, self.batch * self.out_size[0], self.size[1:], *window)

    @property
    def lowered(self) -> Conv2d | None:
        """Video networks often filter only across space, or only across time. Either is a 2-D convolution."""
        kernel, stride, padding, gap = self.kernel, self.stride, self.padding, self.dilation
        idle = [kernel[axis] == stride[axis] == 1 and not self.total_padding[axis] for axis in range(3)]
        if idle[0] and (self.channels_last or self.depth == 1):
            return self.slice_by_slice
        if idle[1] and idle[2]:
            sides = (padding[0], 0, padding[3], 0)
            size = (self.depth, self.height * self.width)
            return Conv2d.like(self, self.batch, size, kernel[:2], stride[:2], sides, gap[:2])
        return None

    @classmethod
    def random(cls, rng: random.Random) -> Mapping[str, Any]:
        return {
            "op": "conv3d",
            "batch": random_size(rng, 4),
            "depth": 1 + random_size(rng, 12),
            "height": 3 + random_size(rng, 24),
            "width": 3 + random_size(rng, 24),
            "layout": rng.choice(("NDHWC", "NDHWC", "NCDHW")),
            **random_channels(rng),
            **random_window(rng, 3, 7),
            **random_options(rng),
        }


OPERATOR = Conv3d
