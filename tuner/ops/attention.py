"""The `attention` operator."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import Field, ValidationInfo, field_validator

from tuner.arrays import Array
from tuner.ops.lib.distance import type_coordinate
from tuner.ops.lib.draws import Between, Permutation, Uniform, random_size
from tuner.ops.lib.fields import FloatType, Number, Size, Traceable, UpperCase
from tuner.ops.lib.sampling import Answers, Block, Sampler
from tuner.ops.lib.workload import Features, Input, Workload
from warmtune._runtime.dtypes import DTYPES, size_in_bytes
from warmtune._runtime.signature import Tensor

MAX_LENGTH = 2**28
MAX_HEAD_DIM = 1024
SCALES = (1e-6, 1e6)
_FROM_ANOTHER_FIELD: Any = None
_WIDEST_TILE = 256
_SAMPLED_ELEMENTS = 2**21
"""About how many elements of k the reference reads for a sample."""

Length = Annotated[int, Field(ge=1, le=MAX_LENGTH), Number, Traceable]


class Placement(NamedTuple):
    """Where q, k, v or out lies: its tensor, its first element there, and its strides in elements."""

    tensor: str
    offset: int
    batch: int
    """The stride from one sequence to the next or, in a pool, from one page to the next."""
    head: int
    position: int


@dataclass(frozen=True)
class _MaskValues:
    """Ordinary biases, of which a fifth are -inf."""

    repeats: ClassVar[bool] = True

    def __call__(self, dtype: str, count: int, rng: np.random.Generator) -> Array:
        values = Uniform()(dtype, count, rng)
        values[rng.random(count) < 0.2] = -np.inf
        return values


class Attention(Workload):
    """`out = softmax(q @ k.T * scale + mask) @ v` for each head. A query that sees no key gives zeros."""

    op: Literal["attention"]
    batch: Size = 1
    heads: Size
    kv_heads: Size = Field(default=_FROM_ANOTHER_FIELD, validate_default=True, description="as many as heads")
    q_len: Length
    kv_len: Length = Field(default=_FROM_ANOTHER_FIELD, validate_default=True, description="the same as q_len")
    head_dim: Annotated[int, Field(ge=1, le=MAX_HEAD_DIM), Number]
    dtype: FloatType = "float32"
    layout: Annotated[Literal["BHSD", "BSHD"], UpperCase] = "BHSD"
    scale: Annotated[float, Field(ge=SCALES[0], le=SCALES[1]), Number] | None = Field(
        default=None, description="1/√head_dim"
    )
    causal: bool = Field(default=False, description="the last query sees the last valid key, and each other one fewer")
    window: Length | None = Field(default=None, description="keys that a causal query sees")
    mask: tuple[Size, Size, Size] | None = Field(default=None, description="batch x heads x q_len, or 1 for any")
    float32_mask: bool = Field(default=False, description="the mask is float32, whatever the other tensors are")
    kv_lengths: bool = Field(default=False, description="an input says how many keys of each sequence are valid")
    page_size: Length | None = Field(default=None, description="keys in a page of the cache")
    joint_qkv: bool = Field(default=False, description="q, k and v are the heads of one BSHD tensor")

    examples = ({"op": "attention", "heads": 12, "q_len": 512, "head_dim": 64},)
    default_sizes: ClassVar = {"kv_len": "q_len"}
    follows_sizes = ("window", "mask")

    @field_validator("kv_heads", "kv_len", mode="before")
    @classmethod
    def _follow_the_queries(cls, value: Any, info: ValidationInfo) -> Any:
        return info.data.get("heads" if info.field_name == "kv_heads" else "q_len", 1) if value is None else value

    @field_validator("kv_heads")
    @classmethod
    def _check_kv_heads(cls, kv_heads: int, info: ValidationInfo) -> int:
        if info.data.get("heads", kv_heads) % kv_heads:
            raise ValueError(f"{kv_heads} does not divide heads ({info.data['heads']})")
        return kv_heads

    @field_validator("scale")
    @classmethod
    def _canonical_scale(cls, scale: float | None, info: ValidationInfo) -> float | None:
        """A scale that equals the default to float32's precision is the default."""
        return None if scale and math.isclose(scale, info.data.get("head_dim", 1) ** -0.5, rel_tol=2e-7) else scale

    @field_validator("window")
    @classmethod
    def _check_window(cls, window: int | None, info: ValidationInfo) -> int | None:
        """A window that holds every key is no window."""
        if window and not info.data.get("causal", True):
            raise ValueError("a window needs causal")
        return window if window and window < info.data.get("kv_len", 1) else None

    @field_validator("mask")
    @classmethod
    def _check_mask(cls, mask: tuple[int, int, int] | None, info: ValidationInfo) -> tuple[int, int, int] | None:
        for size, name in zip(mask or (), ("batch", "heads", "q_len"), strict=False):
            if size not in (1, info.data.get(name, size)):
                raise ValueError(f"its size along {name} must be 1 or {info.data[name]}, not {size}")
        return mask

    @field_validator("float32_mask")
    @classmethod
    def _only_half_types_widen_a_mask(cls, wide: bool, info: ValidationInfo) -> bool:
        return wide and bool(info.data.get("mask")) and info.data.get("dtype") != "float32"

    @field_validator("joint_qkv")
    @classmethod
    def _check_joint_qkv(cls, joint: bool, info: ValidationInfo) -> bool:
        given = info.data
        if joint and (
            given.get("layout") == "BHSD" or given.get("q_len") != given.get("kv_len") or given.get("page_size")
        ):
            raise ValueError("it needs the layout BSHD, a kv_len equal to q_len, and no page_size")
        return joint

    def with_sizes(self, sizes: Mapping[str, int]) -> dict[str, Any]:
        """The mask's axes follow the batch and the queries, unless they are broadcast."""
        fields = super().with_sizes(sizes)
        axes = zip(self.mask or (), ("batch", "heads", "q_len"), strict=False)
        return fields | {"mask": tuple(fields[name] if size > 1 else 1 for size, name in axes) or None}

    def step_of(self, name: str) -> int:
        return (self.page_size or 1) if name == "kv_len" else 1

    def why_not_ranged(self, name: str) -> str | None:
        if self.step_of(name) > 1 and not (self.mask or self.kv_lengths):
            return "with pages, a range needs kv_lengths, since the page table does not tell the number of keys"
        return None

    @property
    def softmax_scale(self) -> float:
        return self.scale or float(self.head_dim**-0.5)

    @property
    def mask_dtype(self) -> str:
        return "float32" if self.float32_mask else self.dtype

    @property
    def group_size(self) -> int:
        """How many query heads share a key head."""
        return self.heads // self.kv_heads

    @property
    def pages(self) -> int:
        """The length of a row of the page table."""
        return -(-self.kv_len // (self.page_size or self.kv_len))

    @property
    def inputs(self) -> tuple[Input, ...]:
        draw = Uniform((self.softmax_scale**2 * self.head_dim) ** -0.25)  # The scores have a spread of 1.
        if self.joint_qkv:
            inputs = [Input("qkv", self._shape(self.heads + 2 * self.kv_heads, self.q_len), self.dtype, draw)]
        else:
            keys = self._shape(self.kv_heads, self.kv_len)
            if self.page_size:
                keys = (self.batch * self.pages, self.page_size, self.kv_heads, self.head_dim)
            inputs = [Input("q", self._shape(self.heads, self.q_len), self.dtype, draw)]
            inputs += [Input(name, keys, self.dtype, draw, any_count=bool(self.page_size)) for name in "kv"]
        if self.mask:
            inputs.append(Input("mask", (*self.mask, self.kv_len), self.mask_dtype, _MaskValues()))
        if self.kv_lengths:
            inputs.append(Input("kv_lengths", (self.batch,), "int32", Between(0.75 * self.kv_len, self.kv_len)))
        if self.page_size:
            inputs.append(Input("page_table", (self.batch, self.pages), "int32", Permutation()))
        return tuple(inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (Tensor("out", self._shape(self.heads, self.q_len), self.dtype),)

    def _shape(self, heads: int, length: int) -> tuple[int, ...]:
        middle = (heads, length) if self.layout == "BHSD" else (length, heads)
        return self.batch, *middle, self.head_dim

    def placement(self, name: str) -> Placement:
        """Where `q`, `k`, `v` or `out` lies."""
        tensor = "qkv" if self.joint_qkv and name != "out" else name
        shape = next(each.shape for each in self.tensors if each.name == tensor)
        batch, outer, inner = (math.prod(shape[axis:]) for axis in (1, 2, 3))
        first_head = {"k": self.heads, "v": self.heads + self.kv_heads}.get(name, 0) if self.joint_qkv else 0
        heads_first = self.layout == "BHSD" and not (self.page_size and name in ("k", "v"))
        return Placement(tensor, first_head * inner, batch, *((outer, inner) if heads_first else (inner, outer)))

    @property
    def mask_strides(self) -> tuple[int, ...]:
        """The mask's strides along the batch, the heads and the queries. They are 0 where it is broadcast."""
        shape = (*(self.mask or (1, 1, 1)), self.kv_len)
        return tuple(math.prod(shape[axis + 1 :]) if shape[axis] > 1 else 0 for axis in range(3))

    @property
    def visible_pairs(self) -> int:
        """How many scores of one head count, when every key is valid."""
        if not self.causal:
            return self.q_len * self.kv_len
        window = self.window or self.kv_len

        def by_last_queries(keys: int) -> int:
            """The sum of min(n, window) for each n up to `keys`."""
            ramp = min(keys, window)
            return ramp * (ramp + 1) // 2 + (keys - ramp) * window

        return by_last_queries(self.kv_len) - by_last_queries(max(self.kv_len - self.q_len, 0))

    @property
    def flops(self) -> int:
        return 4 * self.batch * self.heads * self.visible_pairs * self.head_dim

    @property
    def moved_bytes(self) -> int:
        """The keys and values before the first query's window need not be read."""
        unseen = max(self.kv_len - self.q_len - (self.window or self.kv_len) + 1, 0)
        return self.nbytes - size_in_bytes(self.dtype, 2 * self.batch * self.kv_heads * unseen * self.head_dim)

    @property
    def label(self) -> str:
        heads = f"{self.heads}/{self.kv_heads}" if self.group_size > 1 else self.heads
        options = {
            "causal": self.causal,
            f"window {self.window}": self.window,
            f"mask {'×'.join(map(str, self.mask or ()))}": self.mask,
            "in float32": self.float32_mask,
            "lengths": self.kv_lengths,
            f"pages {self.page_size}": self.page_size,
            f"scale {self.scale}": self.scale,
            "joint": self.joint_qkv,
        }
        sizes = f"{self.batch}×{heads} {self.q_len}×{self.kv_len} d{self.head_dim}"
        return " ".join(("attention", sizes, self.layout, self.dtype, *filter(options.get, options)))

    @property
    def coordinates(self) -> tuple[float, ...]:
        """The head size limits the tiles that fit, and the rows that share their keys limit those that fill."""
        return (
            2.0 * math.log2(self.head_dim),
            0.7 * math.log2(min(self.q_len * self.group_size, _WIDEST_TILE)),
            0.4 * math.log2(self.batch * self.heads * self.q_len),
            0.5 * math.log2(self.visible_pairs / self.q_len),
            0.7 * math.log2(min(self.kv_len, _WIDEST_TILE)),
            0.3 * (self.group_size > 1),
            0.7 * self.causal,
            0.3 * bool(self.window),
            0.7 * bool(self.mask),
            0.2 * self.kv_lengths,
            0.5 * bool(self.page_size),
            4.0 * type_coordinate(self.dtype),
            0.1 * (self.dtype == "bfloat16"),
        )

    @property
    def features(self) -> Features:
        rows = self.batch * self.heads * self.q_len
        return Features(rows, self.q_len * self.group_size, self.head_dim, self.kv_len, size_in_bytes(self.dtype))

    def reference(self, inputs: Mapping[str, Block], sampler: Sampler) -> Sequence[Answers]:
        heads = min(max(_SAMPLED_ELEMENTS // (self.kv_len * self.head_dim), 3), 16) * (1 + sampler.thorough)
        parts = [
            self._head_reference(inputs, *divmod(int(head), self.heads), sampler.pick(self.q_len, 16))
            for head in sampler.pick(self.batch * self.heads, heads)
        ]
        indices, values, noise = (np.concatenate(part, axis=None) for part in zip(*parts, strict=True))
        return [Answers(indices, values, self.dtype, noise)]

    def _head_reference(
        self, inputs: Mapping[str, Block], batch: int, head: int, queries: Array
    ) -> tuple[Array, Array, Array]:
        """The places, the values and the tolerances of these queries' outputs in one head."""
        length = self.kv_len
        if self.kv_lengths:
            length = int(np.clip(inputs["kv_lengths"].at(np.array(batch)), 0, length))
        keys, channels = np.arange(length), np.arange(self.head_dim)
        holders, positions = np.array(batch), keys
        if self.page_size:
            holders = inputs["page_table"].at(batch * self.pages + keys // self.page_size)
            positions = keys % self.page_size

        def starts(name: str, holder: Array | int, head: int, positions: Array) -> Array:
            at = self.placement(name)
            return np.asarray(at.offset + holder * at.batch + head * at.head + positions * at.position)

        q = inputs[self.placement("q").tensor].runs(starts("q", batch, head, queries), channels)
        k, v = (
            inputs[self.placement(name).tensor].runs(
                starts(name, holders, head // self.group_size, positions), channels
            )
            for name in "kv"
        )
        scores = q @ k.T * self.softmax_scale
        largest = np.abs(scores).max(axis=1, keepdims=True, initial=1.0)
        if self.mask:
            by_batch, by_head, by_query = self.mask_strides
            scores += inputs["mask"].runs(batch * by_batch + head * by_head + queries * by_query, keys)
        if self.causal:
            behind = queries[:, None] + (length - self.q_len) - keys
            scores[(behind < 0) | (behind >= (self.window or self.kv_len))] = -np.inf
        weights = np.exp(scores - scores.max(axis=1, keepdims=True, initial=np.finfo(float).min))
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1.0)

        # Each weight errs by its rounding to the type and by float32's error in its score, and those errors add in
        # squares. Tensor cores truncate their sums, so that error grows with the length instead.
        in_float32 = DTYPES["float32"].roundoff * (largest * (math.sqrt(self.head_dim) + 8) + math.sqrt(length) + 32)
        in_type = DTYPES[self.dtype].roundoff + DTYPES["float32"].roundoff * length / 16 * (self.dtype != "float32")
        noise = (in_float32 + in_type) * np.sqrt(weights**2 @ v**2 + (weights @ v) ** 2)
        return starts("out", batch, head, queries)[:, None] + channels, weights @ v, noise

    @classmethod
    def random(cls, rng: random.Random) -> Mapping[str, Any]:
        batch, kv_heads = random_size(rng, 4), random_size(rng, 4)
        heads = kv_heads * rng.choice((1, 1, 2, 3, 4, 7))
        q_len = rng.choice((1, random_size(rng, 1500), 32 + random_size(rng, 1500), 32 + random_size(rng, 300)))
        kv_len = rng.choice((q_len, random_size(rng, 3000), 64 + random_size(rng, 3000)))
        causal, layout = rng.random() < 0.5, rng.choice(("BHSD", "BSHD"))
        page_size = rng.choice((1, 5, 8, 16, 16, 48, 256)) if rng.random() < 0.25 else None
        return {
            "op": "attention",
            **{"batch": batch, "heads": heads, "kv_heads": kv_heads, "q_len": q_len, "kv_len": kv_len},
            "head_dim": rng.choice((32, 64, 64, 128, 128, random_size(rng, 256, 8), random_size(rng, 600))),
            "dtype": rng.choice(("float32", "float16", "bfloat16")),
            "layout": layout,
            "scale": rng.choice((None, None, 0.5)),
            "causal": causal,
            "window": random_size(rng, kv_len) if causal and rng.random() < 0.4 else None,
            "mask": [rng.choice((1, size)) for size in (batch, heads, q_len)] if rng.random() < 0.35 else None,
            "float32_mask": rng.random() < 0.3,
            "kv_lengths": rng.random() < 0.35,
            "page_size": page_size,
            "joint_qkv": layout == "BSHD" and q_len == kv_len and not page_size and rng.random() < 0.6,
        }


OPERATOR = Attention
