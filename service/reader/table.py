"""Reads workloads from CSV or TSV: a header of field names, then one workload a row. An empty cell is the default."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from service.reader.fields import NAMES, field_name, tidy, unknown, workload_from
from service.reader.text import InputError, lines_of
from tuner.ops import OPERATORS, Workload

MAX_TITLE_LINES = 100
MAX_ROW_CHARS = 2**16
_DELIMITERS = ",\t;|"
_ROW_NUMBERS = ("", "unnamed: 0", "index")
"""The headers that pandas and spreadsheets give a first column that only counts the rows."""


_PLAIN_OPS = ("matmul", "conv2d")
"""The operators that a table may leave unnamed. Their variants have the same sizes, and must be named."""


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def find_header(text: str) -> Header | None:
    """Return the first line that has several field names and does not look like a title."""
    for number, line in enumerate(itertools.islice(lines_of(text[: 2**17]), MAX_TITLE_LINES + 1), 1):
        for delimiter in _DELIMITERS:
            names = _names(line.rstrip("\n").split(delimiter))
            if len(NAMES.intersection(names)) >= 3 and (
                names[0] in NAMES or "op" in names or set(names) - NAMES <= {"#", ""}
            ):
                return Header(number, delimiter, names)
    return None


def read_table(text: str, header: Header) -> Iterator[Workload]:
    names = _checked(header)
    implied = [] if "op" in names else [("op", _implied_op(header))]
    needed = max(column for column, name in enumerate(names) if name in NAMES) + 1
    unended = 0 if text.endswith("\n") else text.count("\n") + 1
    for line, cells in _rows(text, header):
        if not any(map(tidy, cells)) or _is_header_again(cells, header):
            continue
        if len(cells) < needed and line == unended:
            cause = f"the last row has {len(cells)} of {needed} cells and no line end; is the file cut short?"
            raise InputError(cause, line)
        for column, cell in enumerate(cells):
            if (column >= len(names) or not names[column]) and tidy(cell):
                hint = "; a value with a comma in it needs quotes" if header.delimiter == "," else ""
                raise InputError(f"cell {column + 1}, {tidy(cell)[:40]!r}, is under no header{hint}", line)
        pairs = [(name, cell) for name, cell in zip(names, cells, strict=False) if cell and name in NAMES]
        yield workload_from(implied + pairs, line, decimal_comma=header.delimiter == ";")


def _names(cells: list[str]) -> list[str]:
    """Return the header's field names, with `#` for each column that is to be ignored."""
    first, *rest = (field_name(tidy(cell[:200]).strip("\"'")) for cell in cells)
    if field_name(first.lstrip("# ")) in NAMES:  # the header as a comment, as NumPy writes it
        first = field_name(first.lstrip("# "))
    return ["#" if name.startswith("#") else name for name in ("#" if first.lower() in _ROW_NUMBERS else first, *rest)]


def _checked(header: Header) -> list[str]:
    for name in (name for name in header.names if name not in ("", "#")):
        if name not in NAMES:
            raise InputError(f"{unknown(name)}; to keep a column of notes, begin its header with #", header.line)
        if header.names.count(name) > 1:
            raise InputError(f"two columns are named {name}", header.line)
    return header.names


def _implied_op(header: Header) -> str:
    """Return the operator that a header without `op` stands for, as `m,n,k` stands for matmul."""
    for op in _PLAIN_OPS:
        fields = OPERATORS[op].model_fields
        required = {name for name, field in fields.items() if field.is_required()} - {"op"}
        if required <= NAMES.intersection(header.names) <= fields.keys():
            return op
    raise InputError("the header has no `op` column, and its fields are not just a matmul's or a conv2d's", header.line)


def _is_header_again(cells: list[str], header: Header) -> bool:
    """Return whether a row repeats the header, as it does where files were concatenated."""
    column = max(column for column, name in enumerate(header.names) if name in NAMES)
    return len(cells) > column and field_name(cells[column]) == header.names[column] and _names(cells) == header.names


def _rows(text: str, header: Header) -> Iterator[tuple[int, list[str]]]:
    lines = itertools.islice(lines_of(text), header.line, None)
    # In a first column of notes or numbers, `#3` is a value.
    comment = re.compile(r"\s*```" if header.names[0] == "#" else r"\s*(?:#|```)")
    if long := re.search(rf"(?m)^[^\n]{{{MAX_ROW_CHARS + 1}}}", text):
        line = text.count("\n", 0, long.start()) + 1
        raise InputError(f"the row is over the limit of {MAX_ROW_CHARS:,} characters", line, 413)
    rows = csv.reader(
        ("\n" if comment.match(line) else line for line in lines), delimiter=header.delimiter, skipinitialspace=True
    )
    line = header.line + 1
    try:
        for cells in rows:
            if any("\n" in cell.strip() for cell in cells):
                raise InputError("a quote that opens here is not closed on this line", line)
            yield line, cells
            line = header.line + rows.line_num + 1
    except csv.Error:
        raise InputError("a quote that opens here is never closed", line) from None
