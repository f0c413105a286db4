"""The types of a formula's fields, with the spellings that they accept."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    SerializerFunctionWrapHandler,
    model_serializer,
)

from tuner.ops.lib.fields import DTypeName, Number, Size, at_most
from tuner.ops.lib.notation.parser import MAX_AXES, MAX_NAME_CHARS

MAX_INPUTS = 32
MAX_OUTPUTS = 16
MAX_LINES = 64
MAX_NAMED = 128
"""The entries that `extents` or `fill` may have."""
_LARGEST_FLOAT = 3.4028235e38

Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARS)]
Shape = Annotated[tuple[Size, ...], Field(max_length=MAX_AXES)]
ElementType = Annotated[Literal["float32", "float16", "bfloat16", "int32", "int64", "bool"], DTypeName]


class FormulaInput(BaseModel):
    """An input's shape, and its type if that is not the formula's."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    shape: Shape
    dtype: ElementType | None = None

    @model_serializer(mode="wrap")
    def _shortest(self, handler: SerializerFunctionWrapHandler) -> Any:
        return handler(self) if self.dtype else handler(self)["shape"]


class FormulaOutput(BaseModel):
    """An output's name, and its type if that is not the formula's."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: Name
    dtype: ElementType | None = None

    @model_serializer(mode="wrap")
    def _shortest(self, handler: SerializerFunctionWrapHandler) -> Any:
        return handler(self) if self.dtype else self.name


def _input(value: Any) -> Any:
    return value if isinstance(value, dict | FormulaInput) else {"shape": value}


def _output(value: Any) -> Any:
    return value if isinstance(value, dict | FormulaOutput) else {"name": value}


def _lines(value: Any) -> Any:
    """One text may hold all the lines, apart by line breaks or semicolons."""
    return [line for line in re.split(r"[\r\n;]+", value) if line.strip()] if isinstance(value, str) else value


def _names(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _check_fill(value: float) -> float:
    if math.isnan(value) or _LARGEST_FLOAT < abs(value) < math.inf:
        raise ValueError('should be a number that float32 holds, "inf" or "-inf"')
    return value


def _fill_as_json(value: float) -> float | str:
    return str(value) if math.isinf(value) else value


InputField = Annotated[FormulaInput, BeforeValidator(_input, json_schema_input_type=Shape | FormulaInput)]
OutputField = Annotated[FormulaOutput, BeforeValidator(_output, json_schema_input_type=Name | FormulaOutput)]
FillValue = Annotated[
    float,
    BeforeValidator(Number.func, json_schema_input_type=float | Literal["inf", "-inf"]),
    AfterValidator(_check_fill),
    PlainSerializer(_fill_as_json),
]

Inputs = Annotated[dict[Name, InputField], at_most(MAX_INPUTS)]
Lines = Annotated[tuple[str, ...], Field(min_length=1), at_most(MAX_LINES), BeforeValidator(_lines)]
Outputs = Annotated[tuple[OutputField, ...], at_most(MAX_OUTPUTS), BeforeValidator(_names)]
Extents = Annotated[dict[Name, Size], at_most(MAX_NAMED)]
Fill = Annotated[dict[Name, FillValue], at_most(MAX_NAMED)]
