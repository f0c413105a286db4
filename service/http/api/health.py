"""The routes for readiness and metrics."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from pydantic import BaseModel

from history_db import devices, workers
from history_db.database import UNAVAILABLE, StoreError
from history_db.jobs import jobs
from history_db.savings import savings_report
from service.context import Service
from service.http.api.parameters import TheService
from service.problems import ProblemError

router = APIRouter(tags=["operations"])


class Health(BaseModel):
    status: Literal["ok"]


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz")
def get_health(request: Request) -> Health:
    """Answer 200 if the database can be read and written, and otherwise 503. It needs no token, so it tells no more."""
    try:
        request.app.state.health_check.run()
    except (*UNAVAILABLE, StoreError, OSError):
        raise ProblemError(503, "the database is unavailable, or its disk is full") from None
    return Health(status="ok")


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics(service: TheService, request: Request) -> Response:
    """Give Prometheus the whole fleet's figures, from the store, and this process's own request times."""
    text = generate_latest(_StoreMetrics(service)) + generate_latest(request.app.state.request_seconds)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@dataclass(frozen=True)
class _StoreMetrics:
    service: Service

    def collect(self) -> Iterator[Metric]:
        with self.service.database.read() as connection:
            totals, known = jobs.totals(connection), devices.current(connection)
            alive = workers.page(connection, 100_000, only_alive=True).items
            saved = savings_report.report(connection)

        counts = GaugeMetricFamily("warmtune_jobs", "Jobs in each state.", labels=["device", "status"])
        trials = CounterMetricFamily("warmtune_trials", "Candidates measured.", labels=["device"])
        seconds = CounterMetricFamily("warmtune_search_seconds", "Time spent searching.", labels=["device"])
        live = GaugeMetricFamily("warmtune_workers", "Workers that are alive.", labels=["device"])
        for entry in known:
            device = entry.device.id
            rows = {row.status: row for row in totals if row.device == device}
            for status in get_args(jobs.JobStatus):
                counts.add_metric([device, status], rows[status].jobs if status in rows else 0)
            trials.add_metric([device], sum(row.trials for row in rows.values()))
            seconds.add_metric([device], sum(row.seconds for row in rows.values()))
            live.add_metric([device], sum(worker.device == device for worker in alive))

        labels = ["device", "host", "worker"]
        busy = CounterMetricFamily("warmtune_device_busy_seconds", "Time spent measuring.", labels=labels)
        for worker in alive:
            busy.add_metric([worker.device, worker.host, worker.id], worker.busy_s)

        savings = GaugeMetricFamily("warmtune_saved_seconds", "Search time saved. Do not sum kinds.", labels=["kind"])
        for kind in ("measured", "estimated", "reused"):
            savings.add_metric([kind], getattr(saved, kind).saved_s)
        yield from (counts, trials, seconds, live, busy, savings)
