"""The service's answers, as values. Fields that a newer service adds are passed over."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal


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
    """The winner's. Like `schedule_id`, it is None until the job has ended with one."""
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


@dataclass(frozen=True, kw_only=True)
class Match:
    """What a lookup found. Unless it is `exact`, the schedule is a neighbour's and says nothing about this workload."""

    exact: bool
    distance: float
    schedule: Schedule
    cached: bool
    """The service was down, and this is its last answer."""


def job_from(answer: Mapping[str, Any]) -> Job:
    best = answer["best"] or {"schedule_id": None, "latency_us": None}
    return Job(**{field.name: {**answer, **best}[field.name] for field in fields(Job)})


def schedule_from(answer: Mapping[str, Any]) -> Schedule:
    return Schedule(**{field.name: answer[field.name] for field in fields(Schedule)})
