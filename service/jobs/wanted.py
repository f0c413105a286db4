"""Lists the wanted workloads, and tunes them."""

from history_db.jobs.jobs import Job
from history_db.pages import Page
from history_db.tokens import Token
from history_db.winners import wanted
from history_db.winners.wanted import Wanted
from service.context import Service
from service.jobs.devices import resolve_filter
from service.jobs.requests import JobRequest, TuneWantedRequest
from service.jobs.submit import submit_while_room


def page(service: Service, limit: int, cursor: str | None, device: str | None, op: str | None) -> Page[Wanted]:
    service.misses.flush()
    with service.database.read() as connection:
        return wanted.page(connection, limit, cursor, device=device, op=op)


def tune(service: Service, request: TuneWantedRequest, token: Token | None) -> list[Job]:
    """Queue jobs for the most asked workloads that have no open job, on the devices that a worker has offered."""
    service.misses.flush()
    device = resolve_filter(service.database, request.device)
    with service.database.read() as connection:
        entries = wanted.page(connection, request.limit, device=device, op=request.op, to_tune=True).items
    requests = (
        JobRequest(workload=entry.workload, device=entry.device, budget=request.budget, priority=request.priority)
        for entry in entries
    )
    return submit_while_room(service, requests, token)
