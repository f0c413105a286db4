"""Workloads, stored once each under their canonical key."""

import json
from functools import lru_cache

import sqlalchemy as sa

from history_db.database import insert
from history_db.tables import workloads
from tuner.ops import Workload, parse_workload


@lru_cache(maxsize=4096)
def decode(key: str) -> Workload:
    return parse_workload(json.loads(key))


def ensure(connection: sa.Connection, workload: Workload) -> int:
    """Return the key of the workload's row, adding the row if it is new."""
    query = sa.select(workloads.c.pk).where(workloads.c.key == workload.key)
    pk: int | None = connection.scalar(query)
    if pk is not None:
        return pk
    row = {"key": workload.key, "op": workload.op, "dtype": workload.dtype, "label": workload.label}
    connection.execute(insert(connection, workloads).on_conflict_do_nothing(), row)
    return int(connection.execute(query).scalar_one())
