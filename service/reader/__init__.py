"""Reads workloads from the files that people keep. The format is detected from the content, never from the name."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from service.problems import ProblemError
from service.reader import miopen, table
from service.reader.skipped import Skipped
from service.reader.text import InputError, naming, open_file, whole_text
from tuner.ops import Workload

MAX_FILE_BYTES = 256 * 2**20
MAX_WORKLOADS = 500_000


def read_workloads(path: str) -> list[Workload]:
    """Return every workload in a file or a MetaSchedule log folder, in order. `-` is standard input.

    A fault is raised with its line and cause. What was skipped is reported on standard error.
    """
    name, skipped = "standard input" if path == "-" else path, Skipped()
    if path != "-" and Path(path).is_dir():
        from service.reader.metaschedule import read_log

        workloads = list(dict.fromkeys(logged.workload for logged in read_log(Path(path), skipped)))
    else:
        with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open_file(path) as file, naming(name):
            workloads = read_stream(file, skipped)
    if not workloads:
        raise ProblemError(422, "; ".join([f"{name} holds no workloads", *skipped.sentences()[:5]]))
    for sentence in skipped.sentences():
        print(f"warmtune: {name}: {sentence}", file=sys.stderr)
    return workloads


def read_stream(file: IO[bytes], skipped: Skipped) -> list[Workload]:
    workloads = list(itertools.islice(_read(whole_text(file, MAX_FILE_BYTES), skipped), MAX_WORKLOADS + 1))
    if len(workloads) > MAX_WORKLOADS:
        raise InputError(f"it is over the limit of {MAX_WORKLOADS:,} workloads", status=413)
    return workloads


def _read(text: str, skipped: Skipped) -> Iterator[Workload]:
    from service.reader import downloads, json_values  # The API must run without the rapidjson that these import.

    if json_values.is_json(text):
        return json_values.read_json(text)
    if delimiter := downloads.find_delimiter(text):
        return downloads.read_download(text, delimiter)
    if header := table.find_header(text):
        return table.read_table(text, header)
    if miopen.is_miopen(text):
        return miopen.read_miopen(text, skipped)
    raise InputError(
        "it is not JSON objects or an array of them, it has no MIOpenDriver commands, and none of its first "
        f"{table.MAX_TITLE_LINES} lines is a table's header, such as op,m,n,k"
    )
