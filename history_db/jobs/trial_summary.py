"""Summaries and samples of one job's trials. The database computes them, so they stay small for any job."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from history_db.database import Query, Row
from history_db.jobs.trials import StoredTrial, shown
from history_db.tables import jobs, trials

SAMPLED = 500
MESSAGES_KEPT = 5


@dataclass
class Failures:
    """The trials that failed in one way."""

    status: str
    trials: int
    messages: list[tuple[str, int]] = field(default_factory=list)
    """The commonest messages, each with its count."""


def _of(job_id: str, *columns: Any) -> Query:
    job_pk = sa.select(jobs.c.pk).where(jobs.c.id == job_id).scalar_subquery()
    return sa.select(*columns).where(trials.c.job_pk == job_pk)


def _timed(job_id: str, *columns: Any) -> Query:
    return _of(job_id, *columns).where(trials.c.latency_us.is_not(None))


def _stored(connection: sa.Connection, query: Query) -> list[StoredTrial]:
    return [shown(row) for row in connection.execute(query)]


def sample(connection: sa.Connection, job_id: str, count: int) -> list[StoredTrial]:
    """Return a sample of the timed trials of a job with `count` trials.

    It has all the early trials, since the seeds are among them, and evenly spaced later ones.
    """
    stride = max(1, math.ceil(count / SAMPLED) - 1)
    kept = sa.or_(trials.c.number <= SAMPLED, trials.c.number % stride == 0)
    return _stored(connection, _timed(job_id, trials).where(kept).order_by(trials.c.number))


def fastest(connection: sa.Connection, job_id: str, limit: int = 8) -> list[StoredTrial]:
    return _stored(
        connection, _timed(job_id, trials).order_by(*trials.c["disturbed", "latency_us", "number"]).limit(limit)
    )


def curve(connection: sa.Connection, job_id: str) -> list[tuple[float, float]]:
    """Return what the job's `curve` would be if it ended now."""
    before = sa.func.min(trials.c.latency_us).over(order_by=trials.c.number, rows=(None, -1))
    timed = (
        _timed(job_id, *trials.c["number", "elapsed_s", "latency_us"], before.label("before"))
        .where(~trials.c.disturbed)
        .subquery()
    )
    query = sa.select(timed.c.elapsed_s, timed.c.latency_us).order_by(timed.c.number)
    records = query.where(sa.or_(timed.c.before.is_(None), timed.c.latency_us < timed.c.before))
    return [(elapsed_s, latency_us) for elapsed_s, latency_us in connection.execute(records)]


def by_family(connection: sa.Connection, job_id: str) -> Sequence[Row]:
    """Return each family's `name`, number of `trials` and `fastest_us`, fastest first."""
    as_json = sa.cast if connection.dialect.name == "postgresql" else sa.type_coerce
    return _grouped(connection, job_id, as_json(trials.c.config, sa.JSON)["family"].as_string())


def by_origin(connection: sa.Connection, job_id: str) -> Sequence[Row]:
    """Return the same columns as `by_family`, for each origin."""
    return _grouped(connection, job_id, trials.c.origin)


def _grouped(connection: sa.Connection, job_id: str, name: sa.ColumnElement[Any]) -> Sequence[Row]:
    named = _of(job_id, name.label("name"), *trials.c["latency_us", "disturbed"]).subquery()
    best = sa.func.min(named.c.latency_us).filter(~named.c.disturbed).label("fastest_us")
    query = sa.select(named.c.name, sa.func.count().label("trials"), best).group_by(named.c.name)
    return connection.execute(query.order_by(best.nulls_last())).all()


def failures(connection: sa.Connection, job_id: str) -> list[Failures]:
    """Return the job's failed trials grouped by status, with the commonest status first."""
    count = sa.func.count()
    query = _of(job_id, trials.c.status, trials.c.message, count).where(trials.c.status != "ok")
    query = query.group_by(trials.c.status, trials.c.message).order_by(count.desc(), sa.func.min(trials.c.number))
    kinds: dict[str, Failures] = {}
    for status, message, times in connection.execute(query):
        kind = kinds.setdefault(status, Failures(status, 0))
        kind.trials += times
        if len(kind.messages) < MESSAGES_KEPT:
            kind.messages.append((message, times))
    return sorted(kinds.values(), key=lambda kind: -kind.trials)
