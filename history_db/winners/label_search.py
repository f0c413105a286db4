"""Turns the words of a search into conditions on workloads' labels."""

import re
from collections.abc import Iterator

import sqlalchemy as sa

from history_db.tables import workloads
from tuner.ops import OPERATORS
from tuner.ops.lib.fields import canonical_dtype
from warmtune._runtime.dtypes import DTYPES

_LABEL = sa.func.lower(sa.func.replace(workloads.c.label, "×", "x"))
_OP_BY_LETTERS = {op.replace("_", ""): op for op in OPERATORS}
_TIMES = re.compile(r"(?<=\d)\s*+[x×*]\s*+(?=\d)")


def conditions(search: str) -> Iterator[sa.ColumnElement[bool]]:
    """Yield the conditions for each word to occur, in any spelling that a workload file may use.

    Sizes and types match whole, so `64` does not find 640, and `float16` does not find bfloat16.
    """
    text = _TIMES.sub("x", search.lower()).replace("×", "x").replace("->", "→").replace("+", " ")
    for spelling in text.split():
        word = _OP_BY_LETTERS.get(re.sub("[_-]", "", spelling)) or canonical_dtype(spelling)
        yield _LABEL.contains(word, autoescape=True)  # This is far cheaper than the pattern, and rules out most rows.
        if word[:1].isdecimal() or word[-1:].isdecimal():
            before = "(^|[^0-9a-wyz])" if word[:1].isdecimal() or word in DTYPES else ""
            after = "($|[^0-9])" if word[-1].isdecimal() else ""
            yield _LABEL.regexp_match(before + re.escape(word) + after)
