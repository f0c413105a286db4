"""A workload as the client sees it: JSON to send, a key for the cache, and a label for messages."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic_core import to_json

from warmtune import _released
from warmtune._errors import RefusedError

_LONGEST_LABEL = 200
_MARK = 2_000_000_011
"""A size that stands in for a range while a label is made."""


class Workload:
    """The fields that a caller gave. They are sent as they are, and the service decides whether they are valid."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        if not isinstance(given, Mapping):
            raise RefusedError("workload: should be a JSON object")
        try:
            self.fields: dict[str, Any] = json.loads(to_json(dict(given), fallback=_plain, inf_nan_mode="strings"))
        except ValueError as error:
            raise RefusedError(f"workload: cannot be written as JSON: {error}") from None
        self.released: _released.Fields | None = None
        """The canonical fields, if this is a valid workload of one of the released operators."""
        self.fault: str | None = None
        """What the released operators' rules find wrong with it."""
        try:
            self.released = _released.parse(self.fields)
        except ValueError as error:
            self.fault = str(error)

    @property
    def key(self) -> str:
        """The text under which answers are cached. All spellings of a released workload have the same."""
        fields = _released.without_defaults(self.released) if self.released else self.fields
        return json.dumps(fields, sort_keys=True, separators=(",", ":"))

    @property
    def label(self) -> str:
        if self.released:
            return _released.label(self.released)
        ranges = {name: value for name, value in self.fields.items() if _shown(value) != value}
        marks = {name: _MARK + place for place, name in enumerate(ranges)}
        if marks and (marked := Workload(self.fields | marks)).released:
            label = marked.label
            for name, mark in marks.items():
                label = label.replace(str(mark), _shown(ranges[name]))
            return label
        settings = " ".join(f"{name}={_shown(value)}" for name, value in self.fields.items() if name != "op")
        return f"{self.fields.get('op')} {settings}"[:_LONGEST_LABEL]

    @property
    def has_independent_rows(self) -> bool:
        """Whether each row of the first input gives one row of the output, so that leading axes may fold into rows."""
        op = str(self.fields.get("op"))
        return op in _released.ROWWISE or (op.endswith("matmul") and not self.fields.get("transpose_a"))

    def refuse_if_invalid(self) -> None:
        """Judge the workload by the released operators' rules, for a caller that cannot ask the service."""
        if self.fault is not None:
            raise RefusedError(f"workload: {self.fault}") from None


def _shown(value: Any) -> Any:
    return "{min}..{max}".format_map(value) if isinstance(value, dict) and value.keys() == {"min", "max"} else value


def _plain(value: Any) -> Any:
    """Convert a value that JSON has no form for, such as a NumPy integer or type."""
    if isinstance(value, type):
        return value.__name__
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Iterable) else str(value)
