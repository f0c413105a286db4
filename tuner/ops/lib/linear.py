"""What the products of served language models share: `a` is `[m, k]`, and the weights are `[n, k]` as in a layer."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, get_args

import numpy as np
from pydantic import AfterValidator, Field

from tuner.arrays import Array
from tuner.ops.lib.draws import random_size
from tuner.ops.lib.fields import FloatType, Size
from tuner.ops.lib.product import Epilogue, EpilogueStep, Gemm, check_addends, epilogue_answers
from tuner.ops.lib.sampling import Answers, Block, Sampler
from tuner.ops.lib.workload import Features, Input, Workload
from tuner.ops.matmul import Matmul
from warmtune._runtime.signature import Tensor

_STEP_NOISE = 1e-6
"""The error of one step of an epilogue in float32, on values near 1."""


class Linear(Workload):
    """The base class of `scaled_matmul`, `dequant_matmul` and `grouped_matmul`."""

    longest_sum: ClassVar[int] = 2**21
    """The most terms that one output may sum. The reference holds all those of its sampled outputs at once."""

    m: Size
    n: Size
    k: Size
    dtype: FloatType = "float32"
    constant_weights: bool = Field(default=False, description="the weights may be packed ahead of time")

    @property
    def plain(self) -> Matmul:
        """The ordinary matmul that has the same sizes, output and epilogue."""
        shared = {name: value for name, value in self if name in Matmul.model_fields and name != "op"}
        return Matmul.model_construct(op="matmul", transpose_b=True, **shared)

    @property
    def gemm(self) -> Gemm:
        return Gemm(1, self.m, self.n, self.k)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.plain.outputs

    @property
    def flops(self) -> int:
        return self.plain.flops

    @property
    def features(self) -> Features:
        return self.plain.features


class QuantisedLinear(Linear):
    """A product whose operands are stored as small numbers with scales, followed by an epilogue."""

    epilogue: Annotated[Epilogue, AfterValidator(check_addends)] = Field(
        default=(), description="steps such as bias+relu"
    )

    def real_operands(self, inputs: Mapping[str, Block], rows: Array, columns: Array) -> tuple[Array, Array]:
        """The numbers that these rows of `a`, and these rows of the weights, stand for."""
        raise NotImplementedError

    @property
    def relative_noise(self) -> float:
        """The tolerance, over the size of a sum."""
        raise NotImplementedError

    @property
    def addends(self) -> tuple[Input, ...]:
        """The inputs of the epilogue."""
        return self.plain.inputs[2:]

    @property
    def has_finite_outputs(self) -> bool:
        return self.plain.has_finite_outputs

    @property
    def why_untestable(self) -> str | None:
        return self.plain.why_untestable

    def reference(self, inputs: Mapping[str, Block], sampler: Sampler) -> Sequence[Answers]:
        """Scales may differ widely, so each output's tolerance follows the sizes of its own row and column."""
        _, rows, columns = self.plain.sample(sampler)
        a, b = self.real_operands(inputs, rows, columns)
        indices = rows[:, None] * self.n + columns
        addends = {
            each.name: inputs[each.name].at(columns if each.name == "bias" else indices) for each in self.addends
        }
        sizes = np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1)) / math.sqrt(self.k)
        noise = sizes * self.relative_noise + _STEP_NOISE * (len(self.epilogue) + sum(map(np.abs, addends.values())))
        return [epilogue_answers(self.epilogue, indices, a @ b.T, addends, self.dtype, noise)]


def random_linear(rng: random.Random) -> dict[str, Any]:
    """Random values for the fields of `Linear`."""
    multiple = rng.choice((1, 2, 16, 16, 64, 128))
    return {
        "m": random_size(rng, 2048),
        "n": random_size(rng, 2048, multiple),
        "k": random_size(rng, 8192, multiple),
        "dtype": rng.choice(("float32", "float16", "float16", "bfloat16", "bfloat16")),
        "constant_weights": rng.random() < 0.5,
    }


def random_epilogue(rng: random.Random) -> list[str]:
    return rng.sample(get_args(EpilogueStep), rng.choice((0, 0, 1, 2, 3)))
