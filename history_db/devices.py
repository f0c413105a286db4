"""The devices in the store. A device has one row for each toolchain that it has been seen with."""

import functools
import json
from dataclasses import asdict, dataclass

import sqlalchemy as sa

from history_db.database import Now, insert
from history_db.tables import devices, workers
from warmtune._runtime.device import Device


@dataclass(frozen=True)
class StoredDevice:
    pk: int
    device: Device
    offered_at: float | None
    """When a worker last started on this device. It is None for a device that is known only from an import."""
    seen_at: float | None
    workers: int
    """The number of its workers that are alive now."""


_ALIVE = sa.select(sa.func.count()).where(workers.c.device_pk == devices.c.pk, workers.c.expires_at > Now())
_SPEC = sa.cast(devices.c.spec, sa.Text)
_ALL = sa.select(devices.c.pk, _SPEC, *devices.c["offered_at", "seen_at"], _ALIVE.scalar_subquery()).order_by(
    devices.c.pk
)


def chosen(choice: str | None) -> sa.ColumnElement[bool]:
    """Return the condition for a list's device filter, which is `cuda`, `cpu`, an id, or None for every device."""
    if choice in ("cuda", "cpu"):
        return devices.c.id.startswith(f"{choice}-")
    return sa.true() if choice is None else devices.c.id == choice


def ensure(connection: sa.Connection, device: Device) -> int:
    """Return the key of this device and toolchain, adding a row if it is new. Jobs are accepted only after `offer`."""
    row = {"id": device.id, "toolchain": device.toolchain, "spec": asdict(device)}
    connection.execute(insert(connection, devices).on_conflict_do_nothing(), row)
    query = sa.select(devices.c.pk).where(devices.c.id == device.id, devices.c.toolchain == device.toolchain)
    return int(connection.execute(query).scalar_one())


def offer(connection: sa.Connection, device: Device) -> int:
    """Record that a worker has this device, so that jobs for it are accepted."""
    pk = ensure(connection, device)
    connection.execute(
        devices.update().where(devices.c.pk == pk).values(spec=asdict(device), offered_at=Now(), seen_at=Now())
    )
    return pk


def stored(connection: sa.Connection) -> list[StoredDevice]:
    return [StoredDevice(pk, _decode(spec), *others) for pk, spec, *others in connection.execute(_ALL).all()]


@functools.lru_cache(maxsize=256)
def _decode(spec: str) -> Device:
    """Every lookup reads all the devices, so each is parsed only once."""
    return Device(**json.loads(spec))


def current(connection: sa.Connection) -> list[StoredDevice]:
    """Return each device once, in order of id, under the toolchain that its workers have now or had last."""
    ranked = sorted(stored(connection), key=lambda entry: (entry.workers > 0, entry.offered_at or 0.0))
    latest = {entry.device.id: entry for entry in ranked}
    return [latest[device_id] for device_id in sorted(latest)]
