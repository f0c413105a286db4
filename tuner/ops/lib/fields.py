"""The types of operators' fields, each with the spellings that it accepts."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from warmtune._runtime.dtypes import DTYPES

MAX_DIMENSION = 2**31 - 1
MAX_WINDOW = 2**15

_DTYPE_BY_SPELLING = {spelling: name for name, dtype in DTYPES.items() for spelling in dtype.spellings}


def lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _upper_case(value: Any) -> Any:
    return value.strip().upper() if isinstance(value, str) else value


def canonical_dtype(value: Any) -> Any:
    """Return the name of the type that a spelling such as `fp16` or `torch.float16` means."""
    if not isinstance(value, str):
        return value
    spelling = re.sub(r"^(torch|numpy|np|jnp|tf|tl)\.", "", lower_case(value))
    return _DTYPE_BY_SPELLING.get(spelling, spelling)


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


def at_most(limit: int) -> BeforeValidator:
    """Refuses a longer list or object before any of its items is looked at."""

    def check(value: Any) -> Any:
        if isinstance(value, list | tuple | dict) and len(value) > limit:
            raise ValueError(f"it may have at most {limit} items, not {len(value):,}")
        return value

    return BeforeValidator(check)


def shortest_spelling(sides: tuple[int, ...]) -> str:
    """A pair or a padding as a label shows it."""
    while len(sides) > 1 and sides == sides[: len(sides) // 2] * 2:
        sides = sides[: len(sides) // 2]
    return "×".join(map(str, sides))


Number = BeforeValidator(_number)
"""Refuses true and false, which pydantic would take for 1 and 0."""
LowerCase = BeforeValidator(lower_case)
UpperCase = BeforeValidator(_upper_case)
DTypeName = BeforeValidator(canonical_dtype)

FloatType = Annotated[Literal["float32", "float16", "bfloat16"], DTypeName]
Size = Annotated[int, Field(ge=1, le=MAX_DIMENSION), Number]
Step = Annotated[int, Field(ge=1, le=MAX_WINDOW), Number]
Margin = Annotated[int, Field(ge=0, le=MAX_WINDOW), Number]
Pair = Annotated[tuple[Step, Step], BeforeValidator(_pair, json_schema_input_type=Step | tuple[Step, Step])]
Sides = Annotated[
    tuple[Margin, Margin, Margin, Margin],
    BeforeValidator(
        _sides, json_schema_input_type=Margin | tuple[Margin, Margin] | tuple[Margin, Margin, Margin, Margin]
    ),
]
