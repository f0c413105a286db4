"""A toy operator with five inputs, two of them constant, and two outputs. The test beside it installs it in a copy."""

import math
from typing import Literal

import numpy as np

from tuner.ops.lib.draws import Between, random_size
from tuner.ops.lib.fields import Size
from tuner.ops.lib.sampling import Answers
from tuner.ops.lib.workload import Features, Input, Workload
from warmtune._runtime.signature import Tensor


class Blend(Workload):
    """`mixed = x * gain + y + offset`, and `total` is the sum of each row of `mixed`, times its `count`."""

    op: Literal["blend"]
    lines: Size
    lanes: Size
    dtype: Literal["float32"] = "float32"
    constant_weights: bool = False

    examples = ({"op": "blend", "lines": 64, "lanes": 48},)

    @property
    def inputs(self):
        return (
            Input("x", (self.lines, self.lanes), self.dtype),
            Input("gain", (self.lanes,), self.dtype, Between(0.5, 2), self.constant_weights),
            Input("y", (self.lines, self.lanes), self.dtype),
            Input("offset", (self.lanes,), self.dtype, constant=self.constant_weights),
            Input("count", (self.lines,), "int32", Between(1, 5)),
        )

    @property
    def outputs(self):
        return Tensor("mixed", (self.lines, self.lanes), self.dtype), Tensor("total", (self.lines,), self.dtype)

    @property
    def label(self):
        return f"blend {self.lines}×{self.lanes}" + " constant" * self.constant_weights

    @property
    def flops(self):
        return 4 * self.lines * self.lanes

    @property
    def coordinates(self):
        return math.log2(self.lines), math.log2(self.lanes)

    @property
    def features(self):
        return Features(self.lines, self.lines, 1, self.lanes, 4)

    def reference(self, inputs, sampler):
        lines, lanes = sampler.pick(self.lines, sampler.lines(self.lanes)), np.arange(self.lanes)
        places = lines[:, None] * self.lanes + lanes
        mixed = inputs["x"].at(places) * inputs["gain"].at(lanes) + inputs["y"].at(places) + inputs["offset"].at(lanes)
        return [
            Answers(places.reshape(-1), mixed.reshape(-1), self.dtype, 1e-6),
            Answers(lines, mixed.sum(axis=1) * inputs["count"].at(lines), self.dtype, 1e-5 * self.lanes),
        ]

    @classmethod
    def random(cls, rng):
        return {"op": "blend", "lines": random_size(rng, 1000), "lanes": random_size(rng, 1000)}


OPERATOR = Blend
