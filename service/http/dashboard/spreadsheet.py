"""CSV downloads that a spreadsheet opens as data, never as formulas."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import TypeVar

from fastapi.responses import StreamingResponse

from history_db.pages import Page

Item = TypeVar("Item")
# Where the list separator is a semicolon, a spreadsheet also starts a cell after each one, inside quotes or not.
_FORMULA = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[ "]*[=+\-@])""")


def download(
    name: str, columns: Mapping[str, Callable[[Item], object]], read: Callable[[str | None], Page[Item]]
) -> StreamingResponse:
    """Stream a CSV file of every page of items. `read` returns the page at a cursor."""

    def lines(page: Page[Item]) -> Iterator[str]:
        yield "\ufeff" + ",".join(columns) + "\r\n"  # Without a byte-order mark, Excel misreads × and →.
        while True:
            text = io.StringIO()
            csv.writer(text).writerows([_cell(value(item)) for value in columns.values()] for item in page.items)
            yield text.getvalue()
            if page.next is None:
                return
            page = read(page.next)

    headers = {"Content-Disposition": f'attachment; filename="{name}.csv"', "Cache-Control": "no-store"}
    return StreamingResponse(lines(read(None)), headers=headers, media_type="text/csv")


def _cell(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat(timespec="seconds")
    return _FORMULA.sub("'", value) if isinstance(value, str) else value
