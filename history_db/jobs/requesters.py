"""Tracks the tokens that share a job or a model, so that each can withdraw without stopping the others' search.

A subject is the row of a job or a model. It has rows here only once a second token has joined it. Its own `token_pk`
always names a requester that has not withdrawn, whose quota it counts against.
"""

from collections.abc import Collection
from datetime import UTC, datetime

import sqlalchemy as sa

from history_db.database import Now, Row, insert
from history_db.tables import requesters, tokens
from history_db.tokens import Token, owner_name


def count(subject_id: sa.Column[str]) -> sa.ColumnElement[int]:
    """Return an expression for the number of requesters that still want the subject."""
    staying = sa.select(sa.func.nullif(sa.func.count(), 0)).where(requesters.c.withdrawn_at.is_(None))
    return sa.func.coalesce(staying.where(requesters.c.subject_id == subject_id).scalar_subquery(), 1)


def stamp(subject_id: sa.Column[str]) -> sa.ColumnElement[float]:
    """Return an expression whose value changes whenever a requester joins the subject or withdraws."""
    total = sa.func.sum(sa.func.coalesce(requesters.c.withdrawn_at, 1.0))
    return sa.select(total).where(requesters.c.subject_id == subject_id).scalar_subquery()


def join(connection: sa.Connection, subject: Row, token: Token | None) -> None:
    """Add the token to the requesters of a subject whose row is locked."""
    if subject.token_pk == (token.pk if token else None):
        return
    first = connection.scalar(sa.select(tokens.c.id).where(tokens.c.pk == subject.token_pk)) or owner_name(None)
    added = insert(connection, requesters).on_conflict_do_update(
        index_elements=["subject_id", "owner"], set_={"withdrawn_at": None}
    )
    connection.execute(added, [{"subject_id": subject.id, "owner": owner} for owner in (first, owner_name(token))])


def of(connection: sa.Connection, subject_id: str) -> dict[str, datetime | None]:
    """Return when each requester of a shared subject withdrew, or None for those that have not."""
    return of_several(connection, [subject_id]).get(subject_id, {})


def of_several(connection: sa.Connection, subject_ids: Collection[str]) -> dict[str, dict[str, datetime | None]]:
    found: dict[str, dict[str, datetime | None]] = {}
    for subject_id, owner, at in connection.execute(
        requesters.select().where(requesters.c.subject_id.in_(subject_ids))
    ):
        found.setdefault(subject_id, {})[owner] = None if at is None else datetime.fromtimestamp(at, UTC)
    return found


def withdrawn_at(connection: sa.Connection, subject_id: str, token: Token | None) -> datetime | None:
    return of(connection, subject_id).get(owner_name(token))


def withdraw(connection: sa.Connection, table: sa.Table, subject: Row, token: Token | None) -> bool:
    """Withdraw the token's request for a locked subject, if it has one and others remain. Return whether it did."""
    staying = [owner for owner, at in of(connection, subject.id).items() if at is None]
    if owner_name(token) not in staying or len(staying) == 1:
        return False
    staying.remove(owner_name(token))
    own_row = requesters.update().filter_by(subject_id=subject.id, owner=owner_name(token))
    connection.execute(own_row.values(withdrawn_at=Now()))
    if subject.token_pk == (token.pk if token else None):
        successor = sa.select(tokens.c.pk).where(tokens.c.id == min(staying)).scalar_subquery()
        connection.execute(table.update().filter_by(pk=subject.pk).values(token_pk=successor))
    return True
