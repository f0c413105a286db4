"""The `gated_matmul` operator."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from tuner.ops.lib.activations import NAMED_ACTIVATIONS, Activation, activate_estimate
from tuner.ops.lib.draws import random_size
from tuner.ops.lib.fields import FloatType, Size
from tuner.ops.lib.notation import estimates
from tuner.ops.lib.notation.estimates import Estimate
from tuner.ops.lib.product import Product
from tuner.ops.lib.sampling import Answers, Block, Sampler
from tuner.ops.lib.workload import Arithmetic, Features, Input, Workload
from tuner.ops.matmul import Matmul
from warmtune._runtime.signature import Tensor


class GatedMatmul(Workload):
    """`out = activation(a @ gate.T) * (a @ up.T)`, the first half of a gated feed-forward layer."""

    op: Literal["gated_matmul"]
    m: Size
    n: Size
    k: Size
    activation: Activation = "silu"
    dtype: FloatType = "float32"
    allow_tf32: bool = Field(default=False, description="float32 may use tensor cores")
    constant_weights: bool = Field(default=False, description="the weights may be packed ahead of time")

    examples = ({"op": "gated_matmul", "m": 16, "n": 8192, "k": 2048, "dtype": "bfloat16"},)

    @field_validator("allow_tf32")
    @classmethod
    def _only_float32_has_tf32(cls, allowed: bool, info: ValidationInfo) -> bool:
        return allowed and info.data.get("dtype") == "float32"

    @property
    def half(self) -> Matmul:
        """Either of the two products."""
        shared = {name: value for name, value in self if name not in ("op", "activation")}
        return Matmul.model_construct(op="matmul", transpose_b=True, **shared)

    @property
    def _joint(self) -> Matmul:
        """One product with both matrices of weights, which takes about as long and likes the same configs."""
        return self.half.model_copy(update={"n": 2 * self.n, "epilogue": (self.activation,)})

    @property
    def inputs(self) -> tuple[Input, ...]:
        a, b = self.half.inputs
        return a, replace(b, name="gate"), replace(b, name="up")

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.half.outputs

    @property
    def label(self) -> str:
        return " ".join((f"gated_matmul {self.m}×{self.n}×{self.k}", *self._joint.options))

    @property
    def flops(self) -> int:
        return self._joint.flops

    @property
    def arithmetic(self) -> Arithmetic:
        return self.half.arithmetic

    @property
    def has_finite_outputs(self) -> bool:
        return self._joint.has_finite_outputs

    @property
    def why_untestable(self) -> str | None:
        return self._joint.why_untestable and "its activation gives no finite output for sums between -4 and 4"

    @property
    def group(self) -> str:
        return self._joint.group

    @property
    def coordinates(self) -> tuple[float, ...]:
        return self._joint.coordinates

    @property
    def features(self) -> Features:
        return self._joint.features

    def reference(self, inputs: Mapping[str, Block], sampler: Sampler) -> Sequence[Answers]:
        """Each product's error is multiplied by the other factor, and the gate's by the activation's slope too."""
        half = self.half
        matrices, rows, columns = half.sample(sampler)
        sums = []
        for name in ("gate", "up"):
            a, b, indices, _ = half.operands(inputs["a"], inputs[name], matrices[:, None], rows, columns)
            noise = inputs["a"].rms * inputs[name].rms * math.sqrt(self.k) * half.relative_noise
            sums.append(Estimate(a @ b.mT, 4 * noise))
        product = estimates.float_arithmetic("mul", activate_estimate(self.activation, sums[0]), sums[1])
        return [estimates.answers(indices, product, self.dtype)]

    @classmethod
    def random(cls, rng: random.Random) -> Mapping[str, Any]:
        multiple = rng.choice((1, 2, 8, 16, 64))
        return {
            "op": "gated_matmul",
            "m": random_size(rng, 2048),
            "n": random_size(rng, 2048, multiple),
            "k": random_size(rng, 8192, multiple),
            "activation": rng.choice((*NAMED_ACTIVATIONS, "x * sigmoid(1.702 * x)")),
            "dtype": rng.choice(("float32", "float16", "bfloat16")),
            "allow_tf32": rng.random() < 0.4,
            "constant_weights": rng.random() < 0.5,
        }


def split_gate(workload: Product | GatedMatmul) -> tuple[Product, str | None]:
    """For the families that serve both kinds: one product of the workload, and the gate's activation if it has one."""
    return (workload.half, workload.activation) if isinstance(workload, GatedMatmul) else (workload, None)


def weight_names(gate: str | None) -> tuple[str, ...]:
    """The inputs that `a` is multiplied by, given what `split_gate` found."""
    return ("gate", "up") if gate else ("b",)


OPERATOR = GatedMatmul
