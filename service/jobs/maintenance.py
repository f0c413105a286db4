"""Retunes what has gone stale, and prunes what is old."""

import itertools

from pydantic import BaseModel, Field

from history_db.pruning import prune as pruning
from history_db.pruning.prune import Pruned, Rules
from history_db.tokens import Token
from history_db.winners import stale
from history_db.winners.stale import Stale
from service.context import Service
from service.jobs.devices import resolve, resolve_filter
from service.jobs.requests import JobRequest, PruneRequest, RetuneRequest
from service.jobs.submit import submit_while_room


class Retuned(BaseModel):
    dry_run: bool
    items: list[Stale] = Field(description="The workloads that were queued, or in a dry run would be.")
    more: bool = Field(description="More are stale than `limit` or the queue allowed. The same request takes the next.")


def retune(service: Service, request: RetuneRequest, token: Token | None) -> Retuned:
    device = _known_device(service, request.device)
    # A glance opens no transaction on PostgreSQL, which would end one that sat idle while the families are asked.
    found = service.database.glance(
        lambda connection: list(itertools.islice(stale.find(connection, device, request.op), request.limit + 1))
    )
    items = found[: request.limit]
    if not request.dry_run:
        requests = (
            JobRequest(workload=item.workload, device=item.device, budget=request.budget, priority=request.priority)
            for item in items
        )
        jobs = submit_while_room(service, requests, token)
        items = [item.model_copy(update={"job_id": job.id}) for item, job in zip(items, jobs, strict=False)]
    return Retuned(dry_run=request.dry_run, items=items, more=len(items) < len(found))


def prune(service: Service, request: PruneRequest) -> Pruned:
    device = _known_device(service, request.device)
    rules = Rules(86400 * request.older_than_days, request.keep_trials, device, request.op)
    return pruning.prune(service.database, rules, dry_run=request.dry_run, cursor=request.cursor)


def _known_device(service: Service, choice: str | None) -> str | None:
    """Return the filter. A mistyped id is refused, since it would look as if there were nothing to do."""
    device = resolve_filter(service.database, choice)
    if device and device not in ("cuda", "cpu"):
        service.database.glance(lambda connection: resolve(connection, device, imported_too=True))
    return device
