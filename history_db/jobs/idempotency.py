"""Remembers which job answered each `Idempotency-Key`."""

import sqlalchemy as sa

from history_db.tables import idempotency_keys


def recall(connection: sa.Connection, owner: str, key: str) -> tuple[str, str] | None:
    """Return the digest of the request that first used the key, and the id of its job."""
    row = connection.execute(sa.select(idempotency_keys).filter_by(owner=owner, key=key)).first()
    return (row.digest, row.job_id) if row else None


def remember(connection: sa.Connection, owner: str, key: str, digest: str, job_id: str) -> None:
    connection.execute(idempotency_keys.insert().values(owner=owner, key=key, digest=digest, job_id=job_id))


def forget(connection: sa.Connection, owner: str) -> None:
    connection.execute(idempotency_keys.delete().filter_by(owner=owner))
