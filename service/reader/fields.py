"""Turns fields as people write them into the values that a workload takes. An ambiguous value is refused."""

import difflib
import functools
import json
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from pydantic import ValidationError

from service.problems import invalid
from service.reader.text import InputError
from service.workload_fields import FIELDS, OPS, Kind
from tuner.ops import Workload, parse_workload
from warmtune._runtime.signature import RANGED_FIELDS

NAMES = frozenset(FIELDS)
_BY_LETTERS = {name.replace("_", ""): name for name in NAMES}
_OPS = {op.replace("_", ""): op for op in OPS}
_NOTHING = {"", "-", "–", "—", "none", "null"}
_UNAVAILABLE = {"n/a", "na", "#n/a", "nan"}
"""These marks are ignored under another operator's field. Under the operator's own, they mean a lost value."""
_MAX_VALUE_CHARS = 200
_MAX_NOTATION_CHARS = 2**16
_FORMULA_OF_X = re.compile(r"\bx\b")

_INVISIBLE = str.maketrans("\xa0\u202f\u2009", "   ", "\ufeff\u200b\x1a")
_JOINTS = re.compile(r"[\s_-]+")
_SPACED_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:[ '\u2019]\d{3})+(?:[.,]0+)?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:(?:,\d{3})+(?:\.0+)?|(?:\.\d{3})+(?:,0+)?)")
_RANGE = re.compile(r"(?P<min>.+?)\s*(?:\.{2,3}|…)\s*(?P<max>.+)")
"""A spreadsheet may turn the dots into an ellipsis."""
_MISSPELLED_RANGE = re.compile(r"\d+\s*(?:[-–:~]|to)\s*\d+|\d+\.\.|\.\.\d+|[\[{(].*")
_DECIMAL = re.compile(r"[+-]?\d+(?:[.,](\d*))?(?:e([+-]?\d{1,2}))?")


def tidy(text: str) -> str:
    return (text if text.isascii() and "\x1a" not in text else text.translate(_INVISIBLE)).strip()


@functools.lru_cache(maxsize=256)
def field_name(text: str) -> str:
    """Return the field that a spelling such as `In Channels` or `inChannels` means, or else the text itself."""
    return _BY_LETTERS.get(_JOINTS.sub("", tidy(text).lower()), tidy(text))


def unknown(name: str) -> str:
    close = difflib.get_close_matches(name[:80].lower(), NAMES, 1, 0.7)
    return f"{name[:80]}: unknown field" + (f" (did you mean {close[0]}?)" if close else "")


def workload_from(pairs: Iterable[tuple[str, Any]], line: int, *, decimal_comma: bool = False) -> Workload:
    """Return the workload that (name, value) pairs describe.

    `decimal_comma` says that the file may come from a place where 1,5 is one and a half.
    """
    fields: dict[str, Any] = {}
    unavailable = []
    for spelling, given in pairs:
        if (name := field_name(spelling)) not in NAMES:
            raise InputError(unknown(name), line)
        if isinstance(given, str | float) and str(given).strip().lower() in _UNAVAILABLE:
            unavailable.append(name)
            continue
        try:
            value = value_from_text(name, given, decimal_comma) if isinstance(given, str) else given
        except ValueError as error:
            raise InputError(f"{name}: {error}", line) from None
        if value is not None and fields.setdefault(name, value) != value:
            raise InputError(f"{name} is given twice, with different values", line)
    try:
        workload = parse_workload(fields)
    except ValidationError as error:
        raise InputError(invalid(_explained(entry, fields) for entry in error.errors()).detail, line) from None
    for name in unavailable:
        if name in workload.request_fields() and FIELDS[name].kind != "words":
            raise InputError(f"{name}: it is marked as not available; give a value, or none for the default", line)
    return workload


def _explained(error: Any, fields: dict[str, Any]) -> dict[str, Any]:
    if error["type"] == "extra_forbidden":
        return {**error, "type": "", "msg": f"{fields['op']} has no such field"}
    if error["type"] == "union_tag_invalid":
        expected = f"should be one of {', '.join(OPS)}, not {str(fields['op'])[:40]!r}"
        return {"type": "", "loc": ["op"], "msg": expected}
    if error["type"].endswith(("_parsing", "literal_error", "from_float")):
        return {**error, "msg": f"{error['msg']}, not {str(error['input'])[:40]!r}"}
    return dict(error)


@functools.lru_cache(maxsize=4096)
def value_from_text(name: str, text: str, decimal_comma: bool = False) -> Any:
    """Return the value of a field as it was typed, or None for its default. Raises `ValueError` with the cause."""
    text, kind = tidy(text), FIELDS[name].kind
    is_notation = kind == "json" or (kind in ("words", "choice") and _FORMULA_OF_X.search(text) is not None)
    if len(text) > (limit := _MAX_NOTATION_CHARS if is_notation else _MAX_VALUE_CHARS):
        raise ValueError(f"the value is over the limit of {limit:,} characters")
    if is_notation and text.lower() not in _NOTHING:
        return _notation(text, kind)
    # A spreadsheet keeps a number as text with ="64" or '64.
    text = re.sub(r"""^="(.*)"$|^'(.*?)'?$""", lambda found: found[1] or found[2] or "", text.lower()).strip()
    if text in _NOTHING:
        return None
    if name in RANGED_FIELDS and _MISSPELLED_RANGE.fullmatch(text):
        raise ValueError(f"should be a whole number or a range such as 1..8192, not {text!r}")
    if kind == "size":
        return _size(text, decimal_comma)
    if kind == "sizes":
        return _several(text, decimal_comma)
    if kind == "flag":
        return re.sub(r"(?<=^[01])[.,]0+$", "", text)
    if kind == "words":
        return tuple(re.findall(r"""[^\s+,;|\[\]()'"]+""", text))
    if kind == "number":
        return text.replace(",", ".").replace("\u2212", "-")
    return _OPS.get(_JOINTS.sub("", text), text) if name == "op" else text


def _notation(text: str, kind: Kind) -> Any:
    """Return a value that holds formulas or their names. Its case is kept, and a list or an object is JSON."""
    if text.startswith(("[", "{")):
        try:
            return json.loads(text if '"' in text else text.replace("'", '"'))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"not valid JSON: {error}") from None
    if kind != "words":
        return text
    steps, depth = [""], 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if character in ",;" and not depth:
            steps.append("")
        else:
            steps[-1] += character
    return tuple(filter(str.strip, steps))


