"""Resolves a request's `device` field to one stored device."""

import sqlalchemy as sa

from history_db import devices
from history_db.database import Database
from history_db.devices import StoredDevice
from service.problems import bad_field

RETIRED_S = 3600
"""A device that was last seen this long before another no longer counts for `auto`."""


def resolve(connection: sa.Connection, choice: str, *, imported_too: bool = False) -> StoredDevice:
    """Return the device that `auto`, `cuda`, `cpu` or an id means.

    With `imported_too`, it may be a device that is known only from an import.
    """
    known = [entry for entry in devices.current(connection) if imported_too or entry.offered_at is not None]
    choice = choice.lower()
    fitting = [entry for entry in known if choice in ("auto", entry.device.kind, entry.device.id)]
    if not fitting:
        wanted = {"auto": "a device", "cuda": "a GPU", "cpu": "a CPU"}.get(choice, repr(choice))
        others = f"; there are: {_ids(known)}" if known else "; start one with `warmtune worker`"
        raise bad_field("device", f"no worker has ever offered {wanted}{others}")

    latest = max(entry.seen_at or 0.0 for entry in fitting)
    fitting = [entry for entry in fitting if (entry.seen_at or 0.0) >= latest - RETIRED_S]
    fitting = [entry for entry in fitting if entry.device.kind == "cuda"] or fitting
    fitting = [entry for entry in fitting if entry.workers] or fitting
    if len(fitting) > 1:
        raise bad_field("device", f"{choice} could mean several models of device; name one of: {_ids(fitting)}")
    return fitting[0]


def resolve_filter(database: Database, choice: str | None) -> str | None:
    """Return a device filter as the store's queries take it, where `auto` has become the id that a lookup uses."""
    if choice is None or choice.lower() != "auto":
        return choice and choice.lower()
    return database.glance(lambda connection: resolve(connection, choice, imported_too=True)).device.id


def _ids(entries: list[StoredDevice]) -> str:
    return ", ".join(entry.device.id for entry in entries)
