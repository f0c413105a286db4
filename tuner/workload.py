"""Operator specs. Every spelling of a workload parses to one canonical value, which is its identity in the history."""

import json
import math
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    TypeAdapter,
    ValidationInfo,
    field_validator,
)

from warmtune._runtime.signature import Tensor as Tensor

MAX_DIMENSION = 2**31 - 1
MAX_WINDOW = 2**15
MAX_EPILOGUE_STEPS = 8
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1, "int32": 4, "uint8": 1}

_DTYPE_SPELLINGS = {
    "float32": ("fp32", "f32", "float", "single"),
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "int8": ("i8", "s8"),
}
_DTYPE_BY_SPELLING = {spelling: name for name, spellings in _DTYPE_SPELLINGS.items() for spelling in spellings}


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _upper(value: Any) -> Any:
    return value.strip().upper() if isinstance(value, str) else value


def _dtype(value: Any) -> Any:
    return _DTYPE_BY_SPELLING.get(_lower(value), _lower(value)) if isinstance(value, str) else value


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def _pair(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return (value, value)
    if len(value) != 2:
        raise ValueError(f"expected one number or [height, width], not {len(value)} numbers")
    return value


def _sides(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return (value,) * 4
    if len(value) not in (2, 4):
        raise ValueError(
            f"expected one number, [height, width] or [top, left, bottom, right], not {len(value)} numbers"
        )
    return tuple(value) * (4 // len(value))


def _brief(sides: tuple[int, ...]) -> str:
    """The shortest spelling of a pair or a padding."""
    while len(sides) > 1 and sides == sides[: len(sides) // 2] * 2:
        sides = sides[: len(sides) // 2]
    return "×".join(map(str, sides))


Number = BeforeValidator(_number)
"""Refuses true and false, which pydantic would take for 1 and 0."""
_Size = Annotated[int, Field(ge=1, le=MAX_DIMENSION), Number]
_Step = Annotated[int, Field(ge=1, le=MAX_WINDOW), Number]
_Margin = Annotated[int, Field(ge=0, le=MAX_WINDOW), Number]
_Pair = Annotated[tuple[_Step, _Step], BeforeValidator(_pair, json_schema_input_type=_Step | tuple[_Step, _Step])]
_Sides = Annotated[
    tuple[_Margin, _Margin, _Margin, _Margin],
    BeforeValidator(
        _sides, json_schema_input_type=_Margin | tuple[_Margin, _Margin] | tuple[_Margin, _Margin, _Margin, _Margin]
    ),
]
_EpilogueStep = Annotated[Literal["bias", "residual", "relu", "relu6", "gelu", "silu"], BeforeValidator(_lower)]


class Gemm(NamedTuple):
    """A workload seen as `batch` products of an m×k by a k×n matrix."""

    batch: int
    m: int
    n: int
    k: int


class _Operator(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @property
    def key(self) -> str:
        """The canonical text. Defaults are left out, so a field added later does not change a stored key."""
        return json.dumps(self.model_dump(mode="json", exclude_defaults=True), sort_keys=True, separators=(",", ":"))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The inputs in `main`'s order, then the output."""
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        """The bytes that the inputs and the output occupy."""
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def moved_bytes(self) -> int:
        """Those that a kernel has to read or write."""
        return self.nbytes


class _Product(_Operator):
    """What matmul and convolution share: a sum of products, then an epilogue."""

    dtype: Annotated[Literal["float32", "float16", "bfloat16", "int8"], BeforeValidator(_dtype)] = "float32"
    epilogue: Annotated[tuple[_EpilogueStep, ...], Field(max_length=MAX_EPILOGUE_STEPS)] = ()
    allow_tf32: bool = False
    constant_weights: bool = False

    @field_validator("epilogue")
    @classmethod
    def _check_epilogue(cls, steps: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        for step in steps:
            if step in ("bias", "residual") and steps.count(step) > 1:
                raise ValueError(f"{step} may appear only once")
            if info.data.get("dtype") == "int8" and step not in ("bias", "residual", "relu"):
                raise ValueError(f"int8 takes only bias, residual and relu, not {step}")
        return steps

    @field_validator("allow_tf32")
    @classmethod
    def _only_float32_has_tf32(cls, allowed: bool, info: ValidationInfo) -> bool:
        return allowed and info.data.get("dtype") == "float32"

    @property
    def out_dtype(self) -> str:
        return "int32" if self.dtype == "int8" else self.dtype

    @property
    def gemm(self) -> Gemm:
        raise NotImplementedError

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.gemm)

    @property
    def _options(self) -> tuple[str, ...]:
        """The end of the label."""
        return self.dtype, *("tf32",) * self.allow_tf32, *("constant",) * self.constant_weights, *self.epilogue

    def _tensors(self, a: tuple[int, ...], b: tuple[int, ...], out: tuple[int, ...], bias: int) -> tuple[Tensor, ...]:
        optional = (Tensor("bias", (bias,), self.out_dtype), Tensor("residual", out, self.out_dtype))
        return (
            Tensor("a", a, self.dtype),
            Tensor("b", b, self.dtype),
            *(tensor for tensor in optional if tensor.name in self.epilogue),
            Tensor("out", out, self.out_dtype),
        )


class Matmul(_Product):
    """`out = epilogue(a @ b)`, for each matrix of the batch."""

    op: Literal["matmul"]
    m: _Size
    n: _Size
    k: _Size
    batch: _Size = 1
    transpose_a: bool = False
    transpose_b: bool = False

    @property
    def gemm(self) -> Gemm:
        return Gemm(self.batch, self.m, self.n, self.k)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        lead = (self.batch,) if self.batch > 1 else ()
        a = (self.k, self.m) if self.transpose_a else (self.m, self.k)
        b = (self.n, self.k) if self.transpose_b else (self.k, self.n)
        return self._tensors(lead + a, lead + b, (*lead, self.m, self.n), self.n)

    @property
    def label(self) -> str:
        lead = f"{self.batch}× " if self.batch > 1 else ""
        layout = "NT"[self.transpose_a] + "NT"[self.transpose_b]
        return " ".join((f"matmul {lead}{self.m}×{self.n}×{self.k}", layout, *self._options))


class Conv2d(_Product):
    """A forward 2-D cross-correlation. `a` is the data and `b` the weights."""

    op: Literal["conv2d"]
    batch: _Size = 1
    height: _Size
    width: _Size
    in_channels: _Size
    out_channels: _Size
    stride: _Pair = (1, 1)
    padding: _Sides = (0, 0, 0, 0)
    dilation: _Pair = (1, 1)
    kernel: _Pair
    groups: _Size = 1
    layout: Annotated[Literal["NCHW", "NHWC"], BeforeValidator(_upper)] = "NCHW"

    @field_validator("groups")
    @classmethod
    def _check_groups(cls, groups: int, info: ValidationInfo) -> int:
        for name in ("in_channels", "out_channels"):
            if info.data.get(name, groups) % groups:
                raise ValueError(f"{groups} does not divide {name} ({info.data[name]})")
        return groups

    @field_validator("kernel")
    @classmethod
    def _check_kernel(cls, kernel: tuple[int, int], info: ValidationInfo) -> tuple[int, int]:
        for axis, name in enumerate(("height", "width")):
            if {name, "padding", "dilation"} <= info.data.keys():
                span = (kernel[axis] - 1) * info.data["dilation"][axis] + 1
                padded = info.data[name] + sum(info.data["padding"][axis::2])
                if span > padded:
                    raise ValueError(f"the filter spans {span}, more than the padded {name} of {padded}")
        return kernel

    @property
    def span(self) -> tuple[int, int]:
        """The height and width of input that one output sees."""
        return (self.kernel[0] - 1) * self.dilation[0] + 1, (self.kernel[1] - 1) * self.dilation[1] + 1

    @property
    def out_height(self) -> int:
        return (self.height + self.padding[0] + self.padding[2] - self.span[0]) // self.stride[0] + 1

    @property
    def out_width(self) -> int:
        return (self.width + self.padding[1] + self.padding[3] - self.span[1]) // self.stride[1] + 1

    @property
    def moved_bytes(self) -> int:
        """A stride longer than the filter skips inputs."""
        rows, columns = (
            min(self.height, self.out_height * self.kernel[0]),
            min(self.width, self.out_width * self.kernel[1]),
        )
        skipped = self.batch * self.in_channels * (self.height * self.width - rows * columns)
        return self.nbytes - skipped * ITEM_BYTES[self.dtype]

    @property
    def gemm(self) -> Gemm:
        pixels = self.batch * self.out_height * self.out_width
        taps = self.kernel[0] * self.kernel[1]
        return Gemm(self.groups, pixels, self.out_channels // self.groups, taps * self.in_channels // self.groups)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        def arrange(lead: int, channels: int, height: int, width: int) -> tuple[int, ...]:
            return (lead, channels, height, width) if self.layout == "NCHW" else (lead, height, width, channels)

        return self._tensors(
            arrange(self.batch, self.in_channels, self.height, self.width),
            arrange(self.out_channels, self.in_channels // self.groups, *self.kernel),
            arrange(self.batch, self.out_channels, self.out_height, self.out_width),
            self.out_channels,
        )

    @property
    def label(self) -> str:
        """The padding is shown unless it is the usual one, which centres the filter."""
        window = f"{self.kernel[0]}×{self.kernel[1]}" + (f"/{_brief(self.stride)}" if max(self.stride) > 1 else "")
        window += f" d{_brief(self.dilation)}" if max(self.dilation) > 1 else ""
        window += f" p{_brief(self.padding)}" if self.padding != tuple((s - 1) // 2 for s in self.span) * 2 else ""
        channels = f"{self.in_channels}→{self.out_channels}" + (f" g{self.groups}" if self.groups > 1 else "")
        image = f"{self.batch}×{self.height}×{self.width}"
        return " ".join(("conv2d", image, channels, window, self.layout, *self._options))


class Rowwise(_Operator):
    """Softmax, layer norm or RMS norm along each row."""

    op: Literal["softmax", "layer_norm", "rms_norm"]
    rows: _Size
    cols: _Size
    dtype: Annotated[Literal["float32", "float16", "bfloat16"], BeforeValidator(_dtype)] = "float32"
    eps: Annotated[float, Field(ge=0, le=1, allow_inf_nan=False), Number] = 1e-5

    @field_validator("eps")
    @classmethod
    def _canonical_eps(cls, eps: float, info: ValidationInfo) -> float:
        """Softmax has none, and -0.0 would have a key of its own."""
        return 1e-5 if info.data.get("op") == "softmax" else abs(eps)

    @property
    def out_dtype(self) -> str:
        return self.dtype

    @property
    def gemm(self) -> Gemm:
        return Gemm(1, self.rows, 1, self.cols)

    @property
    def flops(self) -> int:
        return {"softmax": 5, "layer_norm": 7, "rms_norm": 4}[self.op] * self.rows * self.cols

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        scales = {"softmax": (), "rms_norm": ("gamma",), "layer_norm": ("gamma", "beta")}[self.op]
        shape = (self.rows, self.cols)
        return (
            Tensor("x", shape, self.dtype),
            *(Tensor(name, (self.cols,), self.dtype) for name in scales),
            Tensor("out", shape, self.dtype),
        )

    @property
    def label(self) -> str:
        return f"{self.op} {self.rows}×{self.cols} {self.dtype}" + (f" eps {self.eps}" if self.eps != 1e-5 else "")


def _fold_op(value: Any) -> Any:
    return {**value, "op": _lower(value["op"])} if isinstance(value, dict) and "op" in value else value


Workload = Matmul | Conv2d | Rowwise
WorkloadField = Annotated[Workload, Discriminator("op"), BeforeValidator(_fold_op)]
"""`Workload` as a field of a pydantic model. In an error's location, the operator's name precedes the field's."""

_ADAPTER: TypeAdapter[Workload] = TypeAdapter(WorkloadField)


def parse_workload(fields: object) -> Workload:
    """The canonical workload for a decoded JSON object. Raises `pydantic.ValidationError`."""
    return _ADAPTER.validate_python(fields)
