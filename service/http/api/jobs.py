"""Jobs and their trials."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Header, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from history_db.database import UNAVAILABLE
from history_db.jobs import jobs, trials
from history_db.jobs.jobs import Job, JobStatus
from history_db.jobs.trials import StoredTrial
from history_db.pages import Page
from service.context import Service
from service.http.api.parameters import MAX_PAGE, Caller, Cursor, DeviceFilter, Limit, Op, TheService, plain_id
from service.jobs import submit, transitions
from service.jobs.requests import JobRequest
from service.problems import not_found
from tuner.records import Origin, Status, StrategyName

POLL_S = 0.1
KEEP_ALIVE_S = 15.0

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])


class EventStream(StreamingResponse):
    media_type = "text/event-stream"


_EVENT = {"schema": {"type": "object", "properties": {"event": {"enum": ["trial", "job", "done"]}}}}


@router.post("", status_code=202)
def submit_job(
    request: JobRequest,
    service: TheService,
    token: Caller,
    response: Response,
    idempotency_key: Annotated[str | None, Header(alias="Idempotency-Key", pattern=r"^[ -~]{1,255}$")] = None,
) -> Job:
    """Tune a workload. An equal request that is queued or running is joined, and a repeat succeeds at once."""
    job = submit.submit(service, request, token, idempotency_key)
    response.headers["Location"] = f"/v1/jobs/{job.id}"
    return job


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
    """Newest first."""
    with service.database.read() as connection:
        return jobs.page(
            connection, limit, cursor, status=status, device=device, op=op, strategy=strategy, history=history
        )


@router.get("/{id}")
def get_job(id: str, service: TheService) -> Job:
    with service.database.read() as connection:
        job = jobs.get(connection, plain_id("job", id))
    if job is None:
        raise not_found("job", id)
    return job


@router.get("/{id}/trials")
def list_trials(
    id: str,
    service: TheService,
    limit: Limit = MAX_PAGE,
    cursor: Cursor = None,
    status: Status | None = None,
    origin: Origin | None = None,
) -> Page[StoredTrial]:
    """In the order measured. A trial's `number` also serves as a cursor, for those after it."""
    get_job(id, service)
    with service.database.read() as connection:
        return trials.page(connection, id, limit, cursor, status=status, origin=origin)


@router.post("/{id}/cancel")
def cancel_job(id: str, service: TheService, token: Caller) -> Job:
    """End the job within seconds, keeping its best so far. A job that has already ended is left as it is."""
    return transitions.cancel(service, plain_id("job", id), token)


@router.get("/{id}/events", response_class=EventStream, responses={200: {"content": {EventStream.media_type: _EVENT}}})
def stream_events(
    id: str,
    service: TheService,
    last_event_id: Annotated[str, Header(alias="Last-Event-ID", pattern=r"^[0-9]{1,9}$")] = "0",
) -> EventStream:
    """Server-sent events: `trial` for each trial, `job` when the job changes, and last `done`, with the ended job."""
    get_job(id, service)
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return EventStream(_events(service, id, last_event_id), headers=headers)


async def _events(service: Service, job_id: str, cursor: str) -> AsyncIterator[str]:
    told, told_at = None, time.monotonic()
    while not service.stopping.is_set():
        try:
            # The job first: once it is seen to have ended, all its trials are there.
            job = await run_in_threadpool(get_job, job_id, service)
            fresh = []
            if job.trials > int(cursor):
                fresh = (await run_in_threadpool(list_trials, job_id, service, cursor=cursor)).items
        except UNAVAILABLE:
            await asyncio.sleep(1)
            continue
        if fresh:
            yield "".join(f"event: trial\nid: {t.number}\ndata: {t.model_dump_json()}\n\n" for t in fresh)
            cursor = str(fresh[-1].number)
        if len(fresh) == MAX_PAGE:
            continue
        if job != told or time.monotonic() > told_at + KEEP_ALIVE_S:
            told, told_at = job, time.monotonic()
            yield f"event: {'done' if job.ended else 'job'}\ndata: {job.model_dump_json()}\n\n"
        if job.ended:
            return
        await asyncio.sleep(POLL_S)
