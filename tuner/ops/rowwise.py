"""The `softmax`, `layer_norm` and `rms_norm` operators."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, ValidationInfo, field_validator

from tuner.ops.lib.distance import alignment_coordinate, type_coordinate
from tuner.ops.lib.draws import Uniform, random_size
from tuner.ops.lib.fields import FloatType, Number, Size
from tuner.ops.lib.sampling import Answers, Block, Sampler, rms
from tuner.ops.lib.workload import Features, Input, Workload
from warmtune._runtime.dtypes import DTYPES, size_in_bytes
from warmtune._runtime.signature import Tensor

_DEFAULT_EPS = 1e-5
_FLOPS_PER_ELEMENT = {"softmax": 5, "layer_norm": 7, "rms_norm": 4}
_SCALES = {"softmax": (), "rms_norm": ("gamma",), "layer_norm": ("gamma", "beta")}


class Rowwise(Workload):
    """Softmax, layer norm or RMS norm along each row."""

    op: Literal["softmax", "layer_norm", "rms_norm"]
    rows: Size
    cols: Size
    dtype: FloatType = "float32"
    eps: Annotated[float, Field(ge=0, le=1, allow_inf_nan=False), Number] = _DEFAULT_EPS

    examples = ({"op": "layer_norm", "rows": 4096, "cols": 1024},)

    @field_validator("eps")
    @classmethod
    def _canonical_eps(cls, eps: float, info: ValidationInfo) -> float:
        """Softmax has no `eps`, and -0.0 would have a key of its own."""
        return _DEFAULT_EPS if info.data.get("op") == "softmax" else abs(eps)

    @classmethod
    def field_names(cls, op: str) -> tuple[str, ...]:
        return tuple(name for name in cls.model_fields if (op, name) != ("softmax", "eps"))

    @property
    def inputs(self) -> tuple[Input, ...]:
        # Far below zero, a softmax fails if it skips the maximum or pads a row with zeros.
        x = Input("x", (self.rows, self.cols), self.dtype, Uniform(mean=-100 if self.op == "softmax" else 0.5))
        return x, *(Input(name, (self.cols,), self.dtype) for name in _SCALES[self.op])

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (Tensor("out", (self.rows, self.cols), self.dtype),)

    @property
    def label(self) -> str:
        eps = f" eps {self.eps}" if self.eps != _DEFAULT_EPS else ""
        return f"{self.op} {self.rows}×{self.cols} {self.dtype}{eps}"

    @property
    def flops(self) -> int:
        return _FLOPS_PER_ELEMENT[self.op] * self.rows * self.cols

    @property
    def group(self) -> str:
        return "rowwise"

    @property
    def coordinates(self) -> tuple[float, ...]:
        return (
            0.4 * math.log2(self.rows),
            1.0 * math.log2(self.cols),
            0.6 * alignment_coordinate(self.dtype, self.cols),
            1.0 * type_coordinate(self.dtype),
            0.1 * (self.dtype == "bfloat16"),
            0.5 * (self.op == "softmax"),
            0.3 * (self.op == "layer_norm"),
        )

    @property
    def features(self) -> Features:
        return Features(self.rows, self.rows, 1, self.cols, size_in_bytes(self.dtype))

    @property
    def in_first_release(self) -> bool:
        return True

    def reference(self, inputs: Mapping[str, Block], sampler: Sampler) -> Sequence[Answers]:
        rows, cols = sampler.pick(self.rows, sampler.lines(self.cols) // 4), sampler.pick(self.cols, 512)
        # A row that is longer than the input's block repeats, so each value is read once and weighted by its count.
        period = min(self.cols, inputs["x"].values.size)
        counts = self.cols // period + (np.arange(period) < self.cols % period)
        x = inputs["x"].runs(rows * self.cols, np.arange(period))
        if self.op == "softmax":
            x = np.exp(x - x.max(axis=1, keepdims=True))
            values = x[:, cols % period] / (x @ counts)[:, None]
            scale, cancelling = rms(values), 0.0
        else:
            mean = (x @ counts)[:, None] / self.cols if self.op == "layer_norm" else 0.0
            x = x - mean
            spread = np.maximum(np.sqrt((x * x @ counts)[:, None] / self.cols + self.eps), 1e-30)
            values = x[:, cols % period] / spread * inputs["gamma"].at(cols)
            if "beta" in inputs:
                values += inputs["beta"].at(cols)
            scale = max(rms(values), inputs["gamma"].rms)
            # In a short row whose values lie close together, the rounding of the mean is large beside their spread.
            cancelling = float(np.max(np.abs(mean) / spread * x.any(axis=1, keepdims=True)))
        summing = DTYPES["float32"].roundoff * (math.sqrt(self.cols) + cancelling)
        noise = scale * (2e-5 + summing + DTYPES[self.dtype].roundoff / 4)
        return [Answers((rows[:, None] * self.cols + cols).reshape(-1), values.reshape(-1), self.dtype, noise)]

    @classmethod
    def random(cls, rng: random.Random) -> Mapping[str, Any]:
        return {
            "op": rng.choice(cls.names()),
            "rows": random_size(rng, 2000),
            "cols": random_size(rng, 200_000, rng.choice((1, 2, 8, 256))),
            "dtype": rng.choice(("float32", "float16", "bfloat16")),
            "eps": rng.choice((1e-5, 1e-6, 0.25)),
        }


OPERATOR = Rowwise
