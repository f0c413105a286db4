"""Turns a file into text, whether it is gzipped or not, in UTF-8, UTF-16, UTF-32 or Windows-1252."""

import codecs
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from service.problems import ProblemError

MAX_LINE_CHARS = 2**25
MAX_SKIPPED_CHARS = 2**20
"""The limit on blank lines and comments in a row. A small gzipped file can hold gigabytes of them."""

_GZIP = b"\x1f\x8b"
_NOT_TEXT = {b"PK\x03\x04": "a zip archive or a workbook", b"\xd0\xcf\x11\xe0": "a workbook"}


def _as_windows_1252(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("windows-1252", _as_windows_1252)


class InputError(Exception):
    """A fault in a file. The caller that knows the file's name adds it to the message, with `naming`."""

    def __init__(self, cause: str, line: int | None = None, status: int = 422) -> None:
        super().__init__(cause)
        self.line, self.status = line, status


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Turn an `InputError` into a `ProblemError` whose message starts with the file's name and the line."""
    try:
        yield
    except InputError as error:
        raise ProblemError(error.status, f"{name}{f', line {error.line}' if error.line else ''}: {error}") from None


def open_file(path: str) -> IO[bytes]:
    try:
        return Path(path).open("rb")
    except OSError as error:
        raise ProblemError(400, f"cannot read {path}: {error.strerror}") from None


def whole_text(file: IO[bytes], limit: int) -> str:
    """Return the file's text, of at most `limit` characters. Every line ends in `\\n`, except perhaps the last."""
    pieces, size = [], 0
    with _decoded(file) as stream:
        while piece := stream.read(2**20):
            if "\0" in piece:
                raise InputError("it is not a text file", status=400)
            if (size := size + len(piece)) > limit:
                raise InputError(f"it is over the limit of {limit // 2**20} MiB", status=413)
            pieces.append(piece)
    return "".join(pieces)


def lines_of(text: str) -> Iterator[str]:
    """Yield the lines with their ends. `splitlines` would copy them all at once, and split at other characters too."""
    return (found[0] for found in re.finditer(r"[^\n]*\n|[^\n]+", text))


def numbered_lines(file: IO[bytes]) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank or a comment, stripped and with its number, as the file is read."""
    skipped_chars = 0
    with _decoded(file) as stream:
        for number in itertools.count(1):
            if not (line := stream.readline(MAX_LINE_CHARS + 1)):
                return
            if len(line) > MAX_LINE_CHARS:
                raise InputError(f"the line is over the limit of {MAX_LINE_CHARS // 2**20} MiB", number, 413)
            content = line.strip(" \t\n\xa0\ufeff\x1a")
            if content and not content.startswith(("#", "//")):
                skipped_chars = 0
                yield number, content
            elif (skipped_chars := skipped_chars + len(line)) > MAX_SKIPPED_CHARS:
                limit = f"{MAX_SKIPPED_CHARS // 2**20} MiB"
                raise InputError(f"the blank lines and comments in a row are over the limit of {limit}", number, 413)


@contextmanager
def _decoded(file: Any) -> Iterator[IO[str]]:
    """Give the file as a text stream, and leave the file open afterwards.

    The encoding follows from the first four bytes. Statistical detectors take some short UTF-8 files for UTF-16.
    """
    buffered, text = io.BufferedReader(file, 2**16), None
    try:
        content: Any = gzip.GzipFile(fileobj=buffered) if buffered.peek(2).startswith(_GZIP) else buffered
        if (head := content.peek(4)[:4]) in _NOT_TEXT:
            raise InputError(f"it is {_NOT_TEXT[head]}, not a text file; save a sheet as CSV", status=400)
        yield (text := io.TextIOWrapper(content, json.detect_encoding(head), "windows-1252"))
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError("its compressed data is damaged or cut short", status=400) from None
    finally:
        for wrapper in (text, buffered):
            if wrapper and not file.closed:
                wrapper.detach()
