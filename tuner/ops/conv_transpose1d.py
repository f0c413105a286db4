"""The `conv_transpose1d` operator."""

import random
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from tuner.ops.lib.convolution import random_channels
from tuner.ops.lib.draws import random_size
from tuner.ops.lib.fields import Ends, Single, SingleMargin, Size, UpperCase
from tuner.ops.lib.product import random_options
from tuner.ops.lib.transposed import TransposedConvolution, random_transposed_window


class ConvTranspose1d(TransposedConvolution):
    """A transposed 1-D convolution. `a` is the data and `b` the weights. The length is the input's."""

    op: Literal["conv_transpose1d"]
    batch: Size = 1
    length: Size
    in_channels: Size
    out_channels: Size
    stride: Single = (1,)
    padding: Ends = (0, 0)
    dilation: Single = (1,)
    output_padding: SingleMargin = (0,)
    kernel: Single
    groups: Size = 1
    layout: Annotated[Literal["NCL", "NLC"], UpperCase] = "NCL"

    axes = ("length",)
    examples = (
        {"op": "conv_transpose1d", "length": 512, "in_channels": 128, "out_channels": 64, "kernel": 4, "stride": 2},
    )

    @classmethod
    def random(cls, rng: random.Random) -> Mapping[str, Any]:
        return {
            "op": "conv_transpose1d",
            "batch": random_size(rng, 8),
            "length": random_size(rng, 1000),
            "layout": rng.choice(("NLC", "NLC", "NCL")),
            **random_channels(rng),
            **random_transposed_window(rng, 1, 32),
            **random_options(rng),
        }


OPERATOR = ConvTranspose1d
