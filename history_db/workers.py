"""Workers and their heartbeats. Each heartbeat sets the time at which the worker will be taken for dead."""

import socket
from datetime import datetime
from typing import Literal

import sqlalchemy as sa
from pydantic import BaseModel, Field

from history_db import devices, pages, tables
from history_db.database import Now, new_id
from history_db.tables import jobs, workers
from warmtune._runtime.device import Device

WorkerStatus = Literal["starting", "running", "draining", "stopped", "lost"]
KEPT_S = 7 * 86400


class Worker(BaseModel):
    """One process that tunes on one device."""

    id: str
    status: WorkerStatus
    device: str
    toolchain: str
    host: str
    ordinal: int
    pid: int | None
    slots: int = Field(description="How many jobs it runs at once.")
    jobs: list[str] = Field(description="The jobs that it is running.")
    busy_s: float = Field(description="Seconds that the device has spent measuring.")
    busy_share: float = Field(description="The share of the last minute that the device spent measuring.")
    started_at: datetime
    heartbeat_at: datetime
    exit: str | None = Field(description="How it ended, if it did not end well.")


_STATUS = sa.case(
    (sa.or_(workers.c.state == "stopped", workers.c.expires_at > Now()), workers.c.state), else_="lost"
).label("status")


def register(connection: sa.Connection, device: Device, ordinal: int, slots: int, timeout_s: float) -> str:
    """Add a worker that is about to start, offer its device, and delete the workers that ended long ago."""
    connection.execute(workers.delete().where(workers.c.expires_at < Now() - KEPT_S))
    worker_id = new_id()
    connection.execute(
        workers.insert().values(
            id=worker_id,
            device_pk=devices.offer(connection, device),
            host=socket.gethostname(),
            ordinal=ordinal,
            slots=slots,
            state="starting",
            started_at=Now(),
            heartbeat_at=Now(),
            expires_at=Now() + timeout_s,
        )
    )
    return worker_id


def beat(connection: sa.Connection, worker_id: str, timeout_s: float, **fields: object) -> None:
    """Keep the worker alive for another `timeout_s`, and update the given columns."""
    device_pk = connection.scalar(
        workers.update()
        .where(workers.c.id == worker_id, workers.c.state != "stopped")
        .values(heartbeat_at=Now(), expires_at=Now() + timeout_s, **fields)
        .returning(workers.c.device_pk)
    )
    # The device's row is updated only once a minute, since all the workers with that model of device share it.
    stale = tables.devices.c.seen_at < Now() - 60
    connection.execute(tables.devices.update().where(tables.devices.c.pk == device_pk, stale).values(seen_at=Now()))


def stop(connection: sa.Connection, worker_id: str, exit: str | None = None) -> None:
    query = workers.update().where(workers.c.id == worker_id, workers.c.state != "stopped")
    connection.execute(query.values(state="stopped", expires_at=Now() - 1, busy_share=0.0, exit=exit))


def exit_of(connection: sa.Connection, worker_id: str) -> str | None:
    how: str | None = connection.scalar(sa.select(workers.c.exit).where(workers.c.id == worker_id))
    return how


def alive(connection: sa.Connection) -> set[str]:
    return set(connection.scalars(sa.select(workers.c.id).where(workers.c.expires_at > Now())))


def page(
    connection: sa.Connection,
    limit: int = 100,
    cursor: str | None = None,
    *,
    device: str | None = None,
    status: WorkerStatus | None = None,
    only_alive: bool = False,
) -> pages.Page[Worker]:
    query = sa.select(workers, _STATUS, tables.devices.c.id.label("device"), tables.devices.c.toolchain)
    query = pages.matching(query.join_from(workers, tables.devices).where(devices.chosen(device)), (_STATUS, status))
    if only_alive:
        query = query.where(workers.c.expires_at > Now())
    rows, following = pages.fetch(connection, query, workers.c.pk, limit, cursor)
    running: dict[str, list[str]] = {}
    for job_id, worker_id in connection.execute(sa.select(jobs.c.id, jobs.c.worker_id).filter_by(status="running")):
        running.setdefault(worker_id, []).append(job_id)
    return pages.Page(items=[Worker(**row._asdict(), jobs=running.get(row.id, [])) for row in rows], next=following)
