"""The routes for the workloads that were looked up and have no winner."""

from fastapi import APIRouter

from history_db.pages import Page
from history_db.winners.wanted import Wanted
from service.http.api.jobs import Jobs
from service.http.api.parameters import Caller, Cursor, DeviceFilter, Limit, TheService
from service.jobs import wanted
from service.jobs.requests import Op, TuneWantedRequest

router = APIRouter(prefix="/v1/wanted", tags=["wanted"])


@router.get("")
def list_wanted(
    service: TheService, limit: Limit = 100, cursor: Cursor = None, device: DeviceFilter = None, op: Op | None = None
) -> Page[Wanted]:
    """List the workloads that were looked up and have no winner, most asked first."""
    return wanted.page(service, limit, cursor, device, op)


@router.post("/tune", status_code=202)
def tune_wanted(service: TheService, token: Caller, body: TuneWantedRequest | None = None) -> Jobs:
    """Queue jobs for the most asked workloads that have none, for as long as the queue has room."""
    return Jobs(items=wanted.tune(service, body or TuneWantedRequest(), token))
