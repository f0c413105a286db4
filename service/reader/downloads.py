"""Reads the dashboard's own CSV downloads, such as schedules.csv, whose `workload` column holds JSON."""

import csv
from collections.abc import Iterator

from service.reader.fields import tidy
from service.reader.json_values import read_json
from service.reader.text import InputError, lines_of
from tuner.ops import Workload


def find_delimiter(text: str) -> str | None:
    """Return the delimiter if the first line is the header of a download. A spreadsheet may have changed it."""
    first_line = text[:4096].partition("\n")[0]
    return next((mark for mark in ",;\t" if {"label", "workload"} <= set(_names(first_line.split(mark)))), None)


def read_download(text: str, delimiter: str) -> Iterator[Workload]:
    rows = csv.reader(lines_of(text), delimiter=delimiter)
    try:
        header = _names(next(rows))
        if "workload" not in header:
            raise InputError("a quote in the header is not closed", 1)
        column = header.index("workload")
        for cells in rows:
            if any(map(tidy, cells)) and _names(cells) != header:
                yield _workload(cells[column] if column < len(cells) else "", rows.line_num)
    except csv.Error as error:
        raise InputError(f"not valid CSV: {error}", rows.line_num) from None


def _names(cells: list[str]) -> list[str]:
    return [tidy(cell).strip('"').lower() for cell in cells]


def _workload(cell: str, line: int) -> Workload:
    try:
        found = list(read_json(cell))
    except InputError as error:
        raise InputError(str(error), line) from None
    if len(found) != 1:
        raise InputError("the `workload` cell should hold one workload as JSON", line)
    return found[0]
