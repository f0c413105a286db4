"""Stores and reads trials. A trial is one candidate that a job measured, and they are numbered from 1."""

import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import sqlalchemy as sa
from pydantic import BaseModel, Field

from history_db import pages
from history_db.database import Row, insert, storable
from history_db.tables import jobs, trials
from tuner.ranges.records import config_from_json
from tuner.records import Config, Origin, Status, Trial


class StoredTrial(BaseModel):
    """One candidate, checked and timed."""

    number: int
    config: dict[str, Any]
    origin: Origin
    status: Status
    latency_us: float | None
    elapsed_s: float = Field(description="The time since the job started.")
    compile_s: float
    measure_s: float
    message: str
    disturbed: bool = Field(
        description="Something else was using the device while it was timed, so its latency is too high."
    )


def encode_config(config: Config) -> str:
    return json.dumps(config.to_json(), separators=(",", ":"))


@lru_cache(maxsize=16384)
def decode_config(text: str) -> Config:
    return config_from_json(json.loads(text))


def encode(job_pk: int, number: int, trial: Trial) -> dict[str, Any]:
    texts = {"config": encode_config(trial.config), "message": storable(trial.message)}
    return {**vars(trial), **texts, "job_pk": job_pk, "number": number}


def decode(row: Row) -> Trial:
    """Return the trial in a whole row of the table, whose columns after the key follow `Trial`'s fields."""
    return Trial(decode_config(row[2]), *row[3:])


def shown(row: Row) -> StoredTrial:
    return StoredTrial(**{**row._asdict(), "config": json.loads(row.config)})


def append(connection: sa.Connection, job_pk: int, stored: int, batch: Sequence[Trial]) -> None:
    """Add the trials that follow the first `stored`. A batch that is sent twice, after a lost reply, is added once."""
    if batch:
        rows = [encode(job_pk, number, trial) for number, trial in enumerate(batch, stored + 1)]
        connection.execute(insert(connection, trials).on_conflict_do_nothing(), rows)


def of_job(connection: sa.Connection, job_pk: int) -> tuple[Trial, ...]:
    query = sa.select(trials).where(trials.c.job_pk == job_pk).order_by(trials.c.number)
    return tuple(map(decode, connection.execute(query)))


def curve(measured: Iterable[Trial]) -> list[tuple[float, float]]:
    """Return (elapsed_s, latency_us) for each trial that was the fastest so far. Disturbed ones do not count."""
    points: list[tuple[float, float]] = []
    for trial in measured:
        if trial.quiet_us is not None and (not points or trial.quiet_us < points[-1][1]):
            points.append((trial.elapsed_s, trial.quiet_us))
    return points


def page(
    connection: sa.Connection,
    job_id: str,
    limit: int = 1000,
    cursor: str | None = None,
    *,
    status: Status | None = None,
    origin: Origin | None = None,
) -> pages.Page[StoredTrial]:
    job_pk = sa.select(jobs.c.pk).where(jobs.c.id == job_id).scalar_subquery()
    query = pages.matching(
        sa.select(trials).where(trials.c.job_pk == job_pk), (trials.c.status, status), (trials.c.origin, origin)
    )
    rows, following = pages.fetch(connection, query, trials.c.number, limit, cursor, newest_first=False)
    return pages.Page(items=[shown(row) for row in rows], next=following)
