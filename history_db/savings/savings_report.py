"""Sums the savings of many jobs. The kinds of saving are never added together."""

from datetime import UTC, datetime
from typing import Any, Literal

import sqlalchemy as sa
from pydantic import BaseModel, Field

from history_db import pages
from history_db.database import Query, Row
from history_db.devices import chosen
from history_db.tables import devices, jobs, pruned_jobs, savings, workloads
from tuner.records import StrategyName

GroupBy = Literal["day", "hour", "device", "op", "strategy"]
_PERIOD_S = {"day": 86400, "hour": 3600}
_NAMES = tuple(column.name for column in pruned_jobs.c if column.name not in ("id", "status", "trials"))
SAVED = sa.union_all(
    sa.select(*((jobs if name in jobs.c else savings).c[name] for name in _NAMES)).join_from(savings, jobs),
    sa.select(*pruned_jobs.c[_NAMES]).where(pruned_jobs.c.kind.is_not(None)),
).subquery("saved")
"""Every job that has a saving, pruned or not, together with that saving."""
SUMS = (
    sa.func.count().label("jobs"),
    sa.func.count().filter(SAVED.c.seeded).label("seeded"),
    sa.func.sum(SAVED.c.seconds).label("seconds"),
    *(sa.func.sum(SAVED.c[name]).label(name) for name in ("saved_s", "without_history_s")),
)
"""The columns that `Totals.add` reads, besides `kind`."""


class Total(BaseModel):
    jobs: int = 0
    saved_s: float = 0.0
    with_history_s: float = 0.0
    without_history_s: float = 0.0


class Totals(BaseModel):
    measured: Total = Field(default_factory=Total, description="Against a control on the same workload and device.")
    estimated: Total = Field(default_factory=Total, description="Against the cold jobs of similar workloads.")
    reused: Total = Field(default_factory=Total, description="Repeats that were answered from the store.")
    unknown_jobs: int = Field(default=0, description="Searches with nothing to compare them with.")
    searches: int = Field(default=0, description="Jobs that searched with `history` and succeeded.")
    seeded_searches: int = Field(default=0, description="Those of them that had seeds.")
    search_s: float = Field(default=0.0, description="The time that those searches took.")

    def add(self, row: Row) -> None:
        if row.kind != "reused":
            self.searches += row.jobs
            self.seeded_searches += row.seeded
            self.search_s += row.seconds
        if row.kind == "unknown":
            self.unknown_jobs += row.jobs
        else:
            total = getattr(self, row.kind)
            total.jobs += row.jobs
            total.saved_s += row.saved_s
            total.without_history_s += row.without_history_s
            # It is derived, since the first release stored less for a job that stopped short of its control.
            total.with_history_s = total.without_history_s - total.saved_s


class Group(Totals):
    key: str = Field(description="A device's id, an operator, a strategy, or the start of a day or an hour in UTC.")


class Savings(Totals):
    """Search time saved by the history."""

    groups: list[Group] = []


def report(
    connection: sa.Connection,
    *,
    group_by: GroupBy | None = None,
    device: str | None = None,
    op: str | None = None,
    strategy: StrategyName | None = None,
    since: datetime | None = None,
) -> Savings:
    source: sa.FromClause = SAVED
    if op or group_by == "op":
        source = source.join(workloads, workloads.c.pk == SAVED.c.workload_pk)
    if device or group_by == "device":
        source = source.join(devices, devices.c.pk == SAVED.c.device_pk)
    keys = [_key(connection, group_by).label("key")] if group_by else []
    query: Query = sa.select(*keys, SAVED.c.kind, *SUMS).select_from(source)
    query = pages.matching(query.where(chosen(device)), (workloads.c.op, op), (SAVED.c.strategy, strategy))
    if since is not None:
        query = query.where(SAVED.c.finished_at >= since.replace(tzinfo=since.tzinfo or UTC).timestamp())

    whole, groups = Savings(), dict[str, Group]()
    for row in connection.execute(query.group_by(*keys, SAVED.c.kind)):
        whole.add(row)
        if group_by:
            key = row.key
            if group_by in _PERIOD_S:
                key = f"{datetime.fromtimestamp(key * _PERIOD_S[group_by], UTC):%Y-%m-%dT%H:%M:%SZ}"
            groups.setdefault(key, Group(key=key)).add(row)
    whole.groups = [groups[key] for key in sorted(groups)]
    return whole


def _key(connection: sa.Connection, group_by: GroupBy) -> sa.ColumnElement[Any]:
    if group_by not in _PERIOD_S:
        return {"device": devices.c.id, "op": workloads.c.op, "strategy": SAVED.c.strategy}[group_by]
    periods = SAVED.c.finished_at / sa.literal_column(str(_PERIOD_S[group_by]), sa.Double)
    # PostgreSQL's cast rounds; SQLite's truncates, and it may have been built without floor().
    return sa.cast(sa.func.floor(periods) if connection.dialect.name == "postgresql" else periods, sa.Integer)
