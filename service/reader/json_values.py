"""Workloads as JSON: objects and arrays of objects, one after another. So JSON Lines is read too."""

import contextlib
import json
import re
from collections.abc import Iterator

from service.reader.fields import workload_from
from service.reader.text import InputError
from tuner.ops import Workload

_GAP = re.compile(r"(?:[\s\ufeff\u200b\x1a]++|(?:#|//|```)[^\n]*+|/\*.*?\*/)*+", re.DOTALL)
"""Space, comments, and the fence around what was copied from a page."""
_TOKEN = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|(?:#|//)[^\n]*+|,(?=\s*+[}\]])|[{}]')
_PLAIN_OBJECT = re.compile(r"\{[^{}#/]{0,4096}+\}")
_MAX_OBJECT_CHARS = 2**16


class _Pairs(list[tuple[str, object]]):
    """An object, with any names that occur twice."""


_DECODER = json.JSONDecoder(object_pairs_hook=_Pairs)


def is_json(text: str) -> bool:
    """Whether it opens as a workload or an array of them does, or holds nothing. A log may open with `[rank 0]`."""
    start = _past_gap(text, 0)
    if text.startswith("[", start):
        start = _past_gap(text, start + 1)
    return start == len(text) or text[start] in "{[]"


def read_json(text: str) -> Iterator[Workload]:
    """Arrays are walked here, an item at a time, so that each item has a line and none is held for longer."""
    position, counted, line = 0, 0, 1
    opened_on, comma_allowed = None, False
    while (position := _past_gap(text, position)) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        mark = text[position]
        if mark == "{":
            pairs, position = _object(text, position, line)
            yield workload_from(pairs, line)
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


def _object(text: str, start: int, line: int) -> tuple[_Pairs, int]:
    """A workload holds no other object, so it ends at the first `}` that is outside a string and a comment."""
    if plain := _PLAIN_OBJECT.match(text, start):
        with contextlib.suppress(ValueError, RecursionError):
            return _DECODER.decode(plain[0]), plain.end()
    pieces, position = [], start + 1
    for token in _TOKEN.finditer(text, position, start + _MAX_OBJECT_CHARS):
        if token[0] == "{":
            cause = "a `}` is missing, or an object lies inside this one; give the workloads alone, or in an array"
            raise InputError(cause, line)
        if token[0][0] in "#/,":  # a comment, or a comma with nothing after it
            pieces.append(text[position : token.start()])
            position = token.end()
        elif token[0] == "}":
            body = re.sub(r",(?=\s*+\}\Z)", "", "".join(("{", *pieces, text[position : token.end()])))
            try:
                return _DECODER.decode(body), token.end()
            except json.JSONDecodeError as error:
                raise InputError(f"not valid JSON: {error.msg.lower()}", line + error.lineno - 1) from None
            except (RecursionError, ValueError):
                raise InputError("a value is nested too deeply, or a number is too long", line) from None
    if len(text) > start + _MAX_OBJECT_CHARS:
        raise InputError(f"the workload is over the limit of {_MAX_OBJECT_CHARS:,} characters", line)
    raise InputError("not valid JSON: the object that begins here has no end; is the file cut short?", line)
