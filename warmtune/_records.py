"""The service's answers as frozen values. Fields that a newer service adds are passed over."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, TypeVar


@dataclass(frozen=True, kw_only=True)
class Job:
    """A job as it stood when it was fetched."""

    id: str
    status: Literal["queued", "running", "succeeded", "failed", "cancelled"]
    workload: Mapping[str, Any]
    device: str
    trials: int
    seconds: float
    schedule_id: str | None
    latency_us: float | None
    """The winner's latency. Like `schedule_id`, it is None until the job has ended with one."""
    stop_reason: str | None
    error: str | None


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A stored winner, with the workload and the device that it was measured on."""

    id: str
    workload: Mapping[str, Any]
    device: str
    toolchain: str
    config: Mapping[str, Any]
    latency_us: float
    workspace_bytes: int
    packed_bytes: int
    signature: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)
    """The arguments of the library's `main` and `prepare`, the order of the `inputs`, and their `alignment`."""


@dataclass(frozen=True, kw_only=True)
class Match:
    """What a lookup found. Unless it is `exact`, the schedule is a neighbour's and says nothing about this workload."""

    exact: bool
    distance: float
    schedule: Schedule
    cached: bool
    """Whether the service was down, so that this is its last answer, from the cache."""
    range: Schedule | None = None
    """The winner of a range that covers the workload. An answer from the cache has none."""


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """A workload that was looked up on a device, and has no winner there."""

    workload: Mapping[str, Any]
    device: str
    lookups: int


@dataclass(frozen=True, kw_only=True)
class Stale:
    """A workload whose winner a new toolchain or family has made stale."""

    workload: Mapping[str, Any]
    device: str
    reason: Literal["toolchain", "family"]
    job_id: str | None
    """The job that was queued for it. It is None in a dry run."""


_Record = TypeVar("_Record", Job, Schedule, Stale, Wanted)


def record_from(kind: type[_Record], values: Mapping[str, Any]) -> _Record:
    return kind(**{each.name: values[each.name] for each in fields(kind)})


def job_from(answer: Mapping[str, Any]) -> Job:
    """Read a job from the service's JSON."""
    best = answer["best"] or {"schedule_id": None, "latency_us": None}
    return record_from(Job, {**answer, **best})


def schedule_from(answer: Mapping[str, Any]) -> Schedule:
    """Read a schedule from the service's JSON, or from the cache."""
    values = {**answer, "signature": answer.get("signature") or _released_signature(answer)}
    return record_from(Schedule, values)


def _released_signature(answer: Mapping[str, Any]) -> Any:
    """Work out the signature of a schedule from release 0.1, whose service and cache give none."""
    from warmtune import _released
    from warmtune._workload import Workload

    workload = Workload(answer["workload"]).released
    if workload is None:
        return None
    signature = _released.signature(workload, answer["workspace_bytes"], answer["packed_bytes"])
    return json.loads(json.dumps(asdict(signature)))
