"""The types of operators' fields, each with the spellings that it accepts."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WrapValidator

from tuner.ops.lib.symbolic import Symbolic
from warmtune._runtime.dtypes import DTYPES
from warmtune._runtime.signature import RANGED_FIELDS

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
    if (isinstance(value, dict) and "max" in value) or (isinstance(value, str) and ".." in value):
        raise ValueError(f"only {', '.join(RANGED_FIELDS[:-1])} and {RANGED_FIELDS[-1]} can be ranges")
    return value


def _for_each_axis(rank: int, spellings: str, *, ends: int = 1) -> Callable[[Any], Any]:
    """Reads one number, one for each axis or, with two `ends`, the beginning of each axis and then the end of each."""

    def expand(value: Any) -> Any:
        if not isinstance(value, list | tuple):
            return (value,) * (rank * ends)
        if len(value) not in (rank, rank * ends):
            raise ValueError(f"expected {spellings}, not {len(value)} numbers")
        return tuple(value) * (rank * ends // len(value))

    return expand


def at_most(limit: int) -> BeforeValidator:
    """Refuses a longer list or object before any of its items is looked at."""

    def check(value: Any) -> Any:
        if isinstance(value, list | tuple | dict) and len(value) > limit:
            raise ValueError(f"it may have at most {limit} items, not {len(value):,}")
        return value

    return BeforeValidator(check)


def shortest_spelling(sides: tuple[int, ...], rank: int) -> str:
    """A stride, a dilation or a padding of this many axes, as a label shows it."""
    count = next(count for count in (1, rank, len(sides)) if sides == sides[:count] * (len(sides) // count))
    return "×".join(map(str, sides[:count]))


Number = BeforeValidator(_number)
"""Refuses true and false, which pydantic would take for 1 and 0."""
Traceable = WrapValidator(lambda value, check: value if isinstance(value, Symbolic) else check(value))
"""Lets a size through while the planning of a range is traced."""
LowerCase = BeforeValidator(lower_case)
UpperCase = BeforeValidator(_upper_case)
DTypeName = BeforeValidator(canonical_dtype)

FloatType = Annotated[Literal["float32", "float16", "bfloat16"], DTypeName]
Size = Annotated[int, Field(ge=1, le=MAX_DIMENSION), Number, Traceable]
Step = Annotated[int, Field(ge=1, le=MAX_WINDOW), Number]
Margin = Annotated[int, Field(ge=0, le=MAX_WINDOW), Number]

_ONE = _for_each_axis(1, "one number")
_TWO = _for_each_axis(2, "one number or [height, width]")
_THREE = _for_each_axis(3, "one number or [depth, height, width]")
_ENDS = _for_each_axis(1, "one number or [beginning, end]", ends=2)
_SIDES = _for_each_axis(2, "one number, [height, width] or [top, left, bottom, right]", ends=2)
_FACES = _for_each_axis(3, "one number, [depth, height, width] or [front, top, left, back, bottom, right]", ends=2)
_TwoMargins = tuple[Margin, Margin]
_FourMargins = tuple[Margin, Margin, Margin, Margin]
_SixMargins = tuple[Margin, Margin, Margin, Margin, Margin, Margin]

Single = Annotated[tuple[Step], BeforeValidator(_ONE, json_schema_input_type=Step | tuple[Step])]
Pair = Annotated[tuple[Step, Step], BeforeValidator(_TWO, json_schema_input_type=Step | tuple[Step, Step])]
Triple = Annotated[
    tuple[Step, Step, Step], BeforeValidator(_THREE, json_schema_input_type=Step | tuple[Step, Step, Step])
]
SingleMargin = Annotated[tuple[Margin], BeforeValidator(_ONE, json_schema_input_type=Margin | tuple[Margin])]
MarginPair = Annotated[_TwoMargins, BeforeValidator(_TWO, json_schema_input_type=Margin | _TwoMargins)]
Ends = Annotated[_TwoMargins, BeforeValidator(_ENDS, json_schema_input_type=Margin | tuple[Margin] | _TwoMargins)]
Sides = Annotated[_FourMargins, BeforeValidator(_SIDES, json_schema_input_type=Margin | _TwoMargins | _FourMargins)]
Faces = Annotated[
    _SixMargins, BeforeValidator(_FACES, json_schema_input_type=Margin | tuple[Margin, Margin, Margin] | _SixMargins)
]
