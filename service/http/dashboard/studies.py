"""The list of studies, and the page of one."""

import math
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from history_db.studies import studies, trials
from history_db.studies.fields import Name
from service.http.api.parameters import TheService, plain_id
from service.http.dashboard.parameters import ROWS, ListFilters
from service.http.dashboard.rendering import PageRoute, render
from service.studies import rounds

TRIALS_SHOWN = 100

router = APIRouter(route_class=PageRoute)


class StudyFilters(ListFilters):
    kernel: Name | None = None


@router.get("/studies")
def studies_page(request: Request, service: TheService, filters: Annotated[StudyFilters, Query()]) -> Response:
    with service.database.read() as connection:
        page = studies.page(connection, ROWS, filters.cursor, filters.kernel)
        total = studies.savings(connection, filters.kernel)
    return render(request, "studies.html", page=page, filters=filters, total=total)


@router.get("/studies/{id}")
def study_page(id: str, request: Request, service: TheService) -> Response:
    with service.database.read() as connection:
        study = rounds.find(connection, plain_id("study", id))
        told, _ = trials.of_study(connection, study)
    fastest = sorted(told, key=lambda trial: trial.latency_us or math.inf)[:TRIALS_SHOWN]
    return render(request, "study.html", study=studies.Study(**study._asdict()), trials=fastest, stored=len(told))
