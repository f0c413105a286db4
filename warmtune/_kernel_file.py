"""The format of a saved kernel.

warmtune-kernel 1\\n     the format and its version
SHA-256\\n               of all that follows, in hexadecimal
JSON\\n                  {"schedule": {...}, "library_bytes": N}
the library             N bytes
the packed weights      the rest of the file, which is empty unless the kernel is bound
"""

import hashlib
import json
import re
from dataclasses import asdict
from typing import NamedTuple

from warmtune._errors import WarmtuneError
from warmtune._records import Schedule, schedule_from

VERSION = 1
MAGIC = b"warmtune-kernel "


class SavedKernel(NamedTuple):
    """All that a kernel needs to run without a service."""

    schedule: Schedule
    library: bytes
    packed: bytes


def encode(saved: SavedKernel) -> bytes:
    header = json.dumps({"schedule": asdict(saved.schedule), "library_bytes": len(saved.library)})
    body = b"".join((header.encode(), b"\n", saved.library, saved.packed))
    return b"%b%d\n%b\n%b" % (MAGIC, VERSION, _checksum(body), body)


def decode(content: bytes, name: str) -> SavedKernel:
    """Read the content of a file. Errors call the file by `name`."""
    if not content.startswith(MAGIC):
        raise WarmtuneError(f"{name} is not a kernel that Kernel.save wrote")
    damaged = WarmtuneError(f"{name} is damaged: it was cut short or changed after it was saved")
    if not (first_line := re.match(MAGIC + rb"([1-9]\d{0,5})\n", content)):
        raise damaged
    if (version := int(first_line[1])) > VERSION:
        raise WarmtuneError(f"{name} has format version {version}, and this warmtune reads up to {VERSION}: upgrade it")
    checksum, _, body = content[first_line.end() :].partition(b"\n")
    if checksum != _checksum(body):
        raise damaged
    header_text, _, rest = body.partition(b"\n")
    try:
        header = json.loads(header_text)
        size = header["library_bytes"]
        return SavedKernel(schedule_from(header["schedule"]), rest[:size], rest[size:])
    except (ValueError, KeyError, TypeError):
        raise damaged from None


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()
