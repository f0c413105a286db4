"""Reads workloads from JSON: objects and arrays of objects, one after another, which includes JSON Lines."""

import re
from collections.abc import Iterator
from typing import Any

import rapidjson

from service.reader.fields import NAMES, field_name, workload_from
from service.reader.text import InputError
from tuner.ops import Workload

_MAX_OBJECT_CHARS = 2**16
_GAP = re.compile(r"(?:[\s\ufeff\u200b\x1a]++|(?:#|//|```)[^\n]*+|/\*.*?\*/)*+", re.DOTALL)
"""Matches space, comments, and the code fence around text that was copied from a page."""
_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_UP_TO_BRACE = re.compile(rf'(?:[^"#/{{}}]++|{_STRING}|(?:#|//)[^\n]*+|/\*(?s:.*?)(?:\*/|\Z)|/)*+([{{}}])')
_STRING_OR_HASH = re.compile(rf"({_STRING})|#")
_NOT_WORKLOADS = (
    'it is JSON, but not a file of workloads: each workload is an object with an "op", such as '
    '{"op": "matmul", "m": 64, "n": 64, "k": 64}, given alone or in an array'
)


class _Pairs(list[tuple[str, Any]]):
    """A JSON object as (name, value) pairs, which keeps a name that occurs twice."""


class _Decoder(rapidjson.Decoder):
    def start_object(self) -> _Pairs:
        return _Pairs()


# This parser allows comments and trailing commas, and repairs nothing else.
_DECODE = _Decoder(parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS)


def is_json(text: str) -> bool:
    """Return whether the text is empty or opens as JSON workloads do. A log that opens with `[rank 0]` does not."""
    start = _past_gap(text, 0)
    if text.startswith("[", start):
        start = _past_gap(text, start + 1)
    return start == len(text) or text[start] in "{[]"


def read_json(text: str) -> Iterator[Workload]:
    """Yield each workload. Objects are parsed one at a time, so that a fault has a line and memory stays small."""
    position, counted, line = 0, 0, 1
    opened_on, comma_allowed = None, False
    while (position := _past_gap(text, position)) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        mark = text[position]
        if mark == "{":
            end = _end_of_object(text, position, line)
            yield _workload(text[position:end], line)
            position = end
        elif mark == "[" and opened_on is None:
            opened_on = line
        elif mark == "]" and opened_on is not None:
            opened_on = None
        elif mark == "[":
            raise InputError("an array may hold only workloads, not other arrays", line)
        elif mark != "," or not comma_allowed:
            found = text[position : position + 40].partition("\n")[0]
            raise InputError(f"expected a workload, which is a JSON object, not {found!r}", line)
        position += mark != "{"
        comma_allowed = mark == "{"
    if opened_on is not None:
        raise InputError("the array that begins here has no end; is the file cut short?", opened_on)


def _past_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    assert gap is not None
    return gap.end()


def _end_of_object(text: str, start: int, line: int) -> int:
    """Return the position after the brace that closes the object at `start`."""
    position, depth = start + 1, 1
    while brace := _UP_TO_BRACE.match(text, position, start + _MAX_OBJECT_CHARS):
        position, depth = brace.end(), depth + (1 if brace[1] == "{" else -1)
        if depth == 0:
            return position
    if len(text) <= start + _MAX_OBJECT_CHARS:
        cause = "not valid JSON: the object that begins here has no end; is a `}` missing, or the file cut short?"
        raise InputError(cause, line)
    first_name = re.compile(_STRING).match(text, _past_gap(text, start + 1))
    if first_name and field_name(first_name[0][1:-1][:200]) not in NAMES:
        raise InputError(_NOT_WORKLOADS, line)
    raise InputError(f"the workload is over the limit of {_MAX_OBJECT_CHARS:,} characters, or a `}}` is missing", line)


def _workload(source: str, line: int) -> Workload:
    if "#" in source:  # The parser knows `//` comments, but not `#` comments.
        source = _STRING_OR_HASH.sub(lambda found: found[1] or "//", source)
    try:
        pairs = _DECODE(source)
        if source.count("{") > 1:
            pairs = [(name, _plain(value, line)) for name, value in pairs]
    except rapidjson.JSONDecodeError as error:
        offset, _, cause = str(error).removeprefix("Parse error at offset ").partition(": ")
        lines_before = source.encode()[: int(offset)].count(b"\n")
        raise InputError(f"not valid JSON: {cause.lower().rstrip('.')}", line + lines_before) from None
    except (RecursionError, ValueError):
        raise InputError("a value is nested too deeply, or a number is too long", line) from None
    if not any(field_name(name) in NAMES for name, _ in pairs):
        raise InputError(_NOT_WORKLOADS, line)
    return workload_from(pairs, line)


def _plain(value: Any, line: int) -> Any:
    """Return a field's value with the objects inside it as dictionaries."""
    if not isinstance(value, _Pairs):
        return [_plain(item, line) for item in value] if isinstance(value, list) else value
    members: dict[str, Any] = {}
    for name, item in value:
        plain = _plain(item, line)
        if name in members and members[name] != plain:
            raise InputError(f"{name[:80]} is given twice, with different values", line)
        members[name] = plain
    return members
