"""Finds the stored schedule for a workload, or else that of the nearest workload."""

from typing import Literal

import sqlalchemy as sa
from pydantic import BaseModel, Field

from history_db.search import outside
from history_db.search.outside import OutsideFigure
from history_db.winners import schedules
from history_db.winners.schedules import Schedule
from service.context import Service
from service.jobs.devices import resolve
from service.jobs.requests import LookupRequest
from service.problems import ProblemError


class Match(BaseModel):
    match: Literal["exact", "nearest"]
    distance: float = Field(description="0 for an exact match; about 1 for each doubling of a size that matters.")
    schedule: Schedule = Field(description="For `nearest`, the neighbour's own: its library is for its workload only.")
    outside: list[OutsideFigure] = Field(description="What other tuners logged for the workload that was asked for.")


def lookup(service: Service, request: LookupRequest) -> Match:
    return service.database.glance(lambda connection: _match(service, connection, request))


def _match(service: Service, connection: sa.Connection, request: LookupRequest) -> Match:
    target = resolve(connection, request.device, imported_too=True)
    if found := schedules.exact(connection, request.workload, target.pk):
        winner, is_logged = found
        logged = outside.figures(connection, request.workload) if is_logged else []
        return Match(match="exact", distance=0.0, schedule=winner, outside=logged)
    # A client of the first release parses the neighbour's workload, so it must get one of the operators that it knows.
    old_client = request.workload.in_first_release
    # More than one is asked for, since a workload whose only schedule is waiting has no winner yet.
    for near in service.index.nearest(connection, request.workload, target.device, 8, first_release_only=old_client):
        if schedule := schedules.current(connection, near.workload_pk, near.device_pk):
            logged = outside.figures(connection, request.workload)
            return Match(match="nearest", distance=near.distance, schedule=schedule, outside=logged)
    raise ProblemError(404, f"nothing like {request.workload.label} has been tuned for {target.device.id}")
