"""Keeps each service's exact answers and libraries on disk. Processes may share the folder."""

import contextlib
import hashlib
import json
import math
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from warmtune._errors import WarmtuneError
from warmtune._files import write_atomically
from warmtune._records import Schedule, schedule_from

MAX_BYTES = 2**30
"""The most that one folder holds, for all services together."""
BLOCK_BYTES = 4096
"""The least disk space that a file takes."""
_DIGEST = "[0-9a-f]" * 32
_OWN_FILES = (f"{_DIGEST}/answers/*", f"{_DIGEST}/libraries/{_DIGEST}/*")
"""Only files that match these are ever deleted, since the user may keep other things in the folder."""


def default_folder() -> Path:
    """Give the cache folder of a client that names none."""
    from platformdirs import user_data_path

    home = os.environ.get("WARMTUNE_HOME")
    return (Path(home).expanduser() if home else user_data_path("warmtune")) / "client"


class Cache:
    """One service's part of a cache folder. A damaged entry counts as absent."""

    def __init__(self, folder: Path, server: str) -> None:
        self._folder = folder.expanduser().absolute() / _digest(server.encode())
        self._written_bytes: float = math.inf

    def schedule(self, question: str) -> Schedule | None:
        """Give the last answer to a question, which names a method, a device and a workload."""
        answer = self.answer(question)
        return None if answer is None else schedule_from(answer)

    def answer(self, question: str) -> Any:
        """Give the JSON that was last kept for a question of any kind, or None."""
        try:
            digest, _, text = _use(self._entry(question)).partition(b"\n")
        except OSError:
            return None
        return json.loads(text) if digest == _digest(text).encode() else None

    def keep(self, question: str, answer: Any) -> None:
        """Keep JSON as the answer to a question. Failures are ignored, since the caller has its answer anyway."""
        text = json.dumps(answer).encode()
        with contextlib.suppress(OSError):
            self._add(self._entry(question), _digest(text).encode() + b"\n" + text)

    def remember(self, question: str, schedule: Schedule | None) -> None:
        """Keep an answer, or forget the last one. Failures are ignored, since the caller has its answer anyway."""
        with contextlib.suppress(OSError):
            if schedule is None:
                self._entry(question).unlink(missing_ok=True)
            elif (known := self.schedule(question)) is None or asdict(known) != asdict(schedule):
                self.keep(question, asdict(schedule))

    def library(self, schedule: Schedule) -> Path | None:
        """Find the schedule's library, if it is here and whole."""
        with contextlib.suppress(OSError):
            for path in self._libraries(schedule).glob("*.so"):
                if path.stem == _digest(_use(path)):
                    return path
        return None

    def add_library(self, schedule: Schedule, content: bytes) -> Path:
        """Store the schedule's library, and give its path."""
        path = self._libraries(schedule) / f"{_digest(content)}.so"
        try:
            self._add(path, content)
        except OSError as error:
            hint = "give the client another `cache`, or set WARMTUNE_HOME"
            raise WarmtuneError(f"cannot write to {self._folder.parent}: {error.strerror}; {hint}") from None
        return path

    def _add(self, path: Path, content: bytes) -> None:
        """Write a file, making room for it first. Nothing else evicts, so nothing is lost while the service is down.

        Walking the folder is slow, so it is done on the first write and then after each 64th of its capacity.
        """
        self._written_bytes += max(len(content), BLOCK_BYTES)
        if self._written_bytes > MAX_BYTES / 64:
            self._written_bytes = 0
            _evict(self._folder.parent, MAX_BYTES - len(content))
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)

    def _entry(self, question: str) -> Path:
        return self._folder / "answers" / _digest(question.encode())

    def _libraries(self, schedule: Schedule) -> Path:
        """Give the folder for a schedule's library.

        A restored store rebuilds its libraries under the same ids. The alignment is part of the folder's name, so that
        a library from release 0.1, which needs 64 bytes, is never called by the signature of its successor.
        """
        alignment = schedule.signature["alignment"] if schedule.signature else 64
        name = schedule.id if alignment == 64 else f"{schedule.id} {alignment}"
        return self._folder / "libraries" / _digest(name.encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _use(path: Path) -> bytes:
    """Read a file, and record the use as its time of change, since file systems seldom keep the time of access."""
    with contextlib.suppress(OSError):  # a cache may be read-only
        os.utime(path)
    return path.read_bytes()


def _evict(root: Path, keep_bytes: int) -> None:
    """Delete the least recently used files. Another process may be doing the same, so any file may be gone."""
    files = []
    for pattern in _OWN_FILES:
        with contextlib.suppress(OSError):
            for path in root.glob(pattern):
                with contextlib.suppress(OSError):
                    files.append(((stat := path.stat()).st_mtime_ns, max(stat.st_size, BLOCK_BYTES), path))
    for _, size, path in sorted(files, reverse=True):
        if (keep_bytes := keep_bytes - size) < 0:
            with contextlib.suppress(OSError):
                path.unlink()
                if path.suffix == ".so":
                    path.parent.rmdir()
