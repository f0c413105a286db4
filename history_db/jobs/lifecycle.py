"""Writes every change of a job's state. A running job is written only by the attempt that holds its lease."""

from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from history_db import tables
from history_db.database import Now, Row, insert, new_id, storable
from history_db.jobs import trials
from history_db.jobs.jobs import OPEN, JobStatus
from history_db.tables import jobs, seeds, workers
from history_db.winners import schedules
from tuner.records import Budget, Trial
from tuner.task import Neighbour

JobRow = Row
"""A whole row of the jobs table."""

_FIRST_RELEASE_FAMILIES = {
    **dict.fromkeys(("depthwise", "depthwise_planes", "fft", "fft_depthwise", "grouped", "stem", "winograd"), 1),
    **dict.fromkeys(("mma", "rowwise", "simt", "wgmma", "cpu_depthwise", "cpu_dot", "cpu_rowwise"), 1),
    "cpu_gemm": 2,
}
"""What is assumed of a job that has no record of its families: one from the first release, or an imported one."""


class LeaseLostError(Exception):
    """The job has moved on without this attempt, which must write nothing more."""


def find(connection: sa.Connection, *, locked: bool = False, **columns: object) -> JobRow | None:
    query = sa.select(jobs).filter_by(**columns)
    return connection.execute(query.with_for_update(key_share=True) if locked else query).first()


def add(connection: sa.Connection, **columns: object) -> JobRow:
    values = {"id": new_id(), "status": "queued", "created_at": Now(), **columns}
    return connection.execute(jobs.insert().values(values).returning(jobs)).one()


def change(connection: sa.Connection, job: JobRow, **columns: object) -> JobRow:
    return connection.execute(jobs.update().where(jobs.c.pk == job.pk).values(**columns).returning(jobs)).one()


def covering(
    connection: sa.Connection, workload_pk: int, device_pk: int, budget: Budget, families: Mapping[str, int]
) -> tuple[JobRow, int] | None:
    """Return a past search that makes a new one needless, and the key of the schedule that is served.

    It succeeded with both limits at least as large, and could use each of these families in this version or later.
    """
    here = {"workload_pk": workload_pk, "device_pk": device_pk}
    query = sa.select(jobs).filter_by(**here, status="succeeded", repeat_of=None)
    query = query.where(jobs.c.max_trials >= budget.max_trials, jobs.c.max_seconds >= budget.max_seconds)
    searches = connection.execute(query.order_by(jobs.c.seconds)).all()
    job = next((search for search in searches if could_use(search, families)), None)
    if job is None:
        return None
    winner = sa.select(tables.schedules.c.pk).filter_by(**here).where(schedules.IS_SERVED, schedules.HAS_LIBRARY)
    schedule_pk = connection.scalar(winner)
    return None if schedule_pk is None else (job, schedule_pk)


def families_of(job: JobRow) -> Mapping[str, int]:
    """Return the version of each family that an ended job could use."""
    return _FIRST_RELEASE_FAMILIES if job.families is None else dict(job.families)


def could_use(job: JobRow, families: Mapping[str, int]) -> bool:
    """Return whether an ended job could use each of these families, in this version or a later one."""
    known = families_of(job)
    return all(known.get(name, 0) >= version for name, version in families.items())


def start(connection: sa.Connection, job_id: str, worker_id: str, device_pk: int, lease: str) -> JobRow | None:
    """Take a queued job, or return None if it is no longer there to take. It may be repeated after a lost reply."""
    job = find(connection, id=job_id, locked=True)
    if job is None or job.status != "queued":
        return job if job is not None and job.lease == lease else None
    return change(
        connection,
        job,
        status="running",
        lease=lease,
        worker_id=worker_id,
        device_pk=device_pk,
        attempts=job.attempts + 1,
        started_at=sa.func.coalesce(jobs.c.started_at, Now()),
    )


def hold(connection: sa.Connection, job: JobRow, *, locked: bool = True) -> JobRow:
    """Return the job's current row, or raise `LeaseLostError` if this attempt no longer has the lease."""
    held = find(connection, pk=job.pk, lease=job.lease, locked=locked)
    if held is None:
        raise LeaseLostError(job.id)
    return held


def progress(connection: sa.Connection, job: JobRow, stored: int, batch: Sequence[Trial], seconds: float) -> JobRow:
    """Add the trials that follow the first `stored`."""
    held = hold(connection, job)
    trials.append(connection, job.pk, stored, batch)
    latencies = [us for us in (held.fastest_us, *(trial.quiet_us for trial in batch)) if us is not None]
    return change(connection, job, trials=stored + len(batch), seconds=seconds, fastest_us=min(latencies, default=None))


def record_seeds(connection: sa.Connection, job: JobRow, used: Sequence[Neighbour]) -> None:
    """Store the neighbours that gave seeds. A later attempt does not change the first one's list."""
    if used and not hold(connection, job).seeded:
        rows = [
            {"workload": near.workload.key, "device": near.device.id, "distance": near.distance, "position": position}
            for position, near in enumerate(used)
        ]
        connection.execute(insert(connection, seeds).values(job_pk=job.pk), rows)
        change(connection, job, seeded=True)


def end(
    connection: sa.Connection, job: JobRow, status: JobStatus, error: str | None = None, **columns: object
) -> JobRow:
    """End an open job whose row this transaction has locked."""
    assert job.status in OPEN
    return change(
        connection,
        job,
        status=status,
        error=error and storable(error),
        curve=trials.curve(trials.of_job(connection, job.pk)),
        finished_at=Now(),
        open_key=None,
        lease=None,
        held=False,
        cancelling=False,
        **columns,
    )


def orphans(connection: sa.Connection, *, skip_locked: bool = False) -> Sequence[JobRow]:
    """Return the running jobs whose worker is not alive."""
    alive = sa.exists().where(workers.c.id == jobs.c.worker_id, workers.c.expires_at > Now())
    query = sa.select(jobs).where(jobs.c.status == "running", ~alive)
    return connection.execute(query.with_for_update(skip_locked=True, key_share=True) if skip_locked else query).all()


def running_on(connection: sa.Connection, worker_id: str) -> Sequence[JobRow]:
    query = sa.select(jobs).filter_by(status="running", worker_id=worker_id)
    return connection.execute(query.with_for_update(key_share=True)).all()
