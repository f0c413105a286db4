"""What a kernel's library takes. The compiler, the checker, the model linker and the client all go by it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeVar

from warmtune._runtime.dtypes import size_in_bytes

ALIGNMENT = 16
"""The bytes to which the arguments of a newly built library must be aligned."""
RANGED_FIELDS = ("m", "rows", "batch", "q_len", "kv_len")
RANGE_AS_TEXT = re.compile(r"\s*(\d{1,10})\s*\.\.\s*(\d{1,10})\s*")
"""The fields that may be ranges, and the spelling `1..8192`. The client needs both while the service is down."""

Role = Literal["input", "constant", "packed", "output", "workspace"]
Value = TypeVar("Value")


@dataclass(frozen=True)
class Tensor:
    """The name, shape and element type of a dense, row-major array."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return size_in_bytes(self.dtype, self.size)


@dataclass(frozen=True)
class Argument(Tensor):
    """One argument of `main` or `prepare`."""

    role: Role
    any_count: bool = False
    """Whether the first axis may have any size, as that of a pool of pages may."""

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        any_count = fields.get("any_count", False)
        return cls(fields["name"], tuple(fields["shape"]), fields["dtype"], fields["role"], any_count)


@dataclass(frozen=True)
class RangedAxis:
    """An axis of an argument whose extent is a ranged size divided by `step`, rounded up."""

    argument: str
    axis: int
    step: int


@dataclass(frozen=True)
class SizeRange:
    """A size that a library takes from its arguments' shapes. The first of its axes tells it most exactly."""

    name: str
    min: int
    max: int
    axes: tuple[RangedAxis, ...]

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        axes = tuple(RangedAxis(each["argument"], each["axis"], each["step"]) for each in fields["axes"])
        return cls(fields["name"], fields["min"], fields["max"], axes)

    def size_for(self, extent: int) -> int:
        """Give the size that this extent of the first axis means. It may lie outside the range."""
        step = self.axes[0].step
        return self.max if step > 1 and extent == (self.max + step - 1) // step else extent * step


@dataclass(frozen=True)
class Signature:
    """The arguments of a library's functions, in order.

    `main` takes the inputs, the outputs and then a workspace. With constant weights, `prepare` takes the constant
    inputs and writes `packed`, which replaces them in `main` at the first one's place. Otherwise `prepare` is empty.
    """

    main: tuple[Argument, ...]
    prepare: tuple[Argument, ...]
    inputs: tuple[str, ...]
    """The names of all the operator's inputs, constant or not, in the order in which a caller gives them."""
    alignment: int
    ranges: tuple[SizeRange, ...] = ()
    """The sizes that may differ from call to call. The arguments' shapes are those at the end of each range."""

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """Read the `signature` of a schedule. Fields that a newer service adds are passed over."""
        main, prepare = (tuple(map(Argument.from_json, fields[function])) for function in ("main", "prepare"))
        ranges = tuple(map(SizeRange.from_json, fields.get("ranges", ())))
        return cls(main, prepare, tuple(fields["inputs"]), fields["alignment"], ranges)

    def at(self, sizes: Sequence[int]) -> Self:
        """Give the signature of one call, which has a size for each range."""
        shapes = {argument.name: list(argument.shape) for argument in self.main}
        for ranged, size in zip(self.ranges, sizes, strict=True):
            for each in ranged.axes:
                shapes[each.argument][each.axis] = (size + each.step - 1) // each.step
        return replace(self, main=tuple(replace(each, shape=tuple(shapes[each.name])) for each in self.main), ranges=())

    def __getitem__(self, name: str) -> Argument:
        return {argument.name: argument for argument in (*self.main, *self.prepare)}[name]

    @property
    def constants(self) -> tuple[Argument, ...]:
        return self.prepare[:-1]

    @property
    def outputs(self) -> tuple[Argument, ...]:
        return tuple(argument for argument in self.main if argument.role == "output")

    @property
    def packed(self) -> Argument | None:
        return self.prepare[-1] if self.prepare else None

    @property
    def workspace(self) -> Argument:
        return self.main[-1]


def in_order(arguments: Sequence[Argument], values: Mapping[str, Value]) -> list[Value]:
    """The values to pass to a function, picked by its arguments' names."""
    return [values[argument.name] for argument in arguments]
