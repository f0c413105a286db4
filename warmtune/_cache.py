"""One service's exact answers and libraries, on disk. Processes may share it; a damaged entry counts as absent."""

import contextlib
import hashlib
import json
import os
import secrets
from dataclasses import asdict
from pathlib import Path

from warmtune._errors import WarmtuneError
from warmtune._records import Schedule, schedule_from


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

    def schedule(self, question: str) -> Schedule | None:
        try:
            digest, _, text = self._entry(question).read_bytes().partition(b"\n")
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
                _write(self._entry(question), _digest(text).encode() + b"\n" + text)

    def library(self, schedule: Schedule) -> Path | None:
        with contextlib.suppress(OSError):
            for path in self._libraries(schedule).glob("*.so"):
                if path.stem == _digest(path.read_bytes()):
                    return path
        return None

    def add_library(self, schedule: Schedule, content: bytes) -> Path:
        path = self._libraries(schedule) / f"{_digest(content)}.so"
        try:
            _write(path, content)
        except OSError as error:
            hint = "give the client another `cache`, or set WARMTUNE_HOME"
            raise WarmtuneError(f"cannot write to {self._folder.parent}: {error.strerror}; {hint}") from None
        return path

    def _entry(self, question: str) -> Path:
        return self._folder / "answers" / _digest(question.encode())

    def _libraries(self, schedule: Schedule) -> Path:
        return self._folder / "libraries" / _digest(schedule.id.encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{secrets.token_hex(8)}.part")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
