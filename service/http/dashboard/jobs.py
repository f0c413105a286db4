"""The queue and the list of jobs, and the page of one job."""

import json
from collections.abc import Callable
from operator import attrgetter
from typing import Annotated, Any, get_args

import sqlalchemy as sa
from fastapi import APIRouter, Query, Request, Response

from history_db.jobs import jobs, models, queue_order, trial_summary
from history_db.jobs.jobs import Job, JobStatus, Seed
from history_db.jobs.trials import StoredTrial
from history_db.pages import Page
from history_db.winners import schedules
from history_db.winners.schedules import Schedule
from service.http.api.jobs import cancel_job, get_job, list_trials
from service.http.api.parameters import MAX_PAGE, Caller, TheService
from service.http.dashboard import ranges, spreadsheet
from service.http.dashboard.formats import knobs
from service.http.dashboard.parameters import OPS, ROWS, STRATEGIES, ListFilters, devices_by_id
from service.http.dashboard.rendering import PageRoute, render
from service.http.dashboard.roofline import speed
from service.http.prefix import see_other
from tuner.ops import Ranged
from tuner.records import StrategyName

QUEUE_SHOWN = 12

router = APIRouter(route_class=PageRoute)


class JobFilters(ListFilters):
    status: JobStatus | None = None
    strategy: StrategyName | None = None


@router.get("/jobs")
def jobs_page(request: Request, service: TheService, filters: Annotated[JobFilters, Query()]) -> Response:
    filters = filters.resolved(service)
    with service.database.read() as connection:
        page = jobs.page(connection, ROWS, filters.cursor, **filters.chosen)
        unfiltered = not filters.chosen and filters.cursor is None
        queue = queue_order.first(connection, QUEUE_SHOWN) if unfiltered else []
        devices = devices_by_id(connection)
    choices = {"ops": OPS, "strategies": STRATEGIES, "statuses": get_args(JobStatus), "devices": devices}
    return render(request, "jobs.html", page=page, queue=queue, filters=filters, **choices)


@router.get("/jobs.csv")
def jobs_csv(service: TheService, filters: Annotated[JobFilters, Query()]) -> Response:
    filters = filters.resolved(service)

    def read(cursor: str | None) -> Page[Job]:
        with service.database.read() as connection:
            return jobs.page(connection, MAX_PAGE, cursor, **filters.chosen)

    plain = ("id", "label", "device", "strategy", "history", "status", "trials", "seconds", "stop_reason", "error")
    columns: dict[str, Callable[[Job], object]] = {
        **{name: attrgetter(name) for name in plain},
        "seeds": lambda job: len(job.seeds),
        "latency_us": lambda job: job.best and job.best.latency_us,
        # A column for each kind, so that summing one never mixes them.
        "measured_saved_s": lambda job: _saved_s(job, "measured"),
        "estimated_saved_s": lambda job: _saved_s(job, "estimated"),
        "reused_saved_s": lambda job: _saved_s(job, "reused"),
        "created_at": attrgetter("created_at"),
        "workload": attrgetter("workload.key"),
    }
    return spreadsheet.download("jobs", columns, read)


@router.get("/jobs/{id}")
def job_page(id: str, request: Request, service: TheService, token: Caller) -> Response:
    job = get_job(id, service, token)
    with service.database.read() as connection:
        devices, twin = devices_by_id(connection), _twin(connection, job)
        points = models.get(connection, job.id)
        point_ids = [job_id for layer in points.layers for job_id in layer.job_ids] if points else []
        return render(
            request,
            "job.html",
            job=job,
            twin=twin,
            is_range=isinstance(job.workload, Ranged),
            points=points,
            point_jobs=jobs.several(connection, point_ids) if point_ids else [],
            curve=job.best
            and ranges.latency_against_size(connection, job.workload, job.best.config, devices[job.device]),
            devices=devices,
            speed=speed(job.workload, devices[job.device], job.best.latency_us if job.best else job.fastest_us),
            progress=_progress(connection, job, twin),
            neighbours=[(seed, _schedule_of(connection, seed)) for seed in job.seeds],
            families=trial_summary.by_family(connection, job.id),
            origins=trial_summary.by_origin(connection, job.id),
            failures=trial_summary.failures(connection, job.id),
            fastest=trial_summary.fastest(connection, job.id),
        )


@router.post("/jobs/{id}/cancel")
def cancel_job_form(id: str, request: Request, service: TheService, token: Caller) -> Response:
    return see_other(request, f"/jobs/{cancel_job(id, service, token).id}")


@router.get("/jobs/{id}/trials.csv")
def trials_csv(id: str, service: TheService) -> Response:
    columns: dict[str, Callable[[StoredTrial], object]] = {name: attrgetter(name) for name in StoredTrial.model_fields}
    columns["config"] = lambda trial: json.dumps(trial.config)
    return spreadsheet.download(f"trials-{id}", columns, lambda cursor: list_trials(id, service, cursor=cursor))


def _saved_s(job: Job, kind: str) -> float | None:
    return job.saving.saved_s if job.saving and job.saving.kind == kind else None


def _schedule_of(connection: sa.Connection, seed: Seed) -> Schedule | None:
    """Return a neighbour's current schedule. A neighbour from the starter history has none."""
    return next(iter(schedules.page(connection, 1, workload=seed.workload, device=seed.device).items), None)


def _control_id(job: Job) -> str | None:
    measured = job.saving.basis if job.saving and job.saving.kind == "measured" else []
    return next(iter(measured), job.control_id)


def _twin(connection: sa.Connection, job: Job) -> Job | None:
    """Return the job's control or, for a control, the job that is measured against it."""
    if control_id := _control_id(job):
        return jobs.get(connection, control_id)
    others = jobs.page(connection, ROWS, workload=job.workload, device=job.device, history=not job.history).items
    if not job.history:
        return next((other for other in others if _control_id(other) == job.id), None)
    # Until a search ends it has no saving, but the control that it will be measured against may be known.
    controls = (other for other in others if other.status == "succeeded" and other.toolchain == job.toolchain)
    return None if job.ended else next(controls, None)


def _progress(connection: sa.Connection, job: Job, twin: Job | None) -> dict[str, Any]:
    """Return the figures for the chart of the job's progress."""

    def line(one: Job) -> dict[str, Any]:
        curve = trial_summary.curve(connection, one.id) if one.curve is None else one.curve
        return {"curve": curve, "seconds": one.seconds, "control": not one.history}

    return {
        "job": line(job),
        "twin": twin and line(twin),
        "target_us": job.saving and job.saving.target_us,
        "trials": [
            {
                "elapsed_s": trial.elapsed_s,
                "latency_us": trial.latency_us,
                "seed": trial.origin == "seed",
                "disturbed": trial.disturbed,
                "text": f"#{trial.number} {trial.config['family']}, {trial.origin}\n{knobs(trial.config)}",
            }
            for trial in trial_summary.sample(connection, job.id, job.trials)
        ],
    }
