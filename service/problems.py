"""Errors that are written for the user. Over HTTP they become RFC 9457 problem details; in a command, one line."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

MAX_ERRORS = 20
_PATTERNS = {
    "device": "should be auto, cuda, cpu, or an id from /v1/devices",
    "schedule": "should be a schedule's id",
    "cursor": "should be the `next` of the page before",
}


class ProblemError(Exception):
    """An error with an HTTP `status`. `errors` holds (field, message) for each part of the input that is at fault."""

    def __init__(
        self,
        status: int,
        detail: str,
        *,
        errors: Sequence[tuple[str, str]] = (),
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail
        self.errors = errors
        self.headers = headers

    @property
    def exit_status(self) -> int:
        return 2 if self.status in (400, 413, 422) else 1


def bad_field(field: str, message: str) -> ProblemError:
    return ProblemError(422, f"{field}: {message}", errors=[(field, message)])


def not_found(noun: str, wanted: str) -> ProblemError:
    return ProblemError(404, f"there is no {noun} {wanted[:80]!r}")


def invalid(errors: Iterable[Mapping[str, Any]]) -> ProblemError:
    """Return the problem that describes pydantic's `errors()`."""
    described = list(dict.fromkeys(map(_describe, errors)))[:MAX_ERRORS]
    detail = "; ".join(f"{field}: {message}" if field else message for field, message in described)
    return ProblemError(422, detail, errors=described)


def _describe(error: Mapping[str, Any]) -> tuple[str, str]:
    from service.workload_fields import FIELDS, OPS  # Here, so that `--help` does not wait for NumPy and pydantic.

    kind, location = error["type"], list(error["loc"])
    if kind == "json_invalid" and location[:1] == ["body"]:
        return "body", f"not valid JSON at character {location[-1]}: {error['ctx']['error']}"
    if len(location) > 1 and location[0] in ("body", "query", "path", "header"):
        del location[0]
    # pydantic names the member of the union that it tried, which is not a field.
    starts = {0, *(i + 1 for i, part in enumerate(location) if part == "workload")}
    starts |= {2} if location[:1] == ["workloads"] else set()
    tags = [i for i, part in enumerate(location[:-1]) if part in OPS and i in starts]
    location = [part for i, part in enumerate(location) if i not in tags]
    field = FIELDS.get(location[-2]) if len(location) > 1 else None
    if field and field.kind == "sizes" and isinstance(location[-1], int):
        del location[-1]  # one value stands for every side, and is not wrong once for each
    message = error["msg"].removeprefix("Value error, ")
    if kind.startswith("union_tag"):
        location.append("op")
        message = f"should be one of {', '.join(OPS)}"
    elif kind == "extra_forbidden":
        message = "unknown field"
    elif kind in ("model_attributes_type", "model_type"):
        message = "should be a JSON object"
    elif kind == "tuple_type":
        message = "should be a list"
    elif kind == "string_pattern_mismatch":
        message = _PATTERNS.get(location[-1], message)
    return ".".join(str(part)[:80] for part in location), message[:1].lower() + message[1:]
