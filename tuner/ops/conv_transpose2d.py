"""The `conv_transpose2d` operator."""

import random
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from tuner.ops.lib.convolution import random_channels
from tuner.ops.lib.draws import random_size
from tuner.ops.lib.fields import MarginPair, Pair, Sides, Size, UpperCase
from tuner.ops.lib.product import random_options
from tuner.ops.lib.transposed import TransposedConvolution, random_transposed_window


class ConvTranspose2d(TransposedConvolution):
    """A transposed 2-D convolution. `a` is the data and `b` the weights. The height and width are the input's."""

    op: Literal["conv_transpose2d"]
    batch: Size = 1
    height: Size
    width: Size
    in_channels: Size
    out_channels: Size
    stride: Pair = (1, 1)
    padding: Sides = (0, 0, 0, 0)
    dilation: Pair = (1, 1)
    output_padding: MarginPair = (0, 0)
    kernel: Pair
    groups: Size = 1
    layout: Annotated[Literal["NCHW", "NHWC"], UpperCase] = "NCHW"

    axes = ("height", "width")
    examples = (
        {
            "op": "conv_transpose2d",
            "height": 32,
            "width": 32,
            "in_channels": 128,
            "out_channels": 64,
            "kernel": 2,
            "stride": 2,
        },
    )

    @classmethod
    def random(cls, rng: random.Random) -> Mapping[str, Any]:
        return {
            "op": "conv_transpose2d",
            "batch": random_size(rng, 16),
            "height": random_size(rng, 40),
            "width": random_size(rng, 40),
            "layout": rng.choice(("NHWC", "NHWC", "NCHW")),
            **random_channels(rng),
            **random_transposed_window(rng, 2, 9),
            **random_options(rng),
        }


OPERATOR = ConvTranspose2d
