"""Collects the lines that a reader skipped, with the reasons."""

from collections import Counter
from typing import Any

_LINES_SHOWN = 5


class Skipped:
    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()
        self._lines: dict[tuple[str, str], list[int]] = {}

    def add(self, reason: str, line: int, file: str = "") -> None:
        """Record a skipped line. `file` names its file where the input has several."""
        self._counts[file, reason] += 1
        if len(lines := self._lines.setdefault((file, reason), [])) < _LINES_SHOWN:
            lines.append(line)

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"reason": reason, "file": file or None, "count": count, "first_lines": self._lines[file, reason]}
            for (file, reason), count in self._counts.items()
        ]

    def sentences(self) -> list[str]:
        told = []
        for (file, reason), count in self._counts.items():
            lines = ", ".join(map(str, self._lines[file, reason]))
            more = f" and {count - _LINES_SHOWN:,} more" if count > _LINES_SHOWN else ""
            told.append(f"skipped line{'s' * (count > 1)} {lines}{more}{f' of {file}' if file else ''}: {reason}")
        return told
