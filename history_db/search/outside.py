"""Results that other tuners logged. They give latencies to compare with and configs to try, but are never served."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import sqlalchemy as sa
from pydantic import BaseModel, Field

from history_db import workloads
from history_db.database import ListQuery, insert
from history_db.tables import outside_records
from history_db.tables import workloads as workload_table
from tuner.ops import Workload
from tuner.records import Config, Trial
from tuner.task import Neighbour
from warmtune._runtime.device import Device

MAX_CONFIGS = 16
DISTANCE = 1.0
"""The distance given to a logged config. Its workload is the same, but it was tuned for another tuner's kernel."""


class Logged(NamedTuple):
    """One workload's results in a log, on one target."""

    workload: Workload
    tuner: str
    device: str
    latency_us: float | None
    configs: tuple[tuple[float, Config], ...]
    """The configs with their latencies, fastest first. They have only the knobs that the other tuner has too."""


class OutsideFigure(BaseModel):
    """The best latency in another tuner's log. It was not measured here, nor by the same method."""

    tuner: str
    device: str = Field(description="The device as the log describes it, which is not a device's id.")
    latency_us: float


_OF_WORKLOAD = (
    sa.select(outside_records)
    .join(workload_table)
    .where(workload_table.c.key == sa.bindparam("key"))
    .order_by(outside_records.c.latency_us)
    .limit(16)
)
_LOGGED_KEYS = ListQuery(
    lambda is_listed: sa.select(workload_table.c.key).join(outside_records).where(is_listed(workload_table.c.key))
)


def add(connection: sa.Connection, logged: Logged) -> bool:
    """Store a logged result. Return False if the store has one as fast for this workload, tuner and device."""
    names = {
        "workload_pk": workloads.ensure(connection, logged.workload),
        "tuner": logged.tuner,
        "device": logged.device,
    }
    configs = [{"latency_us": latency_us, "config": config.to_json()} for latency_us, config in logged.configs]
    results = {"latency_us": logged.latency_us, "configs": configs}
    added = insert(connection, outside_records).values(names | results)
    faster = outside_records.c.latency_us > logged.latency_us
    changed = added.on_conflict_do_update(index_elements=list(names), set_=results, where=faster)
    return connection.scalar(changed.returning(outside_records.c.pk)) is not None


def logged_among(connection: sa.Connection, keys: Collection[str]) -> set[str]:
    """Return those of the workloads' keys that another tuner has logged."""
    return {row.key for row in _LOGGED_KEYS.rows(connection, {"key": keys})} if keys else set()


def figures(connection: sa.Connection, workload: Workload) -> list[OutsideFigure]:
    return [OutsideFigure(**row._asdict()) for row in connection.execute(_OF_WORKLOAD, {"key": workload.key})]


def neighbours(connection: sa.Connection, workload: Workload, device: Device) -> tuple[Neighbour, ...]:
    """Return the logged configs as seeds. Each lacks some knobs, so it is refitted and never trains the cost model."""
    found = []
    for row in connection.execute(_OF_WORKLOAD, {"key": workload.key}):
        if row.configs and row.device.startswith("llvm") == (device.kind == "cpu"):
            trials = (Trial(Config.of(**c["config"]), 0, "random", "ok", c["latency_us"], 0.0) for c in row.configs)
            found.append(Neighbour(workload, replace(device, model=f"{row.tuner} log"), DISTANCE, tuple(trials)))
    return tuple(found)
