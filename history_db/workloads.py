"""Workloads, stored once each under their canonical key."""

import json
from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated, Any

import sqlalchemy as sa
from pydantic import BeforeValidator

from history_db.database import insert
from history_db.tables import workloads
from tuner.ops import Ranged, Workload, WorkloadField, parse_workload
from tuner.ops.lib.ranged import outline

MAX_VALUES = 2000


def _check_size(fields: Any) -> Any:
    values = [fields]
    for value in values:  # The list grows as it is walked.
        if isinstance(value, dict | list | tuple):
            if len(values) + len(value) > MAX_VALUES + 1:
                raise ValueError(f"its fields and lists are over the limit of {MAX_VALUES:,} values in all")
            values += value.values() if isinstance(value, dict) else value
    return fields


BoundedWorkload = Annotated[WorkloadField, BeforeValidator(_check_size)]
"""A workload from outside. Its size is checked first, because pydantic builds an error for every bad value."""


@lru_cache(maxsize=4096)
def decode(key: str) -> Workload:
    return parse_workload(json.loads(key))


def row_of(workload: Workload) -> dict[str, str | None]:
    described = {"key": workload.key, "op": workload.op, "dtype": workload.dtype, "label": workload.label}
    return {**described, "outline": outline(workload) if isinstance(workload, Ranged) else None}


def ensure(connection: sa.Connection, workload: Workload) -> int:
    """Return the key of the workload's row, adding the row if it is new."""
    return ensure_all(connection, [workload])[workload]


def ensure_all(connection: sa.Connection, wanted: Iterable[Workload]) -> dict[Workload, int]:
    """Return the key of each workload's row, adding those that are new in one statement."""
    by_key = {workload.key: workload for workload in wanted}
    query = sa.select(workloads.c.key, workloads.c.pk).where(workloads.c.key.in_(by_key))
    pks = {row.key: row.pk for row in connection.execute(query)}
    # The rows are sorted so that two transactions which add the same workloads cannot deadlock.
    if new := [by_key[key] for key in sorted(by_key.keys() - pks.keys())]:
        rows = list(map(row_of, new))
        connection.execute(insert(connection, workloads).on_conflict_do_nothing(), rows)
        pks = {row.key: row.pk for row in connection.execute(query)}
    return {workload: pks[key] for key, workload in by_key.items()}
