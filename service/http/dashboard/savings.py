"""The front page: search time saved."""

import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response

from history_db.database import Row
from history_db.jobs import jobs
from history_db.savings import savings_views
from history_db.savings.savings_views import Selection
from history_db.studies import studies
from service.http.api.parameters import TheService
from service.http.dashboard.parameters import OPS, STRATEGIES, Filters, devices_by_id
from service.http.dashboard.rendering import PageRoute, render
from tuner.records import StrategyName

LATEST_SHOWN = 6
_PERIOD_S = {"hour": 3600, "day": 86400, "week": 7 * 86400, "month": 30 * 86400}

router = APIRouter(route_class=PageRoute)


class SavingsFilters(Filters):
    strategy: StrategyName | None = None
    last: Literal["hour", "day", "week", "month"] | None = None

    @property
    def selection(self) -> Selection:
        since = time.time() - _PERIOD_S[self.last] if self.last else None
        return Selection(self.device, self.op, self.strategy, since)


@router.get("/")
def savings_page(request: Request, service: TheService, filters: Annotated[SavingsFilters, Query()]) -> Response:
    filters = filters.resolved(service)
    selection = filters.selection
    with service.database.read() as connection:
        devices = devices_by_id(connection)
        if not jobs.page(connection, 1).items and not studies.page(connection, 1).items:
            return render(request, "welcome.html", server=str(request.base_url).rstrip("/"))
        breakdown = savings_views.breakdown(connection, selection)
        lines = savings_views.over_time(connection, selection, breakdown.span) if breakdown.span else {}
        searches = savings_views.searches(connection, selection)
        study_savings = studies.savings(connection)
        latest = jobs.page(
            connection, LATEST_SHOWN, **filters.model_dump(exclude={"last"}), ended_since=selection.since
        )
    return render(
        request,
        "savings.html",
        filters=filters,
        ops=OPS,
        strategies=STRATEGIES,
        devices=devices,
        whole=breakdown.whole,
        cuts=breakdown.cuts,
        over_time={"lines": lines, "span": breakdown.span} if lines else None,
        learning=_learning(searches) if searches else None,
        latest=latest.items,
        study_savings=study_savings,
    )


def _learning(searches: Sequence[Row]) -> dict[str, Any]:
    """Return the figures for the chart of search time against the size of the history."""

    def series(found: Sequence[Row]) -> dict[str, Any]:
        points = [{"nth": r.nth, "seconds": r.seconds, "text": r.label, "href": f"/jobs/{r.id}"} for r in found]
        return {"points": points, "trend": savings_views.trend(found)}

    return {
        "seeded": series([search for search in searches if search.seeded]),
        "cold": series([search for search in searches if not search.seeded]),
    }
