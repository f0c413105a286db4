"""Finds the winners that a new toolchain or a changed family has made stale."""

import itertools
from collections.abc import Iterator
from typing import Literal

import sqlalchemy as sa
from pydantic import BaseModel, Field

from history_db import devices, pages, tables
from history_db.devices import StoredDevice
from history_db.jobs.jobs import OPEN
from history_db.jobs.lifecycle import could_use
from history_db.tables import jobs, schedules, workloads
from history_db.winners.schedules import IS_CURRENT
from history_db.workloads import decode
from tuner.devices.limits import refusal
from tuner.kernels import family_versions
from tuner.ops import Ranged, Workload, WorkloadField
from tuner.ranges import sizes


class Stale(BaseModel):
    """A workload that is worth searching again."""

    workload: WorkloadField
    label: str
    device: str
    reason: Literal["toolchain", "family"] = Field(
        description="`toolchain`: its winner is from another toolchain. `family`: one is new, or has a new version."
    )
    job_id: str | None = Field(default=None, description="The job that was queued for it. It is null in a dry run.")


def find(connection: sa.Connection, device: str | None, op: str | None) -> Iterator[Stale]:
    """Yield the stale workloads of the devices that a worker has offered, except those pinned or being tuned."""
    wanted_ids = set(connection.scalars(sa.select(tables.devices.c.id).where(devices.chosen(device))))
    for target in devices.current(connection):
        if target.offered_at is not None and target.device.id in wanted_ids:
            yield from _without_points_of_ranges(_on_device(connection, target, op))


def _without_points_of_ranges(found: Iterator[Stale]) -> Iterator[Stale]:
    """Leave out the workloads that the job of a stale range will search. Ranges must come first."""
    searched: set[Workload] = set()
    for stale in found:
        if isinstance(ranged := stale.workload, Ranged):
            searched.update(map(ranged.at, sizes.points(ranged)))
        if stale.workload not in searched:
            yield stale


def _on_device(connection: sa.Connection, target: StoredDevice, op: str | None) -> Iterator[Stale]:
    of_workload = schedules.c.workload_pk == workloads.c.pk
    any_toolchain = sa.select(tables.devices.c.pk).filter_by(id=target.device.id)
    was_tuned = sa.exists().where(of_workload, schedules.c.device_pk.in_(any_toolchain), IS_CURRENT)
    is_served = sa.exists().where(of_workload, schedules.c.device_pk == target.pk, IS_CURRENT)
    is_pinned = sa.exists().where(of_workload, schedules.c.device_pk == target.pk, schedules.c.pinned)
    is_search = sa.and_(jobs.c.workload_pk == workloads.c.pk, jobs.c.device_pk == target.pk, jobs.c.repeat_of.is_(None))
    query = sa.select(workloads.c.key, is_served.label("is_served"), jobs.c.status, jobs.c.families)
    query = query.select_from(workloads.outerjoin(jobs, is_search)).where(was_tuned, ~is_pinned)
    ranges_first = query.order_by(workloads.c.outline.is_(None), workloads.c.pk.desc())
    rows = connection.execute(pages.matching(ranges_first, (workloads.c.op, op))).all()
    for key, group in itertools.groupby(rows, lambda row: row.key):
        searches, workload = list(group), decode(key)
        if any(job.status in OPEN for job in searches) or refusal(target.device, workload):
            continue
        families = family_versions(workload, target.device)
        # A cancelled search counts only if the winner can have come from nothing better.
        finished = [job for job in searches if job.status == "succeeded"] or searches
        if families and not (searches[0].is_served and any(could_use(job, families) for job in finished)):
            reason: Literal["toolchain", "family"] = "family" if searches[0].is_served else "toolchain"
            yield Stale(workload=workload, label=workload.label, device=target.device.id, reason=reason)
