"""The bounded values that a study is made of. Requests and history files are checked by the same rules."""

import math
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, model_validator

from tuner.studies import knobs

MAX_TRIALS = 5000
MAX_MESSAGE = 2000
_LONGEST_TEXT = 200
_LARGEST_NUMBER = 2**64


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        if len(value) > _LONGEST_TEXT or not value.isprintable():
            raise ValueError(f"text should be printable, and at most {_LONGEST_TEXT} characters long")
    elif isinstance(value, int | float):
        if abs(value) > _LARGEST_NUMBER or math.isnan(value):
            raise ValueError("a number should be finite, and at most 2**64 in size")
    elif value is not None:
        raise ValueError("should be a number, text, true, false or null")
    return value


def _few_entries(value: Any) -> Any:
    """Refuse a large object before its entries are checked, since each of them could add an error."""
    if isinstance(value, dict) and len(value) > knobs.MAX_KNOBS:
        raise ValueError(f"it has {len(value):,} entries, and the limit is {knobs.MAX_KNOBS}")
    return value


FewEntries = BeforeValidator(_few_entries)
Name = Annotated[str, Field(min_length=1, max_length=_LONGEST_TEXT, pattern=r"^[^\x00-\x1f\x7f]*$")]
Value = Annotated[knobs.Value, PlainValidator(_plain, json_schema_input_type=knobs.Value)]
Settings = Annotated[dict[Name, Value], FewEntries]
Grid = Annotated[dict[Name, Annotated[list[Value], Field(min_length=1, fail_fast=True)]], FewEntries]
Latency = Annotated[float, Field(ge=1e-6, le=1e15, strict=True)]
Seconds = Annotated[float, Field(ge=0, le=1e9, strict=True)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class StudyBest(Strict):
    config: Settings
    latency_us: Latency


class StudySeed(Strict):
    """An earlier study whose fast configs were among the first to be tried."""

    study: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
    version: Name
    device: Name
    shape: Settings
    distance: Annotated[float, Field(ge=0)]


class Outcome(Strict):
    """What a caller found when it tried a config."""

    config: Settings
    latency_us: Latency | None = None
    status: str = Field(
        default="ok",
        pattern=r"^[a-z_]{1,32}$",
        description="Any other word than `ok` is a failure, such as `wrong`, `compile_error`, `crash` or `timeout`.",
    )
    message: str = ""
    seconds: Seconds | None = Field(default=None, description="How long it took to compile, check and time.")

    @model_validator(mode="after")
    def _check_latency(self) -> Self:
        if (self.status == "ok") != (self.latency_us is not None):
            raise ValueError("give either a latency_us, or a status other than ok")
        return self
