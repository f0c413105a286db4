"""The list of wanted workloads, with a button that tunes them."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from service.http.api.parameters import Caller, TheService
from service.http.dashboard.parameters import OPS, ROWS, Filters, ListFilters, devices_by_id
from service.http.dashboard.rendering import PageRoute, link, render
from service.http.prefix import see_other
from service.jobs import wanted
from service.jobs.requests import TuneWantedRequest

router = APIRouter(route_class=PageRoute)


@router.get("/wanted")
def wanted_page(request: Request, service: TheService, filters: Annotated[ListFilters, Query()]) -> Response:
    filters = filters.resolved(service)
    page = wanted.page(service, ROWS, filters.cursor, filters.device, filters.op)
    with service.database.read() as connection:
        devices = devices_by_id(connection)
    return render(request, "wanted.html", page=page, filters=filters, devices=devices, ops=OPS, batch=ROWS)


@router.post("/wanted")
def tune_wanted_form(
    request: Request, service: TheService, token: Caller, filters: Annotated[Filters, Query()]
) -> Response:
    wanted.tune(service, TuneWantedRequest(limit=ROWS, **filters.chosen), token)
    return see_other(request, link("/wanted", filters.chosen))
