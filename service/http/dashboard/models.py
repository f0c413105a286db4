"""The list of models, and the page of one."""

from collections.abc import Callable
from operator import attrgetter
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from history_db.jobs import models
from history_db.jobs.models import Layer
from history_db.pages import Page
from service.http.api.models import cancel_model, get_model
from service.http.api.parameters import Caller, TheService
from service.http.dashboard import spreadsheet
from service.http.dashboard.parameters import ROWS, ListFilters, devices_by_id
from service.http.dashboard.rendering import PageRoute, render
from service.http.dashboard.roofline import speed
from service.http.prefix import see_other

router = APIRouter(route_class=PageRoute)


@router.get("/models")
def models_page(request: Request, service: TheService, filters: Annotated[ListFilters, Query()]) -> Response:
    with service.database.read() as connection:
        page, devices = models.page(connection, ROWS, filters.cursor), devices_by_id(connection)
    return render(request, "models.html", page=page, filters=filters, devices=devices)


@router.get("/models/{id}")
def model_page(id: str, request: Request, service: TheService, token: Caller) -> Response:
    model = get_model(id, service, token)
    with service.database.read() as connection:
        devices = devices_by_id(connection)
    rows = [
        (layer, _total_us(layer), speed(layer.workload, devices[model.device], layer.latency_us))
        for layer in sorted(model.layers, key=_total_us, reverse=True)
    ]
    return render(
        request,
        "model.html",
        model=model,
        devices=devices,
        rows=rows,
        tuned=sum(layer.schedule_id is not None for layer in model.layers),
        total_us=sum(map(_total_us, model.layers)),
    )


@router.post("/models/{id}/cancel")
def cancel_model_form(id: str, request: Request, service: TheService, token: Caller) -> Response:
    return see_other(request, f"/models/{cancel_model(id, service, token).id}")


@router.get("/models/{id}/layers.csv")
def layers_csv(id: str, service: TheService, token: Caller) -> Response:
    model = get_model(id, service, token)
    columns: dict[str, Callable[[Layer], object]] = {
        "model": lambda _: model.name,
        **{name: attrgetter(name) for name in ("label", "count", "latency_us", "schedule_id")},
        "workload": attrgetter("workload.key"),
    }
    return spreadsheet.download(f"layers-{model.id}", columns, lambda _: Page(items=model.layers, next=None))


def _total_us(layer: Layer) -> float:
    return layer.count * (layer.latency_us or 0.0)
