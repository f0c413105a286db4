"""Reads a history file a line at a time, and checks each record and what it refers to."""

import json
from collections.abc import Iterator
from typing import IO

from pydantic import ValidationError
from pydantic_core import from_json

from history_db.archive import format as records
from service.problems import invalid
from service.reader.text import InputError, numbered_lines

MAX_RECORD_VALUES = 500_000
MAX_RECORD_FIELDS = 10_000


def read_history(file: IO[bytes]) -> Iterator[records.Record]:
    """Yield the file's records. The file is known to be valid only once the last one has been yielded."""
    lines = numbered_lines(file)
    number, line = next(lines, (1, ""))
    _check_header(line, number)
    known = _Known()
    for count, (number, line) in enumerate(lines):
        record = _parse(line, number)
        if isinstance(record, records.End):
            if record.records != count:
                raise InputError(f"{record.records:,} records were written, but {count:,} are here", number)
            if more := next(lines, None):
                raise InputError("there is more after the last record; import each file by itself", more[0])
            return
        known.check(record, number)
        yield record
    raise InputError("the file is cut short: its last record is missing", number)


def _check_header(line: str, number: int) -> None:
    try:
        header = json.loads(line[:1000])
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or header.get("format") != records.FORMAT:
        raise InputError("it is neither a file that `warmtune export` wrote, nor a MetaSchedule log folder")
    if header.get("version") not in range(1, records.VERSION + 1):
        version = f"{header.get('version')!r}"[:40]
        raise InputError(f"its format has version {version}; this warmtune reads up to {records.VERSION}", number)


def _parse(line: str, number: int) -> records.Record | records.End:
    if len(line) > MAX_RECORD_FIELDS:
        _check_size(line, number)
    try:
        return records.LINE.validate_python(from_json(line))
    except ValidationError as error:
        errors = error.errors(include_url=False)[:3]
        no_record = f"expected a record, whose type is one of {', '.join(records.KINDS)}"
        raise InputError(invalid(errors).detail if errors[0]["loc"] else no_record, number) from None
    except ValueError as error:
        raise InputError(f"not valid JSON, or cut short: {str(error).replace('line 1 ', '')}", number) from None


def _check_size(line: str, number: int) -> None:
    """Bound a record by counting its punctuation, since parsing takes far more memory than the text does."""
    if sum(map(line.count, ",[{")) > MAX_RECORD_VALUES:
        raise InputError(f"the record is over the limit of {MAX_RECORD_VALUES:,} values", number, 413)
    if line.count(":") > MAX_RECORD_FIELDS:
        raise InputError(f"the record is over the limit of {MAX_RECORD_FIELDS:,} fields", number, 413)


class _Known:
    """The numbers and ids seen so far, which are all of a file that is kept in memory."""

    def __init__(self) -> None:
        self._names: dict[str, set[int | str]] = {kind: set() for kind in records.KINDS}

    def check(self, record: records.Record, line: int) -> None:
        fields = vars(record)
        wanted = [
            (kind, fields[kind]) for kind in ("device", "schedule", "job", "study") if fields.get(kind) is not None
        ]
        if isinstance(fields.get("workload"), int):
            wanted.append(("workload", fields["workload"]))
        if isinstance(record, records.ModelRecord):
            wanted += [("workload", layer.workload) for layer in record.layers] + [("job", id) for id in record.jobs]
        for kind, name in wanted:
            if name not in self._names[kind]:
                raise InputError(f"it refers to {kind} {name}, which does not come before it", line)
        if record.type in ("device", "workload", "schedule", "job", "model", "study"):
            if (name := fields["id" if "id" in fields else "number"]) in self._names[record.type]:
                raise InputError(f"{record.type} {name} occurs twice", line)
            self._names[record.type].add(name)
