"""A job's progress as server-sent events."""

from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Annotated

import tenacity
from fastapi import APIRouter, Depends, Header, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse, ServerSentEvent

from history_db.database import UNAVAILABLE
from history_db.jobs.jobs import Job
from history_db.jobs.trials import StoredTrial
from history_db.tokens import owner_name
from service.context import Service
from service.http.api.jobs import get_job, list_trials
from service.http.api.parameters import Caller, TheService
from service.jobs.watcher import Update

DONE_ID = 10**9
"""The id of the `done` event. It is a number like every other id, and no trial can have it."""

LastEventId = Annotated[str, Header(alias="Last-Event-ID", pattern=r"^[0-9]{1,10}$")]

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])


def _job_to_stream(id: str, service: TheService, token: Caller, last_event_id: LastEventId = "0") -> Job:
    """Find the job before the stream starts, while the status can still be 404 or 204."""
    job = get_job(id, service, token)
    if job.ended and int(last_event_id) >= DONE_ID:
        raise HTTPException(HTTPStatus.NO_CONTENT)  # This status stops a browser's EventSource from reconnecting.
    return job


@router.get(
    "/{id}/events",
    response_class=EventSourceResponse,
    responses={204: {"description": "`Last-Event-ID` is that of the `done` event."}},
)
async def stream_events(
    job: Annotated[Job, Depends(_job_to_stream)],
    request: Request,
    service: TheService,
    token: Caller,
    last_event_id: LastEventId = "0",
) -> AsyncIterator[ServerSentEvent]:
    """Send `trial` for each trial, `job` when the job changes, and last `done` with the ended job."""
    sent_trials, sent_job = int(last_event_id), None
    update: Update | None = Update(job)
    with request.app.state.job_watcher.subscribe(job.id, token) as subscription:
        while update is not None:
            async for trial in _trials_after(service, update, sent_trials):
                if subscription.closed:
                    return
                yield ServerSentEvent(event="trial", id=str(trial.number), data=trial)
                sent_trials = trial.number
            job = update.job.as_withdrawn(update.requesters.get(owner_name(token)))
            if job.ended:
                yield ServerSentEvent(event="done", id=str(DONE_ID), data=job)
                return
            if job != sent_job:
                yield ServerSentEvent(event="job", data=job)
                sent_job = job
            update = await subscription.next()


async def _trials_after(service: Service, update: Update, number: int) -> AsyncIterator[StoredTrial]:
    """Yield the job's trials after `number`. Only a stream that is behind the watcher reads the store itself."""
    while number < update.job.trials:
        batch = [trial for trial in update.new_trials if trial.number > number]
        if not batch or batch[0].number != number + 1:
            batch = await _read_trials(service, update.job.id, number)
        if not batch:
            return
        for trial in batch:
            yield trial
        number = batch[-1].number


@tenacity.retry(retry=tenacity.retry_if_exception_type(UNAVAILABLE), wait=tenacity.wait_fixed(1))
async def _read_trials(service: Service, job_id: str, after: int) -> list[StoredTrial]:
    return (await run_in_threadpool(list_trials, job_id, service, cursor=str(after))).items
