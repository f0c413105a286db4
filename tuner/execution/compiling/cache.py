"""Binaries on disk, named by what they were built from.

An entry is one file: the library, then its source and a checksum, which the loader ignores. So one rename publishes
it whole, and damage shows before it is loaded.
"""

import contextlib
import os
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

DEFAULT_CAP_BYTES = 2 << 30
_TRAILER = struct.Struct("<QI")


class Entry(NamedTuple):
    library: bytes
    source: str


def publish(draft: Path, source: str, path: Path) -> None:
    """Make the library at `draft`, which lies on the same file system, the entry at `path`."""
    library = draft.read_bytes()
    body = library + source.encode()
    draft.write_bytes(body + _TRAILER.pack(len(library), zlib.crc32(body)))
    draft.replace(path)


def read(path: Path) -> Entry | None:
    """The entry at `path`, or None if it is missing or damaged. Reading it marks it as recently used."""
    try:
        data = path.read_bytes()
        os.utime(path)
    except OSError:
        return None
    body = data[: -_TRAILER.size]
    if not body:
        return None
    size, checksum = _TRAILER.unpack(data[-_TRAILER.size :])
    whole = checksum == zlib.crc32(body) and 0 < size <= len(body)
    return Entry(body[:size], body[size:].decode(errors="replace")) if whole else None


def trim(folder: Path, cap_bytes: int) -> None:
    """Delete the entries that were used longest ago, until the rest fit."""
    entries = []
    for path in folder.glob("*.so"):
        with contextlib.suppress(FileNotFoundError):  # another worker is trimming too
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        if (cap_bytes := cap_bytes - size) < 0:
            path.unlink(missing_ok=True)
