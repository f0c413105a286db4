"""The routes for models, which tune many workloads under one budget."""

from collections import Counter
from typing import Annotated, Any

import sqlalchemy as sa
from fastapi import APIRouter, Response
from pydantic import Field

from history_db import workloads
from history_db.database import lock
from history_db.jobs import lifecycle, models
from history_db.jobs.jobs import OPEN
from history_db.jobs.models import Model, ModelRow, ModelSummary
from history_db.pages import Page
from history_db.tokens import Token
from service.context import Service
from service.http.api.parameters import Caller, Cursor, Limit, TheService, plain_id
from service.jobs import model_scheduler, submit, transitions
from service.jobs.devices import resolve
from service.jobs.requests import MAX_SECONDS, MAX_TRIALS, BudgetRequest, DeviceChoice, JobRequest, Request
from service.problems import ProblemError, bad_field, not_found
from tuner.devices.limits import refusal
from tuner.kernels import family_versions
from tuner.ops import Workload, WorkloadField
from tuner.ops.lib.fields import Number
from tuner.records import Budget

MAX_LAYERS = 1000
_ANY_SEARCH = BudgetRequest(max_trials=1, max_seconds=1e-6)

router = APIRouter(prefix="/v1/models", tags=["models"])


class LayerRequest(Request):
    workload: WorkloadField
    count: Annotated[int, Field(ge=1, le=1_000_000), Number] = 1


class ModelBudget(Request):
    max_trials: Annotated[int, Field(ge=1, le=MAX_TRIALS), Number] | None = Field(
        default=None, description="For all the layers together. The default is 512 for each distinct workload."
    )
    max_seconds: Annotated[float, Field(gt=0, le=MAX_SECONDS, allow_inf_nan=False), Number] = Budget.max_seconds


class ModelRequest(Request):
    name: str = Field(default="model", min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f]*$")
    layers: list[LayerRequest] = Field(min_length=1, max_length=MAX_LAYERS)
    device: DeviceChoice = "auto"
    budget: ModelBudget = ModelBudget()


@router.post("", status_code=202)
def submit_model(request: ModelRequest, service: TheService, token: Caller, response: Response) -> Model:
    """Tune a model's workloads under one budget. An equal model that is still open is joined."""
    with service.database.write() as connection:
        model_id = _admit(service, connection, request, token).id
    response.headers["Location"] = f"/v1/models/{model_id}"
    return get_model(model_id, service)


@router.get("")
def list_models(service: TheService, limit: Limit = 100, cursor: Cursor = None) -> Page[ModelSummary]:
    """List the models, newest first, without their layers."""
    with service.database.read() as connection:
        return models.page(connection, limit, cursor)


@router.get("/{id}")
def get_model(id: str, service: TheService) -> Model:
    with service.database.read() as connection:
        model = models.get(connection, plain_id("model", id))
    if model is None:
        raise not_found("model", id)
    return model


@router.post("/{id}/cancel")
def cancel_model(id: str, service: TheService, token: Caller) -> Model:
    """Start no more jobs, and cancel the open ones, which keep their best so far."""
    with service.database.write() as connection:
        row = models.find(connection, id=plain_id("model", id), locked=True)
        if row is None:
            raise not_found("model", id)
        if token is not None and row.token_pk != token.pk and not token.allows("admin"):
            raise ProblemError(403, "only the token that submitted a model, or an admin, can cancel it")
        if row.status in OPEN:
            models.end(connection, row, "cancelled")
    for layer in get_model(id, service).layers:  # apart, since a job that is ending locks its own row first
        if layer.job and not layer.job.ended:
            transitions.cancel(service, layer.job.id)
    return get_model(id, service)


def _admit(service: Service, connection: sa.Connection, request: ModelRequest, token: Token | None) -> ModelRow:
    target = resolve(connection, request.device)
    counts: Counter[Workload] = Counter()
    for position, layer in enumerate(request.layers):
        if reason := refusal(target.device, layer.workload):
            raise bad_field(f"layers.{position}.workload", reason)
        counts[layer.workload] += layer.count
    columns: dict[str, Any] = {
        "name": request.name,
        "device_pk": target.pk,
        "max_trials": request.budget.max_trials or Budget.max_trials * len(counts),
        "max_seconds": request.budget.max_seconds,
    }
    lock(connection, "admit")
    if joined := models.find(connection, **columns, digest=models.digest(counts), status="queued"):
        return joined
    model = models.add(connection, counts, **columns, token_pk=token.pk if token else None)
    for workload in counts:
        # Any stored winner serves at first. If its search was cut short, the time that is left over may go to it.
        families = family_versions(workload, target.device)
        if lifecycle.covering(connection, workloads.ensure(connection, workload), target.pk, Budget(1, 0.0), families):
            repeat = JobRequest(workload=workload, device=target.device.id, budget=_ANY_SEARCH)
            models.attach(connection, model, submit.admit(service, connection, repeat, token).pk)
    model_scheduler.advance(service, connection, model)
    if models.find(connection, pk=model.pk, status="queued"):
        submit.check_room(service, connection, token)
    return model
