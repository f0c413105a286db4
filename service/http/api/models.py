"""The routes for models, which tune many workloads under one budget."""

from fastapi import APIRouter, Request, Response

from history_db.jobs import models as model_store
from history_db.jobs.models import Model, ModelSummary
from history_db.pages import Page
from service.http.api.parameters import Caller, Cursor, Limit, TheService, plain_id
from service.http.prefix import prefixed
from service.jobs import models
from service.jobs.requests import ModelRequest

router = APIRouter(prefix="/v1/models", tags=["models"])


@router.post("", status_code=202)
def submit_model(body: ModelRequest, request: Request, service: TheService, token: Caller, response: Response) -> Model:
    """Tune a model's workloads under one budget. An equal model that is still open is joined."""
    model_id = models.submit(service, body, token)
    response.headers["Location"] = prefixed(request, f"/v1/models/{model_id}")
    return models.get(service, model_id, token)


@router.get("")
def list_models(service: TheService, limit: Limit = 100, cursor: Cursor = None) -> Page[ModelSummary]:
    """List the models, newest first, without their layers."""
    with service.database.read() as connection:
        return model_store.page(connection, limit, cursor)


@router.get("/{id}")
def get_model(id: str, service: TheService, token: Caller) -> Model:
    return models.get(service, plain_id("model", id), token)


@router.post("/{id}/cancel")
def cancel_model(id: str, service: TheService, token: Caller) -> Model:
    """Start no more jobs, and cancel the open ones, which keep their best so far.

    If other tokens have asked for the same model, only the caller's request is withdrawn.
    """
    models.cancel(service, plain_id("model", id), token)
    return models.get(service, id, token)
