"""Finds the stored workloads near a given one. Coordinates are never stored, so a release may change the distance."""

import json
import threading
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from history_db import devices
from history_db.database import Query
from history_db.tables import schedules, workloads
from tuner.devices.distance import device_distance
from tuner.ops import Ranged, Workload, parse_workload
from warmtune._runtime.device import Device

MAX_GAPS = 32
BATCH_ROWS = 5000
_SCHEDULES = (
    sa.select(schedules.c.pk, schedules.c.workload_pk, schedules.c.device_pk, workloads.c.key)
    .join(workloads)
    .where(schedules.c.job_id.is_distinct_from(sa.bindparam("job_id")))
    .order_by(schedules.c.pk)
    .limit(BATCH_ROWS)
)
_NEWER = _SCHEDULES.where(schedules.c.pk > sa.bindparam("last_pk"))


class Near(NamedTuple):
    workload_pk: int
    device_pk: int
    device: Device
    distance: float
    same_workload: bool


class _Group(NamedTuple):
    name: str
    in_first_release: bool
    device_pk: int


@dataclass(frozen=True)
class _Points:
    """Comparable workloads that have a schedule on one device and toolchain."""

    workload_pks: NDArray[np.int64]
    coordinates: NDArray[np.float32]
    """A row for each workload. It is stored by columns, which NumPy scans three times as fast."""


class NearestIndex:
    """An in-memory index of the tuned points, which threads may share. Each query first reads the new schedules."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._points: dict[_Group, _Points] = {}
        self._devices: dict[int, Device] = {}
        self._known: set[tuple[int, int]] = set()
        self._last_pk = 0
        # PostgreSQL hands out keys before their rows commit, so a key that was skipped may still appear.
        self._gaps: list[range] = []

    def nearest(
        self,
        connection: sa.Connection,
        workload: Workload,
        device: Device,
        count: int,
        *,
        only_here: bool = False,
        first_release_only: bool = False,
        but_job_id: str = "",
    ) -> list[Near]:
        """Return the `count` nearest workloads of each device, nearest first. `only_here` keeps to this device."""
        self.refresh(connection, but_job_id)
        return self.nearest_known(workload, device, count, only_here=only_here, first_release_only=first_release_only)

    def nearest_known(
        self,
        workload: Workload,
        device: Device,
        count: int,
        *,
        only_here: bool = False,
        first_release_only: bool = False,
    ) -> list[Near]:
        """Return what `nearest` would, as of the last refresh. A batch refreshes once."""
        with self._lock:
            groups = [
                (group.device_pk, self._devices[group.device_pk], points)
                for group, points in self._points.items()
                if group.name == workload.group and (group.in_first_release or not first_release_only)
            ]
        here = np.array(workload.coordinates, np.float32)
        found = []
        for device_pk, other, points in groups:
            apart = device_distance(device, other)
            if not np.isfinite(apart) or (only_here and apart > 0):
                continue
            offsets = points.coordinates - here
            distances = np.sqrt(np.einsum("ij,ij->i", offsets, offsets))
            for row in np.argpartition(distances, min(count, len(distances)) - 1)[:count]:
                distance = float(distances[row])
                found.append(Near(int(points.workload_pks[row]), device_pk, other, distance + apart, distance == 0))
        return sorted(found, key=lambda near: (near.distance, near.workload_pk, near.device_pk))

    def refresh(self, connection: sa.Connection, but_job_id: str = "") -> None:
        """Read the schedules that were added since the last call.

        A transaction that has added a schedule names its job in `but_job_id`, so that it is skipped. If that
        transaction were rolled back, SQLite would give the schedule's key to another.
        """
        with self._lock:
            if self._gaps:
                in_gaps = sa.or_(*(schedules.c.pk.between(gap[0], gap[-1]) for gap in self._gaps))
                self._read(connection, _SCHEDULES.where(in_gaps), job_id=but_job_id)
            while self._read(connection, _NEWER, job_id=but_job_id, last_pk=self._last_pk) == BATCH_ROWS:
                pass

    def _read(self, connection: sa.Connection, query: Query, **values: object) -> int:
        rows = connection.execute(query, values).all()
        if any(row.device_pk not in self._devices for row in rows):
            self._devices = {entry.pk: entry.device for entry in devices.stored(connection)}
        added: dict[_Group, dict[int, tuple[float, ...]]] = {}
        for pk, workload_pk, device_pk, key in rows:
            self._saw(pk)
            if (workload_pk, device_pk) not in self._known:
                self._known.add((workload_pk, device_pk))
                if not isinstance(workload := parse_workload(json.loads(key)), Ranged):
                    group = _Group(workload.group, workload.in_first_release, device_pk)
                    added.setdefault(group, {})[workload_pk] = workload.coordinates
        for group, new in added.items():
            pks, matrix = np.array(list(new), np.int64), np.array(list(new.values()), np.float32)
            if old := self._points.get(group):
                pks, matrix = np.concatenate((old.workload_pks, pks)), np.concatenate((old.coordinates, matrix))
            self._points[group] = _Points(pks, np.asfortranarray(matrix))
        return len(rows)

    def _saw(self, pk: int) -> None:
        if pk == self._last_pk + 1:
            self._last_pk = pk
        elif pk > self._last_pk:
            self._gaps = [*self._gaps, range(self._last_pk + 1, pk)][-MAX_GAPS:]
            self._last_pk = pk
        else:
            halves = ((range(gap.start, pk), range(pk + 1, gap.stop)) if pk in gap else (gap,) for gap in self._gaps)
            self._gaps = [gap for pair in halves for gap in pair if gap]
