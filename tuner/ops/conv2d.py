"""The `conv2d` operator."""

import random
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from tuner.ops.lib.convolution import Convolution, random_channels
from tuner.ops.lib.draws import random_size
from tuner.ops.lib.fields import Pair, Sides, Size, UpperCase
from tuner.ops.lib.product import has_formula, random_options


class Conv2d(Convolution):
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

    axes = ("height", "width")
    examples = ({"op": "conv2d", "height": 56, "width": 56, "in_channels": 64, "out_channels": 64, "kernel": [3, 3]},)

    @classmethod
    def like(
        cls,
        other: Convolution,
        batch: int,
        size: tuple[int, ...],
        kernel: tuple[int, ...],
        stride: tuple[int, ...],
        padding: tuple[int, ...],
        dilation: tuple[int, ...],
    ) -> Self:
        """A convolution of this geometry, with the channels, type and options of one that has other axes."""
        fields = {name: value for name, value in other if name in cls.model_fields}
        fields |= {"op": "conv2d", "layout": "NHWC" if other.channels_last else "NCHW"}
        fields |= {"batch": batch, "height": size[0], "width": size[1]}
        fields |= {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
        return cls.model_construct(**fields)

    @property
    def out_height(self) -> int:
        return self.out_size[0]

    @property
    def out_width(self) -> int:
        return self.out_size[1]

    @property
    def in_first_release(self) -> bool:
        return not has_formula(self.epilogue)

    @classmethod
    def random(cls, rng: random.Random) -> Mapping[str, Any]:
        channels = random_channels(rng)
        side = rng.choice((1, 1, 2, 3, 3, 3, 3, 5, 7, random_size(rng, 32)))
        kernel = (side, side) if rng.random() < 0.8 else (side, random_size(rng, 9))
        centring, uneven = [taps // 2 for taps in kernel], [rng.randrange(4) for _ in range(4)]
        return {
            "op": "conv2d",
            "batch": random_size(rng, 40),
            "height": 2 + random_size(rng, 70),
            "width": 2 + random_size(rng, 70),
            **channels,
            "kernel": kernel,
            "stride": rng.choice((1, 1, 1, 1, 2, 2, (1, 2), (3, 1))),
            "padding": rng.choice((0, centring, centring, uneven)),
            "dilation": rng.choice((1, 1, 1, 1, 1, 1, 2, (1, 3))),
            "layout": rng.choice(("NHWC", "NHWC", "NCHW")),
            **random_options(rng),
        }


OPERATOR = Conv2d
