"""Computes the search time that the history saved a job, when that job or one to compare it with ends."""

import statistics
from collections.abc import Sequence
from typing import Literal

import sqlalchemy as sa
from pydantic import BaseModel, Field

from history_db.database import Row, insert, lock
from history_db.search.nearest import NearestIndex
from history_db.tables import jobs, savings
from tuner.ops import Workload
from warmtune._runtime.device import Device

WITHIN = 1.05
SIMILAR_WORKLOADS = 64
SIMILAR_DISTANCE = 5.0
COLD_JOBS = 5
"""An estimate uses up to this many jobs that had no seeds, from the nearest workloads within `SIMILAR_DISTANCE`."""

Kind = Literal["measured", "estimated", "reused", "unknown"]


class Saving(BaseModel):
    """The search time that the history saved one job."""

    kind: Kind
    saved_s: float | None = Field(default=None, description="It can be negative, and is null when unknown.")
    with_history_s: float | None = Field(default=None, description="The time until this job reached the target.")
    without_history_s: float | None = Field(default=None, description="The same time for the jobs in `basis`.")
    target_us: float | None = Field(default=None, description="5% above the better final latency.")
    missed_by: Literal["job", "control"] | None = Field(
        default=None, description="The one that never reached the target, and is charged its whole search."
    )
    basis: list[str] = Field(default=[], description="The control, the similar cold jobs, or the search reused.")


def _arrival_s(job: Row, target_us: float) -> float | None:
    """Return when the job first reached the target latency, or None if it never did."""
    return next((elapsed_s for elapsed_s, latency_us in job.curve if latency_us <= target_us), None)


def _own_arrival_s(job: Row) -> float:
    return _arrival_s(job, WITHIN * job.fastest_us) or 0.0


def measured(job: Row, control: Row) -> Saving:
    """Return the saving against a control: the difference in time until each came within 5% of the better result."""
    target_us = WITHIN * min(job.fastest_us, control.fastest_us)
    warm_s, cold_s = _arrival_s(job, target_us), _arrival_s(control, target_us)
    with_s = job.seconds if warm_s is None else warm_s
    without_s = control.seconds if cold_s is None else cold_s
    return Saving(
        kind="measured",
        # Stopping sooner with a worse kernel is no saving.
        saved_s=min(without_s - with_s, 0.0) if warm_s is None else without_s - with_s,
        with_history_s=with_s,
        without_history_s=without_s,
        target_us=target_us,
        missed_by="job" if warm_s is None else "control" if cold_s is None else None,
        basis=[control.id],
    )


def estimated(job: Row, cold: Sequence[Row]) -> Saving:
    """Return the saving against the median of the cold jobs, each timed until it came within 5% of its own result."""
    if not cold or not job.seeded:
        return Saving(kind="unknown")
    with_s, without_s = _own_arrival_s(job), statistics.median(map(_own_arrival_s, cold))
    return Saving(
        kind="estimated",
        saved_s=without_s - with_s,
        with_history_s=with_s,
        without_history_s=without_s,
        target_us=WITHIN * job.fastest_us,
        basis=[other.id for other in cold],
    )


def record_reuse(connection: sa.Connection, repeats: Sequence[tuple[Row, Row]]) -> None:
    """Store the savings of new repeats, each given as its job and the search that answered it."""
    rows = [
        {"job_pk": job.pk, "saved_s": search.seconds, "without_history_s": search.seconds, "basis": [search.id]}
        for job, search in repeats
    ]
    connection.execute(savings.insert().values(kind="reused", with_history_s=0.0), rows)


def settle(connection: sa.Connection, index: NearestIndex, job: Row, workload: Workload, device: Device) -> None:
    """Store the saving of a search that has succeeded, and update the earlier searches that can be compared with it."""
    if job.fastest_us is None:
        return
    lock(connection, f"savings {job.device_pk}")  # Lock first, to see a job that ends at the same moment.
    similar = index.nearest(connection, workload, device, SIMILAR_WORKLOADS, only_here=True, but_job_id=job.id)
    similar = [near for near in similar if near.distance <= SIMILAR_DISTANCE]
    ranks = {near.workload_pk: rank for rank, near in enumerate(similar)} | {job.workload_pk: -1}
    query = sa.select(jobs, savings.c.kind).outerjoin(savings)
    query = query.where(jobs.c.workload_pk.in_(ranks), jobs.c.device_pk == job.device_pk)
    query = query.where(jobs.c.status == "succeeded", jobs.c.fastest_us.is_not(None))
    searches = connection.execute(query.order_by(jobs.c.pk.desc())).all()
    twins = [other for other in searches if other.workload_pk == job.workload_pk]

    controls = [other for other in twins if not other.history]
    for warm in twins:
        if warm.history and controls and (warm.pk == job.pk or not job.history):
            # Prefer the control that was asked for, then the latest with the same strategy, then the latest.
            control = max(controls, key=lambda cold: (cold.id == warm.control_id, cold.strategy == warm.strategy))
            _store(connection, warm, measured(warm, control))
    if job.history and not controls:
        cold = [other for other in searches if not other.seeded]
        cold.sort(key=lambda other: (other.strategy != job.strategy, ranks[other.workload_pk]))
        _store(connection, job, estimated(job, cold[:COLD_JOBS]))
    if not job.seeded:
        for warm in searches:
            if warm.kind == "unknown" and warm.seeded and not (warm.workload_pk == job.workload_pk and controls):
                _store(connection, warm, estimated(warm, [job]))


def _store(connection: sa.Connection, job: Row, saving: Saving) -> None:
    fields = saving.model_dump()
    added = insert(connection, savings).values(job_pk=job.pk, **fields)
    connection.execute(added.on_conflict_do_update(index_elements=["job_pk"], set_=fields))
