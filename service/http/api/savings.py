"""The route that reports the search time saved."""

from datetime import datetime

from fastapi import APIRouter

from history_db.savings.savings_report import GroupBy, Savings, report
from service.http.api.parameters import DeviceFilter, TheService
from service.jobs.requests import Op
from tuner.records import StrategyName

router = APIRouter(prefix="/v1", tags=["savings"])


@router.get("/savings")
def get_savings(
    service: TheService,
    group_by: GroupBy | None = None,
    device: DeviceFilter = None,
    op: Op | None = None,
    strategy: StrategyName | None = None,
    since: datetime | None = None,
) -> Savings:
    """Sum the measured, estimated and reused savings, each kind by itself."""
    with service.database.read() as connection:
        return report(connection, group_by=group_by, device=device, op=op, strategy=strategy, since=since)
