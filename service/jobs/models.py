"""Accepts and cancels models. A model may have a thousand layers, so most of the work precedes its transaction."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from history_db import tables, workloads
from history_db.database import lock
from history_db.devices import StoredDevice
from history_db.jobs import lifecycle, models, repeats, requesters
from history_db.jobs.models import Model
from history_db.jobs.repeats import Repeat
from history_db.tokens import Token
from service.context import Service
from service.jobs import model_scheduler, sharing, transitions
from service.jobs.devices import resolve
from service.jobs.requests import ModelRequest
from service.jobs.submit import check_room
from service.problems import bad_field, not_found
from tuner.devices.limits import refusal
from tuner.kernels import family_versions
from tuner.ops import Workload
from tuner.records import Budget

_ANY_SEARCH = Budget(max_trials=1, max_seconds=1e-6)


def submit(service: Service, request: ModelRequest, token: Token | None) -> str:
    """Join an equal open model or add a new one, and return its id."""
    database = service.database
    target = database.glance(lambda connection: resolve(connection, request.device))
    counts = _count_layers(request, target)
    with database.write() as connection:
        workload_pks = workloads.ensure_all(connection, counts)
    with database.read() as connection:
        answered = _stored_answers(connection, workload_pks, target, token)
    columns: dict[str, Any] = {
        "name": request.name,
        "digest": models.digest(counts),
        "device_pk": target.pk,
        "max_trials": request.budget.max_trials or Budget.max_trials * len(counts),
        "max_seconds": request.budget.max_seconds,
    }
    with database.write() as connection:
        lock(connection, "admit")
        if joined := models.find(connection, **columns, status="queued", locked=True):
            requesters.join(connection, joined, token)
            return str(joined.id)
        model = models.add(connection, counts, **columns, token_pk=token.pk if token else None)
        models.attach(connection, model, [job.pk for job in repeats.add(connection, answered)])
        model_scheduler.advance(service, connection, model)
        if models.find(connection, pk=model.pk, status="queued"):
            check_room(service, connection, token)
        return str(model.id)


def _count_layers(request: ModelRequest, target: StoredDevice) -> Counter[Workload]:
    counts: Counter[Workload] = Counter()
    for position, layer in enumerate(request.layers):
        if reason := refusal(target.device, layer.workload):
            raise bad_field(f"layers.{position}.workload", reason)
        counts[layer.workload] += layer.count
    return counts


def _stored_answers(
    connection: sa.Connection, workload_pks: Mapping[Workload, int], target: StoredDevice, token: Token | None
) -> list[Repeat]:
    """Return a repeat for each workload that has a winner.

    Any stored winner serves at first. If its search was cut short, the model's spare time may go to a longer one.
    """
    common = {"device_pk": target.pk, "token_pk": token.pk if token else None, **vars(_ANY_SEARCH)}
    common |= {"strategy": "xgboost", "history": True, "seed": 0}
    found = []
    for workload, pk in workload_pks.items():
        families = family_versions(workload, target.device)
        if covering := lifecycle.covering(connection, pk, target.pk, Budget(1, 0.0), families):
            found.append(Repeat(common | {"workload_pk": pk}, *covering))
    return found


def get(service: Service, model_id: str, token: Token | None) -> Model:
    """Return the model as the token sees it: cancelled, if the token has withdrawn its request."""
    with service.database.read() as connection:
        model, withdrawn_at = models.get(connection, model_id), requesters.withdrawn_at(connection, model_id, token)
    if model is None:
        raise not_found("model", model_id)
    if withdrawn_at is None:
        return model
    return model.model_copy(update={"status": "cancelled", "error": None, "finished_at": withdrawn_at})


def cancel(service: Service, model_id: str, token: Token | None) -> None:
    """Withdraw the token's request. If nobody else wants the model, end it and cancel its open jobs."""
    with service.database.write() as connection:
        model = models.find(connection, id=model_id, locked=True)
        if model is None:
            raise not_found("model", model_id)
        if sharing.cancel_request(connection, tables.models, model, token):
            models.end(connection, model, "cancelled")
    # A job that is ending locks its own row and then the model's, so jobs are changed after the model's lock is freed.
    with service.database.write() as connection:
        job_ids = models.hand_over_open_jobs(connection, model)
        cancelled = models.find(connection, pk=model.pk, status="cancelled")
    for job_id in job_ids if cancelled else ():
        transitions.cancel(service, job_id)
