"""Lists the open jobs in about the order in which they will end."""

import sqlalchemy as sa

from history_db import tables
from history_db.jobs import jobs
from history_db.jobs.jobs import OPEN, Job


def first(connection: sa.Connection, limit: int) -> list[Job]:
    """Return the running jobs, then the waiting ones by priority and age, and last the controls that are held back."""
    job = tables.jobs.c
    order = (job.status != "running", job.held, job.priority.desc(), job.pk)
    ids = list(connection.scalars(sa.select(job.id).where(job.status.in_(OPEN)).order_by(*order).limit(limit)))
    return sorted(jobs.several(connection, ids), key=lambda found: ids.index(found.id))
