"""Starts a model's jobs. When one ends, the same transaction starts the next ones or ends the model.

No process is in charge of a model, so a model survives the death of any worker or API process, as its jobs do.
"""

import sqlalchemy as sa

from history_db import devices, workloads
from history_db.jobs import lifecycle, models
from history_db.jobs.jobs import OPEN
from history_db.jobs.lifecycle import JobRow
from history_db.jobs.models import Layer, ModelRow
from service.context import Service
from service.jobs.requests import MAX_SECONDS, MAX_TRIALS
from tuner.models.budget import Standing, next_searches
from tuner.records import Budget


def job_ended(service: Service, connection: sa.Connection, job: JobRow) -> None:
    model = models.owner(connection, job.pk)
    if model is not None and model.status in OPEN:
        advance(service, connection, model)


def advance(service: Service, connection: sa.Connection, row: ModelRow) -> None:
    """Start the model's next jobs, or end it. The model must be open, and its row must be locked or new."""
    model = models.get(connection, row.id)
    assert model is not None
    target = next(entry for entry in devices.current(connection) if entry.device.id == model.device)
    cut_short = models.cut_short(connection, row)
    standings = [_standing(layer, cut_short.get(layer.workload.key)) for layer in model.layers]
    running = [layer.job for layer in model.layers if layer.job and not layer.job.ended]
    promised = sum(search.budget.max_trials - search.trials for search in running)
    left = Budget(max(row.max_trials - model.trials - promised, 0), max(row.max_seconds - model.seconds, 0.0))
    lanes = max(target.workers, 1) * service.settings.slots(target.device.kind)
    searches = next_searches(standings, target.device, left, lanes, refine=not models.was_tuned_before(connection, row))

    for position, budget in searches:
        job = lifecycle.add(
            connection,
            workload_pk=workloads.ensure(connection, model.layers[position].workload),
            device_pk=target.pk,
            token_pk=row.token_pk,
            strategy="xgboost",
            history=True,
            seed=standings[position].searches,
            max_trials=min(budget.max_trials, MAX_TRIALS),
            max_seconds=min(budget.max_seconds, MAX_SECONDS),
        )
        models.attach(connection, row, [job.pk])
        service.queue.enqueue(connection, model.device, "job", job.id, job.priority, resumed=False)
    if not searches and not running:
        error = _failure(model.layers)
        models.end(connection, row, "failed" if error else "succeeded", error)


def _standing(layer: Layer, cut_short_at: Budget | None) -> Standing:
    job = layer.job
    # A job that somebody cancelled, or that failed for any cause but its budget, is not tried again.
    given_up = job is not None and job.ended and job.stop_reason not in ("max_trials", "max_seconds", "reused")
    return Standing(
        layer.workload,
        layer.count,
        searches=len(layer.job_ids),
        running=job is not None and not job.ended,
        latency_us=layer.latency_us,
        cut_short_at=None if given_up else cut_short_at,
    )


def _failure(layers: list[Layer]) -> str | None:
    missing = [layer for layer in layers if layer.schedule_id is None]
    if not missing:
        return None
    cause = missing[0].job and (missing[0].job.error or missing[0].job.status)
    return f"{len(missing)} of {len(layers)} workloads have no kernel; the first is {missing[0].label}: {cause}"
