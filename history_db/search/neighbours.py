"""Loads the workloads nearest to a new one, each with a bounded sample of its trials."""

import math
from collections.abc import Sequence

import sqlalchemy as sa

from history_db import tables, workloads
from history_db.database import Row
from history_db.jobs import trials
from history_db.search.nearest import Near, NearestIndex
from history_db.tables import jobs
from tuner.ops import Workload
from tuner.records import Trial
from tuner.task import Neighbour
from warmtune._runtime.device import Device

NEIGHBOURS = 16
ROWS_READ = 512
"""About this many of one neighbour's trials are read."""
FASTEST_KEPT = 96
OTHERS_KEPT = 160
"""The cost model learns from slow and failed candidates too, so an even sample of them is kept."""


def load(
    connection: sa.Connection, index: NearestIndex, workload: Workload, device: Device, *, but_job_pk: int = 0
) -> tuple[Neighbour, ...]:
    """Return the nearest workloads, and the same workload on every device of this kind, however unlike it is."""
    ranked = index.nearest(connection, workload, device, NEIGHBOURS)
    chosen = ranked[:NEIGHBOURS] + [near for near in ranked[NEIGHBOURS:] if near.same_workload][:NEIGHBOURS]
    return _with_trials(connection, chosen, but_job_pk)


def of_points(connection: sa.Connection, job: Row, device: Device) -> tuple[Neighbour, ...]:
    """Return the points of a range's job, with their trials."""
    layers = sa.select(tables.layers.c.workload_pk).join(tables.models).where(tables.models.c.id == job.id)
    chosen = [Near(workload_pk, job.device_pk, device, 0.0, True) for workload_pk in connection.scalars(layers)]
    return _with_trials(connection, chosen, job.pk)


def _with_trials(connection: sa.Connection, chosen: Sequence[Near], but_job_pk: int) -> tuple[Neighbour, ...]:
    if not chosen:
        return ()
    query = sa.select(
        jobs.c.pk, jobs.c.workload_pk, jobs.c.device_pk, jobs.c.trials, jobs.c.fastest_us, tables.workloads.c.key
    ).join_from(jobs, tables.workloads)
    query = query.where(
        jobs.c.workload_pk.in_({near.workload_pk for near in chosen}),
        jobs.c.trials > 0,
        jobs.c.pk != but_job_pk,
    )
    searches: dict[tuple[int, int], list[Row]] = {}
    for job in connection.execute(query.order_by(jobs.c.fastest_us.nulls_last())):
        searches.setdefault((job.workload_pk, job.device_pk), []).append(job)
    return tuple(
        Neighbour(workloads.decode(found[0].key), near.device, near.distance, _sample(connection, found))
        for near in chosen
        if (found := searches.get((near.workload_pk, near.device_pk)))
    )


# By position, a row's column is read several times faster than by name.
_CONFIG, _VERSION, _LATENCY = map(tables.trials.c.keys().index, ("config", "family_version", "latency_us"))
_OF_JOB = sa.select(tables.trials).where(
    tables.trials.c.job_pk == sa.bindparam("job_pk"),
    sa.or_(tables.trials.c.number % sa.bindparam("stride") == 0, tables.trials.c.latency_us <= sa.bindparam("good_us")),
)


def _sample(connection: sa.Connection, searches: Sequence[Row]) -> tuple[Trial, ...]:
    """Return trials with distinct configs from the searches that did best, fastest first."""
    rows: list[Row] = []
    for job in searches[:8]:
        thinning = {"stride": math.ceil(job.trials / ROWS_READ), "good_us": 1.1 * (job.fastest_us or 0)}
        rows += connection.execute(_OF_JOB, {"job_pk": job.pk, **thinning}).all()
        if len(rows) >= ROWS_READ:
            break
    rows.sort(key=lambda row: row[_LATENCY] or math.inf)
    distinct: dict[tuple[str, int], Row] = {}
    for row in rows:
        distinct.setdefault((row[_CONFIG], row[_VERSION]), row)
    ranked = list(distinct.values())
    rest = ranked[FASTEST_KEPT:]
    return tuple(map(trials.decode, ranked[:FASTEST_KEPT] + rest[:: max(1, math.ceil(len(rest) / OTHERS_KEPT))]))
