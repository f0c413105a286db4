"""From bytes to text, however a file was saved: gzipped or not, in UTF-8, UTF-16 or UTF-32, with any line ends."""

import codecs
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from service.problems import ProblemError

MAX_LINE_CHARS = 2**25

_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_UNMARKED = {"x0x0": "utf-16-le", "0x0x": "utf-16-be", "x000": "utf-32-le", "000x": "utf-32-be"}
"""By which of the first four bytes are zero."""
_NOT_TEXT = {b"PK\x03\x04": "a zip archive or a workbook", b"\xd0\xcf\x11\xe0": "a workbook"}


def _as_windows(error: UnicodeError) -> tuple[str, int]:
    """A byte that is not UTF-8 comes from a Windows code page: `×`, a hard space, or a letter of a title."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("warmtune.windows", _as_windows)


class InputError(Exception):
    """A fault in a file. Whoever knows the file's name puts that in front, with `naming`."""

    def __init__(self, cause: str, line: int | None = None, status: int = 422) -> None:
        super().__init__(cause)
        self.line, self.status = line, status


@contextmanager
def naming(name: str) -> Iterator[None]:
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
    """Every line ends in `\\n`, except perhaps the last."""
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
    """One at a time, with their ends. `splitlines` would copy them all, and also split at other characters."""
    return (found[0] for found in re.finditer(r"[^\n]*\n|[^\n]+", text))


def numbered_lines(file: IO[bytes]) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, as they are read."""
    with _decoded(file) as stream:
        for number in itertools.count(1):
            if not (line := stream.readline(MAX_LINE_CHARS + 1)):
                return
            if len(line) > MAX_LINE_CHARS:
                raise InputError(f"the line is over the limit of {MAX_LINE_CHARS // 2**20} MiB", number, 413)
            if line := line.strip(" \t\n\xa0\ufeff\x1a"):
                yield number, line


@contextmanager
def _decoded(file: IO[bytes]) -> Iterator[IO[str]]:
    try:
        head, content = _peek(file)
        if head.startswith(b"\x1f\x8b"):
            head, content = _peek(gzip.GzipFile(fileobj=content))
        if head in _NOT_TEXT:
            raise InputError(f"it is {_NOT_TEXT[head]}, not a text file; save a sheet as CSV", status=400)
        marked = next((encoding for encoding, marks in _MARKS.items() if head.startswith(marks)), None)
        wide = marked or _UNMARKED.get("".join("x" if byte else "0" for byte in head))
        yield io.TextIOWrapper(content, wide or "utf-8-sig", "replace" if wide else "warmtune.windows")
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError("its compressed data is damaged or cut short", status=400) from None


def _peek(file: Any) -> tuple[bytes, IO[bytes]]:
    head = file.read(4)
    return head, io.BufferedReader(_Rewound(head, file), 2**16)


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, as a pipe cannot seek. Closing it leaves the stream open."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = head, rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content, self._head = self._head or self._rest.read1(len(buffer)), b""
        buffer[: len(content)] = content
        return len(content)
