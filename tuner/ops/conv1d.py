"""The `conv1d` operator."""

import random
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from tuner.ops.conv2d import Conv2d
from tuner.ops.lib.convolution import Convolution, random_channels, random_window
from tuner.ops.lib.draws import random_size
from tuner.ops.lib.fields import Ends, Single, Size, UpperCase
from tuner.ops.lib.product import random_options


class Conv1d(Convolution):
    """A forward 1-D cross-correlation. `a` is the data and `b` the weights."""

    op: Literal["conv1d"]
    batch: Size = 1
    length: Size
    in_channels: Size
    out_channels: Size
    stride: Single = (1,)
    padding: Ends = (0, 0)
    dilation: Single = (1,)
    kernel: Single
    groups: Size = 1
    layout: Annotated[Literal["NCL", "NLC"], UpperCase] = "NCL"

    axes = ("length",)
    examples = ({"op": "conv1d", "length": 3000, "in_channels": 80, "out_channels": 384, "kernel": 3},)

    @property
    def lowered(self) -> Conv2d:
        """The same convolution, of an image that is one pixel high."""
        window = (1, *self.kernel), (1, *self.stride), (0, self.padding[0], 0, self.padding[1]), (1, *self.dilation)
        return Conv2d.like(self, self.batch, (1, self.length), *window)

    @classmethod
    def random(cls, rng: random.Random) -> Mapping[str, Any]:
        return {
            "op": "conv1d",
            "batch": random_size(rng, 8),
            "length": random_size(rng, 3000, rng.choice((1, 8))) + rng.choice((0, 32)),
            "layout": rng.choice(("NLC", "NCL")),
            **random_channels(rng),
            **random_window(rng, 1, 130),
            **random_options(rng),
        }


OPERATOR = Conv1d
