"""What matmuls and convolutions share: each is a batch of matrix products, followed by an epilogue."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, get_args

import numpy as np
from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from tuner.arrays import Array
from tuner.ops.lib.activations import activate_estimate, canonical_step
from tuner.ops.lib.distance import alignment_coordinate, type_coordinate
from tuner.ops.lib.draws import Uniform
from tuner.ops.lib.fields import DTypeName, at_most
from tuner.ops.lib.notation import estimates
from tuner.ops.lib.notation.estimates import Estimate
from tuner.ops.lib.sampling import Answers, Block, Sampler
from tuner.ops.lib.workload import Arithmetic, Features, Input, Workload
from warmtune._runtime.dtypes import DTYPES, size_in_bytes
from warmtune._runtime.signature import Tensor

MAX_EPILOGUE_STEPS = 8
_WIDEST_TILE = 256
"""Beyond this, a side no longer limits the choice of tile, and counts only through the output's size."""

EpilogueStep = Literal["bias", "residual", "relu", "relu6", "gelu", "silu"]
_NAMED_STEPS = get_args(EpilogueStep)
_Step = Annotated[EpilogueStep | str, BeforeValidator(lambda value: canonical_step(value, _NAMED_STEPS))]
Epilogue = Annotated[tuple[_Step, ...], Field(max_length=MAX_EPILOGUE_STEPS), at_most(MAX_EPILOGUE_STEPS)]
"""Named steps and formulas of `x`, in the order in which they apply."""


class Gemm(NamedTuple):
    """A workload seen as `batch` products of an m×k by a k×n matrix."""

    batch: int
    m: int
    n: int
    k: int


class Access(NamedTuple):
    """How a product's operands lie in memory."""

    a_along_k: bool
    b_along_k: bool
    runs: tuple[int, ...]
    """The lengths of the contiguous runs of elements, which limit how wide a load can be."""
    taps: int = 1
    stride: int = 1


class Operands(NamedTuple):
    """The part of a product that gives some sampled outputs."""

    a: Array
    """`[matrices, rows, k]`."""
    b: Array
    """`[matrices, columns, k]`."""
    indices: Array
    """`[matrices, rows, columns]`: the place of each sum in the flattened output."""
    channels: Array
    """The place of each sum in the bias. It broadcasts to the shape of `indices`."""


