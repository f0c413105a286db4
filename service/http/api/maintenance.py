"""The routes that retune and prune."""

from fastapi import APIRouter

from history_db.pruning.prune import Pruned
from service.http.api.parameters import Caller, TheService
from service.jobs import maintenance
from service.jobs.maintenance import Retuned
from service.jobs.requests import PruneRequest, RetuneRequest

router = APIRouter(prefix="/v1", tags=["maintenance"])


@router.post("/retune")
def retune(body: RetuneRequest, service: TheService, token: Caller) -> Retuned:
    """Search again, at low priority, whatever a new toolchain or a changed family has made stale."""
    return maintenance.retune(service, body, token)


@router.post("/prune")
def prune(body: PruneRequest, service: TheService) -> Pruned:
    """Drop old trials, jobs, models and replaced libraries. Lookups and the savings' totals stay as they are."""
    return maintenance.prune(service, body)
