"""Finds a cached range that covers a workload, for use while the service is down. Otherwise the service finds it."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from warmtune._cache import Cache
from warmtune._records import Schedule, schedule_from
from warmtune._runtime.signature import RANGE_AS_TEXT, RANGED_FIELDS
from warmtune._workload import Workload

_MOST_KEPT = 8
"""How many ranges are kept of workloads that differ only in their ranged fields."""


def remember(cache: Cache, device: str, workload: Workload, schedule: Schedule) -> None:
    """Keep a schedule that served the workload, if it is a range's, for all the others in that range."""
    if any(isinstance(schedule.workload.get(name), Mapping) for name in RANGED_FIELDS):
        kept = cache.answer(question := _question(device, workload)) or []
        if asdict(schedule) not in kept:
            others = [each for each in kept if each["workload"] != schedule.workload]
            cache.keep(question, [asdict(schedule), *others][:_MOST_KEPT])


def recall(cache: Cache, device: str, workload: Workload) -> Schedule | None:
    """Give the latest range that covers the workload and whose library is in the cache."""
    kept = map(schedule_from, cache.answer(_question(device, workload)) or [])
    asked = workload.released or workload.fields
    return next((each for each in kept if _covers(each.workload, asked) and cache.library(each)), None)


def _question(device: str, workload: Workload) -> str:
    """Name what the workloads of a range share. All spellings of a released operator's give the same name."""
    given = workload.fields
    required = {name: 1 for name in ("m", "rows") if name in given}
    shared = Workload({name: value for name, value in given.items() if name not in RANGED_FIELDS} | required)
    return f"ranges {device} {shared.key}"


def _covers(ranged: Mapping[str, Any], asked: Mapping[str, Any]) -> bool:
    follows = "q_len" in ranged and "kv_len" not in ranged
    sizes = {"batch": 1, "kv_len": asked.get("q_len")} | {name: v for name, v in asked.items() if v is not None}
    kv_len = asked.get("kv_len")
    if follows and kv_len is not None and (type(kv_len) is not int or kv_len != asked.get("q_len")):
        return False
    return all(_holds(ranged[name], sizes.get(name)) for name in RANGED_FIELDS if name in ranged)


def _holds(allowed: Any, asked: Any) -> bool:
    (least, most), (first, last) = _ends(allowed), _ends(asked)
    return type(first) is type(last) is int and bool(least <= first <= last <= most)


def _ends(size: Any) -> tuple[Any, Any]:
    """Give the least and the most of a size, which may be a range in either of its spellings."""
    if isinstance(size, Mapping):
        return size.get("min"), size.get("max")
    if isinstance(size, str) and (found := RANGE_AS_TEXT.fullmatch(size)):
        return int(found[1]), int(found[2])
    return size, size
