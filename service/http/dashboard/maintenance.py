"""The page on which an admin retunes and prunes. Each action is shown as a dry run before it can be confirmed."""

from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError

from service.context import Service
from service.http.api.parameters import Caller, TheService
from service.http.dashboard.parameters import OPS, ROWS, Posted, devices_by_id
from service.http.dashboard.rendering import PageRoute, render
from service.jobs import maintenance
from service.jobs.requests import PruneRequest, RetuneRequest
from service.problems import ProblemError, invalid

_NUMBER_INPUTS = ("older_than_days", "keep_trials")

router = APIRouter(route_class=PageRoute)


@router.get("/maintenance")
def maintenance_page(request: Request, service: TheService) -> Response:
    return _show(request, service, {})


@router.post("/maintenance")
def maintenance_form(request: Request, service: TheService, token: Caller, fields: Posted) -> Response:
    given = {name: text for name, text in fields.items() if text and name not in ("action", "confirmed")}
    body = {**given, "dry_run": "confirmed" not in fields}
    try:
        if fields.get("action") == "prune":
            return _show(request, service, fields, pruned=maintenance.prune(service, PruneRequest.model_validate(body)))
        retuned = maintenance.retune(service, RetuneRequest.model_validate(body), token)
        return _show(request, service, fields, retuned=retuned)
    except ValidationError as error:
        problem = invalid(error.errors())
    except ProblemError as error:
        problem = error
    beside = {name: message for name, message in problem.errors if name in _NUMBER_INPUTS}
    return _show(request, service, fields, problem.status, error=None if beside else problem.detail, errors=beside)


def _show(request: Request, service: Service, fields: Mapping[str, str], status: int = 200, **outcome: Any) -> Response:
    with service.database.read() as connection:
        choices = {"devices": devices_by_id(connection), "ops": OPS, "defaults": PruneRequest(), "rows": ROWS}
    outcome = dict.fromkeys(("retuned", "pruned", "error")) | {"errors": {}} | outcome
    return render(request, "maintenance.html", status, fields=fields, **choices, **outcome)
