"""Formats figures for the pages, with three digits or more and a unit. An unknown figure is a dash."""

import json
from datetime import UTC, datetime
from typing import Any

UNKNOWN = "–"
_AGES = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))


def number(value: float) -> str:
    size = abs(value)
    digits = 0 if size >= 99.95 or not size else 1 if size >= 9.995 else 2
    return f"{value:,.{digits}f}".replace("-", "\N{MINUS SIGN}")


def quantity(value: float, unit: str) -> str:
    return f"{number(value)}\N{NO-BREAK SPACE}{unit}"


def count(value: int) -> str:
    return f"{value:,}"


def plural(value: int, one: str, many: str = "") -> str:
    return f"{value:,} {one if value == 1 else many or f'{one}s'}"


def latency(us: float | None) -> str:
    """Format a latency, always in microseconds, so that a column can be compared at a glance."""
    return UNKNOWN if us is None else quantity(us, "µs")


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if abs(seconds) >= 7200:
        return quantity(seconds / 3600, "h")
    return quantity(seconds / 60, "min") if abs(seconds) >= 600 else quantity(seconds, "s")


def percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    return f"{share:.1%}" if 0 < share < 0.0995 else f"{share:.0%}"


def size(nbytes: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= scale:
            return quantity(nbytes / scale, unit)
    return f"{nbytes} B"


def moment(when: datetime) -> str:
    return f"{when.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def age(when: datetime, now: datetime | None = None) -> str:
    seconds = ((now or datetime.now(UTC)) - when).total_seconds()
    return next((f"{seconds // scale:,.0f} {unit} ago" for scale, unit in _AGES if seconds >= scale), "just now")


def knobs(config: dict[str, Any], unlike: dict[str, Any] | None = None) -> str:
    """Format all of a config's knobs, or only those that differ from the config `unlike`."""
    others = unlike["knobs"] if unlike else {}
    return " ".join(f"{name}={value}" for name, value in config["knobs"].items() if others.get(name) != value)


def settings(values: dict[str, Any]) -> str:
    """Format a study's config or shape."""
    return " ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in values.items())


def sizes_text(sizes: dict[str, int]) -> str:
    return ", ".join(f"{name} = {value:,}".replace(" ", "\N{NO-BREAK SPACE}") for name, value in sizes.items())


def large_count(value: float) -> str:
    return f"{value:,.0f}" if value < 1e9 else f"{value:.1e}"


_FORMATS = (number, count, large_count, plural, latency, duration, percent, size, moment, age, knobs, settings)
FILTERS = {each.__name__: each for each in (*_FORMATS, sizes_text)}
