"""The page of devices and workers."""

from collections import Counter
from datetime import UTC, datetime

import sqlalchemy as sa
from fastapi import APIRouter, Request, Response

from history_db import devices, workers
from history_db.database import Now
from history_db.jobs import jobs
from service.http.api.parameters import MAX_PAGE, TheService
from service.http.dashboard.rendering import PageRoute, render

ENDED_SHOWN = 10

router = APIRouter(route_class=PageRoute)


@router.get("/workers")
def workers_page(request: Request, service: TheService) -> Response:
    with service.database.read() as connection:
        known = devices.current(connection)
        alive = workers.page(connection, MAX_PAGE, only_alive=True).items
        ended = [
            w for status in ("lost", "stopped") for w in workers.page(connection, ENDED_SHOWN, status=status).items
        ]
        running = jobs.several(connection, [job_id for worker in alive for job_id in worker.jobs])
        totals = jobs.totals(connection)
        # Heartbeats are on the database's clock.
        now = datetime.fromtimestamp(connection.execute(sa.select(Now())).scalar_one(), UTC)
    work = {entry.device.id: Counter[str]() for entry in known}
    for row in totals:
        work.setdefault(row.device, Counter()).update({row.status: row.jobs, "trials": row.trials})
    return render(
        request,
        "workers.html",
        known=known,
        devices={entry.device.id: entry.device for entry in known},
        work=work,
        alive=alive,
        ended=sorted(ended, key=lambda worker: worker.heartbeat_at, reverse=True),
        labels={job.id: job.label for job in running},
        now=now,
    )
