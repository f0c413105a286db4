"""Finds the stored schedule for a workload, or else that of the nearest workload."""

from collections.abc import Mapping, Sequence
from typing import Literal

import sqlalchemy as sa
from pydantic import BaseModel, Field

from history_db.devices import StoredDevice
from history_db.search import outside
from history_db.search.outside import OutsideFigure
from history_db.winners import schedules
from history_db.winners.schedules import Schedule
from service.context import Service
from service.jobs.devices import resolve
from service.jobs.requests import LookupRequest, LookupsRequest
from service.problems import ProblemError, bad_field, not_found
from tuner.devices.limits import refusal
from tuner.ops import Ranged, Workload


class Match(BaseModel):
    match: Literal["exact", "nearest"]
    distance: float = Field(description="0 for an exact match; about 1 for each doubling of a size that matters.")
    schedule: Schedule = Field(description="For `nearest`, the neighbour's own: its library is for its workload only.")
    outside: list[OutsideFigure] = Field(description="What other tuners logged for the workload that was asked for.")
    range: Schedule | None = Field(default=None, description="The schedule of a tuned range that covers the workload.")


class Matches(BaseModel):
    items: list[Match | None] = Field(description="For each workload in order: its match, or null if there is none.")


def lookup(service: Service, request: LookupRequest) -> Match:
    if (schedule_id := request.schedule) is not None:
        return service.database.glance(lambda connection: _named(connection, request.workload, schedule_id))
    target, (match,) = _look_up(service, [request.workload], request.device)
    if match is None:
        raise ProblemError(404, f"nothing like {request.workload.label} has been tuned for {target.device.id}")
    return match


def lookup_many(service: Service, request: LookupsRequest) -> Matches:
    return Matches(items=_look_up(service, request.workloads, request.device)[1])


def _look_up(service: Service, workloads: Sequence[Workload], device: str) -> tuple[StoredDevice, list[Match | None]]:
    """Return the device that was meant and each workload's match, and count those that no winner serves as wanted."""

    def read(connection: sa.Connection) -> tuple[StoredDevice, list[Match | None]]:
        target = resolve(connection, device, imported_too=True)
        return target, _matches(service, connection, workloads, target)

    target, matches = service.database.glance(read)
    for workload, match in zip(workloads, matches, strict=True):
        if not (match and (match.match == "exact" or match.range)) and refusal(target.device, workload) is None:
            service.misses.count(workload, target.device.id)
    return target, matches


def _matches(
    service: Service, connection: sa.Connection, workloads: Sequence[Workload], target: StoredDevice
) -> list[Match | None]:
    keys = [workload.key for workload in workloads]
    asked = dict(zip(keys, workloads, strict=True))
    served = schedules.served_for(connection, asked, target.pk)
    missed = {key: workload for key, workload in asked.items() if served[key].own is None}
    neighbours = _neighbours(service, connection, missed, target) if missed else {}
    logged = outside.logged_among(connection, missed) | {key for key, found in served.items() if found.is_logged}

    def match(key: str, workload: Workload) -> Match | None:
        own, _, covering = served[key]
        figures = outside.figures(connection, workload) if key in logged else []
        if own:
            return Match(match="exact", distance=0.0, schedule=own, outside=figures, range=covering)
        if key in neighbours:
            distance, schedule = neighbours[key]
            return Match(match="nearest", distance=distance, schedule=schedule, outside=figures, range=covering)
        return None

    return list(map(match, keys, workloads))


def _neighbours(
    service: Service, connection: sa.Connection, missed: Mapping[str, Workload], target: StoredDevice
) -> dict[str, tuple[float, Schedule]]:
    """Return, by workload key, the distance and the schedule of the nearest workload that has a winner."""
    service.index.refresh(connection)
    # A client of the first release parses the neighbour's workload, so it must get one of the operators that it knows.
    ranked = {
        key: service.index.nearest_known(workload, target.device, 8, first_release_only=workload.in_first_release)
        for key, workload in missed.items()
    }
    found: dict[str, tuple[float, Schedule]] = {}
    # One round nearly always suffices, but a workload whose only schedule is waiting has no winner yet.
    while tried := {key: nears.pop(0) for key, nears in ranked.items() if nears and key not in found}:
        served = schedules.served(connection, {(near.workload_pk, near.device_pk) for near in tried.values()})
        for key, near in tried.items():
            if schedule := served.get((near.workload_pk, near.device_pk)):
                found[key] = near.distance, schedule
    return found


def _named(connection: sa.Connection, workload: Workload, schedule_id: str) -> Match:
    schedule = schedules.get(connection, schedule_id)
    if schedule is None:
        raise not_found("schedule", schedule_id)
    figures = outside.figures(connection, workload)
    if isinstance(schedule.workload, Ranged) and schedule.workload.covers(workload):
        is_own = schedule.workload == workload
        return Match(
            match="exact" if is_own else "nearest", distance=0.0, schedule=schedule, outside=figures, range=schedule
        )
    if schedule.workload != workload:
        raise bad_field("schedule", f"{schedule_id} is for {schedule.label}, not for {workload.label}")
    return Match(match="exact", distance=0.0, schedule=schedule, outside=figures)
