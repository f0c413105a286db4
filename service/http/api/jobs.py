"""The routes for jobs and their trials."""

from typing import Annotated

from fastapi import APIRouter, Header, Request, Response
from pydantic import BaseModel

from history_db.jobs import jobs, requesters, trials
from history_db.jobs.jobs import Job, JobStatus
from history_db.jobs.trials import StoredTrial
from history_db.pages import Page
from service.http.api.parameters import MAX_PAGE, Caller, Cursor, DeviceFilter, Limit, TheService, plain_id
from service.http.prefix import prefixed
from service.jobs import submit, transitions
from service.jobs.requests import JobRequest, JobsRequest, Op
from service.problems import not_found
from tuner.records import Origin, Status, StrategyName

IdempotencyKey = Annotated[str | None, Header(alias="Idempotency-Key", pattern=r"^[ -~]{1,255}$")]

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])


class Jobs(BaseModel):
    items: list[Job]


@router.post("", status_code=202)
def submit_job(
    body: JobRequest,
    request: Request,
    service: TheService,
    token: Caller,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> Job:
    """Tune a workload. An equal request that is queued or running is joined, and a repeat succeeds at once."""
    job = submit.submit(service, body, token, idempotency_key)
    response.headers["Location"] = prefixed(request, f"/v1/jobs/{job.id}")
    return job


@router.post("/batch", status_code=202)
def submit_jobs(body: JobsRequest, service: TheService, token: Caller, idempotency_key: IdempotencyKey = None) -> Jobs:
    """Tune several workloads with the same options, and give their jobs in the same order."""
    return Jobs(items=submit.submit_many(service, body, token, idempotency_key))


@router.get("")
def list_jobs(
    service: TheService,
    limit: Limit = 100,
    cursor: Cursor = None,
    status: JobStatus | None = None,
    device: DeviceFilter = None,
    op: Op | None = None,
    strategy: StrategyName | None = None,
    history: bool | None = None,
) -> Page[Job]:
    """List the jobs, newest first."""
    with service.database.read() as connection:
        return jobs.page(
            connection, limit, cursor, status=status, device=device, op=op, strategy=strategy, history=history
        )


@router.get("/{id}")
def get_job(id: str, service: TheService, token: Caller) -> Job:
    """Give the job. A caller that has withdrawn from a shared job sees it as cancelled."""
    with service.database.read() as connection:
        job = jobs.get(connection, plain_id("job", id))
        if job is None:
            raise not_found("job", id)
        return job.as_withdrawn(requesters.withdrawn_at(connection, id, token))


@router.get("/{id}/trials")
def list_trials(
    id: str,
    service: TheService,
    limit: Limit = MAX_PAGE,
    cursor: Cursor = None,
    status: Status | None = None,
    origin: Origin | None = None,
) -> Page[StoredTrial]:
    """List the trials in the order measured. A trial's `number` also serves as the cursor for those after it."""
    get_job(id, service, None)
    with service.database.read() as connection:
        return trials.page(connection, id, limit, cursor, status=status, origin=origin)


@router.post("/{id}/cancel")
def cancel_job(id: str, service: TheService, token: Caller) -> Job:
    """End the job within seconds, keeping its best so far. A job that has already ended is left as it is.

    If other tokens have asked for the same job, only the caller's request is withdrawn.
    """
    transitions.cancel(service, plain_id("job", id), token)
    return get_job(id, service, token)