class Product(Workload):
    """The base class of operators that multiply `a` by `b`, and apply an epilogue to give `out`."""

    longest_sum: ClassVar[int] = 2**21
    """The most terms that one output may sum. The reference holds all those of its sampled outputs at once."""

    dtype: Annotated[Literal["float32", "float16", "bfloat16", "int8"], DTypeName] = "float32"
    epilogue: Epilogue = Field(default=(), description="steps such as bias+relu")
    allow_tf32: bool = Field(default=False, description="float32 may use tensor cores")
    constant_weights: bool = Field(default=False, description="the weights may be packed ahead of time")

    @field_validator("epilogue")
    @classmethod
    def _check_epilogue(cls, steps: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        for step in check_addends(steps):
            if info.data.get("dtype") == "int8" and step not in ("bias", "residual", "relu"):
                raise ValueError(f"int8 takes only bias, residual and relu, not {step}")
        return steps

    @field_validator("allow_tf32")
    @classmethod
    def _only_float32_has_tf32(cls, allowed: bool, info: ValidationInfo) -> bool:
        return allowed and info.data.get("dtype") == "float32"

    @property
    def gemm(self) -> Gemm:
        raise NotImplementedError

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        """The shapes of `a`, `b` and `out`."""
        raise NotImplementedError

    @property
    def channels(self) -> int:
        """The length of the bias."""
        raise NotImplementedError

    @property
    def access(self) -> Access:
        raise NotImplementedError

    def operands(self, a: Block, b: Block, matrices: Array, rows: Array, columns: Array) -> Operands:
        """Gather the given rows and columns of the given matrices of the GEMM view. `matrices` is a column."""
        raise NotImplementedError

    def operands_in_parts(self, a: Block, b: Block, matrices: Array, rows: Array, columns: Array) -> Iterator[Operands]:
        """Yield the same operands in parts along k. An operator that splits them can raise its `longest_sum`."""
        yield self.operands(a, b, matrices, rows, columns)

    @property
    def out_dtype(self) -> str:
        return "int32" if self.dtype == "int8" else self.dtype

    @property
    def inputs(self) -> tuple[Input, ...]:
        a, b, out = self.shapes
        draw = Uniform(self.gemm.k**-0.25)  # The sums come out near 1, where the activations bend.
        addends = (Input("bias", (self.channels,), self.out_dtype), Input("residual", out, self.out_dtype))
        return (
            Input("a", a, self.dtype, draw),
            Input("b", b, self.dtype, draw, self.constant_weights),
            *(addend for addend in addends if addend.name in self.epilogue),
        )

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (Tensor("out", self.shapes[2], self.out_dtype),)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.gemm)

    @property
    def arithmetic(self) -> Arithmetic:
        return "8-bit" if self.dtype == "int8" else "tf32" if self.allow_tf32 else super().arithmetic

    @property
    def options(self) -> tuple[str, ...]:
        """The words that end the label."""
        return self.dtype, *("tf32",) * self.allow_tf32, *("constant",) * self.constant_weights, *self.epilogue

    @property
    def has_finite_outputs(self) -> bool:
        return not has_formula(self.epilogue)

    @property
    def why_untestable(self) -> str | None:
        sums, steps = np.linspace(-4, 4, 257), [step for step in self.epilogue if step not in ("bias", "residual")]
        finite = np.isfinite(epilogue_answers(steps, np.arange(sums.size), sums, {}, "float32", 0.0).values).any()
        return None if finite else "its epilogue gives no finite output for sums between -4 and 4"

    @property
    def group(self) -> str:
        return "product"

    @property
    def coordinates(self) -> tuple[float, ...]:
        """Products are compared by their GEMM views, so a 1×1 convolution is at no distance from its matmul."""
        (batch, m, n, k), access = self.gemm, self.access
        return (
            0.7 * math.log2(batch * m * n),
            0.7 * math.log2(min(m, _WIDEST_TILE)),
            0.7 * math.log2(min(n, _WIDEST_TILE)),
            0.2 * math.log2(m / n),
            0.6 * math.log2(k),
            0.4 * math.log2(access.taps),
            0.1 * math.log2(access.stride),
            0.8 * access.a_along_k,
            0.5 * access.b_along_k,
            0.6 * alignment_coordinate(self.dtype, *access.runs),
            2.0 * type_coordinate(self.dtype),
            3.0 * (self.arithmetic == "float32"),
            0.1 * (self.dtype == "bfloat16"),
            0.3 * ("residual" in self.epilogue) + 0.05 * len(self.epilogue),
            0.3 * any(step not in ("bias", "residual", "relu", "relu6") for step in self.epilogue),
            0.3 * self.constant_weights,
        )

    @property
    def features(self) -> Features:
        batch, m, n, k = self.gemm
        return Features(batch * m * n, m, n, k, size_in_bytes(self.dtype), self.access.taps)

    def reference(self, inputs: Mapping[str, Block], sampler: Sampler) -> Sequence[Answers]:
        matrices, rows, columns = self.sample(sampler)
        values = np.zeros(())
        for part in self.operands_in_parts(inputs["a"], inputs["b"], matrices[:, None], rows, columns):
            a, b, indices, channels = part
            values = values + a.astype(np.float64, copy=False) @ b.astype(np.float64, copy=False).mT
        sums = inputs["a"].rms * inputs["b"].rms * math.sqrt(self.gemm.k)
        addends = {name: inputs[name] for name in ("bias", "residual") if name in inputs}
        noise = max([sums, *(addend.rms for addend in addends.values())]) * self.relative_noise
        values_added = {name: addend.at(channels if name == "bias" else indices) for name, addend in addends.items()}
        return [epilogue_answers(self.epilogue, indices, values, values_added, self.out_dtype, noise)]

    def sample(self, sampler: Sampler) -> tuple[Array, Array, Array]:
        """The matrices, rows and columns of the GEMM view whose outputs are checked."""
        batch, m, n, k = self.gemm
        lines = sampler.lines(k)
        matrices = min(batch, max(2, lines // 32, lines // (m + n)))
        lines = max(lines // matrices, 4)
        rows, columns = max(lines // 2, lines - n), max(lines // 2, lines - m)
        return sampler.pick(batch, matrices), sampler.pick(m, rows), sampler.pick(n, columns)

    @property
    def relative_noise(self) -> float:
        """The tolerance, over the size of a sum. Dropping s of a sum's k terms errs by √(s/k), which must exceed it."""
        if self.dtype == "int8":
            return 0.0
        k, float32_roundoff = self.gemm.k, DTYPES["float32"].roundoff
        summing = float32_roundoff * (math.sqrt(k) + 16)
        # Winograd and FFT convolution round their transformed operands, and the inverse transform magnifies that.
        transformed = self.access.taps > 1
        if self.arithmetic == "float32":
            return summing + 2e-5 * transformed
        summing += float32_roundoff * k / 16  # Tensor cores truncate, so their errors add up instead of cancelling.
        if self.arithmetic == "tf32":
            return summing + (3e-3 if transformed else 1.5e-3)
        return summing + 1e-4 + 2.5 * DTYPES[self.dtype].roundoff * transformed


def check_addends(steps: tuple[str, ...]) -> tuple[str, ...]:
    """Refuse an epilogue that adds one of its inputs twice."""
    for step in ("bias", "residual"):
        if steps.count(step) > 1:
            raise ValueError(f"{step} may appear only once")
    return steps


def has_formula(steps: Sequence[str]) -> bool:
    return any(step not in _NAMED_STEPS for step in steps)


def epilogue_answers(
    steps: Sequence[str], indices: Array, sums: Array, addends: Mapping[str, Array], dtype: str, noise: float | Array
) -> Answers:
    """The answers for sums that may be off by `noise`. A formula can magnify that, so each then gets its own bound."""
    result = Estimate(sums, 4 * noise)
    for step in steps:
        if step in addends:
            result = estimates.float_arithmetic("add", result, Estimate(addends[step]))
        else:
            result = activate_estimate(step, result)
    if has_formula(steps):
        return estimates.answers(indices, result, dtype)
    return Answers(indices.reshape(-1), result.value.reshape(-1), dtype, np.reshape(noise, -1))


def random_options(rng: random.Random) -> dict[str, Any]:
    """Random values for the fields that all products have."""
    return {
        "dtype": rng.choice(("float32", "float32", "float16", "float16", "bfloat16", "int8")),
        "epilogue": rng.sample(_NAMED_STEPS, rng.choice((0, 1, 2, 3))),
        "allow_tf32": rng.random() < 0.4,
        "constant_weights": rng.random() < 0.3,
    }
