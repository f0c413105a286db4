"""Pins. A pinned schedule is the one served for its workload, device and toolchain, whatever is found later."""

import sqlalchemy as sa

from history_db.database import Row, lock
from history_db.tables import schedules
from history_db.winners.schedules import HAS_LIBRARY


def pin(connection: sa.Connection, schedule_id: str) -> bool:
    """Pin the schedule in place of any other. Return False, changing nothing, if it is unknown or has no library."""
    row = _locked(connection, schedule_id)
    if row is None or not row.has_library:
        return False
    rivals = schedules.update().filter_by(workload_pk=row.workload_pk, device_pk=row.device_pk, pinned=True)
    connection.execute(rivals.values(pinned=False))
    connection.execute(schedules.update().filter_by(pk=row.pk).values(pinned=True))
    return True


def unpin(connection: sa.Connection, schedule_id: str) -> None:
    if row := _locked(connection, schedule_id):
        connection.execute(schedules.update().filter_by(pk=row.pk).values(pinned=False))


def _locked(connection: sa.Connection, schedule_id: str) -> Row | None:
    this = schedules.c.id == schedule_id
    lock(connection, f"schedule {connection.scalar(sa.select(schedules.c.workload_pk).where(this))}")
    return connection.execute(sa.select(schedules, HAS_LIBRARY.label("has_library")).where(this)).first()
