"""Moves jobs between states: it queues, ends and cancels them, and takes them over from dead workers."""

import sqlalchemy as sa

from history_db import tables, workers
from history_db.jobs import lifecycle, models, requesters
from history_db.jobs.jobs import JobStatus
from history_db.jobs.lifecycle import JobRow
from history_db.jobs.models import ModelRow
from history_db.tables import devices
from history_db.tokens import Token
from history_db.winners import rebuilds
from service.context import Service
from service.jobs import model_scheduler, sharing
from service.logs import log
from service.problems import not_found

MAX_LOSSES = 3
"""A job fails once this many workers have died while running it."""


def enqueue(service: Service, connection: sa.Connection, job: JobRow) -> None:
    device_id = connection.execute(sa.select(devices.c.id).where(devices.c.pk == job.device_pk)).scalar_one()
    service.queue.enqueue(connection, device_id, "job", job.id, job.priority, resumed=job.attempts > 0)


def end(
    service: Service,
    connection: sa.Connection,
    job: JobRow,
    status: JobStatus,
    error: str | None = None,
    **columns: object,
) -> JobRow:
    """End a job whose row is locked, and release what waited for it. Every queued job ends here exactly once."""
    job = lifecycle.end(connection, job, status, error, **columns)
    control = lifecycle.find(connection, id=job.control_id, held=True, locked=True) if job.control_id else None
    if control is not None and status == "succeeded":
        enqueue(service, connection, lifecycle.change(connection, control, held=False))
    elif control is not None:
        end(service, connection, control, "cancelled", stop_reason="cancelled")
    model_scheduler.job_ended(service, connection, job)
    return job


def cancel(service: Service, job_id: str, token: Token | None = None) -> None:
    """Withdraw the token's request. If nobody else wants the job, end it now, or ask its worker to stop."""
    with service.database.write() as connection:
        job = lifecycle.find(connection, id=job_id, locked=True)
        if job is None:
            raise not_found("job", job_id)
        points = models.find(connection, id=job_id)
        if not sharing.cancel_request(connection, tables.jobs, job, token):
            if job.control_id and (control := lifecycle.find(connection, id=job.control_id, held=True, locked=True)):
                requesters.withdraw(connection, tables.jobs, control, token)
        elif job.status == "running" and job.worker_id in workers.alive(connection):
            lifecycle.change(connection, job, cancelling=True, open_key=None)
        else:
            schedule_pk = rebuilds.keep_fastest_trial(connection, job)
            end(service, connection, job, "cancelled", stop_reason="cancelled", schedule_pk=schedule_pk)
    # A point that is ending locks the points' model and then this job, so the model is changed in a later transaction.
    if points is not None:
        with service.database.write() as connection:
            owner = lifecycle.find(connection, id=job_id) or job
            if models.find(connection, pk=points.pk, status="queued", locked=True):
                models.hand_over(connection, points, owner.token_pk)
                if owner.status == "cancelled":
                    models.end(connection, points, "cancelled")
        cancel_children(service, points)


def cancel_children(service: Service, model: ModelRow) -> None:
    """After a cancel, give the model's open jobs to its owner, and cancel them if the model itself is cancelled."""
    # A job that is ending locks its own row and then the model's, so jobs are changed after the model's lock is freed.
    with service.database.write() as connection:
        job_ids = models.hand_over_open_jobs(connection, model)
        cancelled = models.find(connection, pk=model.pk, status="cancelled")
    for job_id in job_ids if cancelled else ():
        cancel(service, job_id)


def hand_back(service: Service, worker_id: str) -> None:
    """Requeue the jobs of a worker that is stopping cleanly. This does not count towards `MAX_LOSSES`."""
    with service.database.write() as connection:
        for job in lifecycle.running_on(connection, worker_id):
            _requeue(service, connection, job, job.losses)
        workers.stop(connection, worker_id)


def take_over(service: Service) -> None:
    """Requeue the jobs of dead workers, or fail the jobs that keep killing their workers."""
    with service.database.read() as connection:
        if not lifecycle.orphans(connection):
            return
    with service.database.write() as connection:
        for job in lifecycle.orphans(connection, skip_locked=True):
            how = workers.exit_of(connection, job.worker_id) or "stopped sending heartbeats"
            log.warning("the job's worker %s", how, extra={"job": job.id, "worker": job.worker_id})
            if job.losses + 1 < MAX_LOSSES:
                _requeue(service, connection, job, job.losses + 1)
            else:
                reason = f"{MAX_LOSSES} workers died while running this job; the last {how}"
                end(service, connection, job, "failed", reason, losses=MAX_LOSSES)


def _requeue(service: Service, connection: sa.Connection, job: JobRow, losses: int) -> None:
    job = lifecycle.change(connection, job, status="queued", lease=None, worker_id=None, losses=losses)
    enqueue(service, connection, job)