def whole_number(text: str, decimal_comma: bool = False) -> int:
    digits = text
    if _SPACED_THOUSANDS.fullmatch(text):
        digits = re.sub(r"[ '\u2019]", "", text)
    elif _THOUSANDS.fullmatch(text):
        mark = re.findall("[.,]", text)
        if mark == ["."] or (mark == [","] and decimal_comma):
            plain = text.replace(mark[0], "")
            raise ValueError(
                f"the {mark[0]!r} in {text!r} may mark thousands or decimals; if it is {plain}, write that"
            )
        digits = text.replace(mark[0], "")
    number = _DECIMAL.fullmatch(digits)
    if number is None or (value := Decimal(digits.replace(",", "."))) != int(value):
        raise ValueError(f"should be a whole number, not {text!r}")
    if number[1] and number[2] and int(number[2]) > len(number[1]):
        raise ValueError(f"{text!r} may have been rounded by a spreadsheet; write all its digits")
    return int(value)


def _size(text: str, decimal_comma: bool) -> int | dict[str, int]:
    if ends := _RANGE.fullmatch(text):
        return {end: whole_number(number, decimal_comma) for end, number in ends.groupdict().items()}
    return whole_number(text, decimal_comma)


def _several(text: str, decimal_comma: bool) -> Any:
    if re.fullmatch(r"\d+,00+", text):
        return whole_number(text, decimal_comma)
    if decimal_comma and re.fullmatch(r"\d+,0", text):
        first = text.partition(",")[0]
        raise ValueError(f"{text!r} may be one number or two; write {first} or {first}x0")
    numbers = [_size(part, False) for part in re.split(r"\s*[x×*,;]\s*|\s+", text.strip("[]() "))]
    return numbers[0] if len(numbers) == 1 else tuple(numbers)
