"""One service's exact answers and libraries, on disk. Processes may share it; a damaged entry counts as absent."""

import contextlib
import hashlib
import json
import math
import os
import secrets
from dataclasses import asdict
from pathlib import Path

from warmtune._errors import WarmtuneError
from warmtune._records import Schedule, schedule_from

MAX_BYTES = 2**30
"""For all the services in one folder."""
BLOCK_BYTES = 4096
"""The least that a file takes of a disk."""
_DIGEST = "[0-9a-f]" * 32
_OWN_FILES = (f"{_DIGEST}/answers/*", f"{_DIGEST}/libraries/{_DIGEST}/*")
"""The user names the folder, and may keep other things in it."""


def default_folder() -> Path:
    if home := os.environ.get("WARMTUNE_HOME"):
        return Path(home).expanduser() / "client"
    try:
        from platformdirs import user_data_path
    except ImportError:  # left out of offline installs
        return Path.home() / ".local/share/warmtune/client"
    return user_data_path("warmtune") / "client"


class Cache:
    def __init__(self, folder: Path, server: str) -> None:
        self._folder = folder.expanduser().absolute() / _digest(server.encode())
        self._written_bytes: float = math.inf

    def schedule(self, question: str) -> Schedule | None:
        try:
            digest, _, text = _use(self._entry(question)).partition(b"\n")
        except OSError:
            return None
        return schedule_from(json.loads(text)) if digest == _digest(text).encode() else None

    def remember(self, question: str, schedule: Schedule | None) -> None:
        """A cache that cannot be written is no reason to withhold the service's answer."""
        with contextlib.suppress(OSError):
            if schedule is None:
                self._entry(question).unlink(missing_ok=True)
            elif schedule != self.schedule(question):
                text = json.dumps(asdict(schedule)).encode()
                self._add(self._entry(question), _digest(text).encode() + b"\n" + text)

    def library(self, schedule: Schedule) -> Path | None:
        with contextlib.suppress(OSError):
            for path in self._libraries(schedule).glob("*.so"):
                if path.stem == _digest(_use(path)):
                    return path
        return None

    def add_library(self, schedule: Schedule, content: bytes) -> Path:
        path = self._libraries(schedule) / f"{_digest(content)}.so"
        try:
            self._add(path, content)
        except OSError as error:
            hint = "give the client another `cache`, or set WARMTUNE_HOME"
            raise WarmtuneError(f"cannot write to {self._folder.parent}: {error.strerror}; {hint}") from None
        return path

    def _add(self, path: Path, content: bytes) -> None:
        """Only this evicts, so nothing is lost while the service is down. The folder is not walked for every file."""
        self._written_bytes += max(len(content), BLOCK_BYTES)
        if self._written_bytes > MAX_BYTES / 64:
            self._written_bytes = 0
            _evict(self._folder.parent, MAX_BYTES - len(content))
        _write(path, content)

    def _entry(self, question: str) -> Path:
        return self._folder / "answers" / _digest(question.encode())

    def _libraries(self, schedule: Schedule) -> Path:
        return self._folder / "libraries" / _digest(schedule.id.encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _use(path: Path) -> bytes:
    """A file's time of change is when it was last used, as file systems seldom keep the time of access."""
    with contextlib.suppress(OSError):  # a cache may be read-only
        os.utime(path)
    return path.read_bytes()


def _evict(root: Path, keep_bytes: int) -> None:
    """Another process may be doing the same, so any file may be gone."""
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


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{secrets.token_hex(8)}.part")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
