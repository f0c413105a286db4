"""Decides what a cancel means for a job or a model, which several tokens may have asked for."""

import sqlalchemy as sa

from history_db.database import Row
from history_db.jobs import requesters
from history_db.jobs.jobs import OPEN
from history_db.tokens import Token, owner_name
from service.problems import ProblemError


def cancel_request(connection: sa.Connection, table: sa.Table, subject: Row, token: Token | None) -> bool:
    """Cancel the token's own request for a locked job or model, and return whether the work itself must stop.

    It must if nobody else wants it, or if an admin cancels it without having a request of its own to withdraw.
    """
    if subject.status in OPEN and requesters.withdraw(connection, table, subject, token):
        return False
    if token is None or token.allows("admin") or subject.token_pk == token.pk:
        return subject.status in OPEN
    if owner_name(token) in requesters.of(connection, subject.id):
        return False
    noun = table.name.removesuffix("s")
    raise ProblemError(403, f"only a token that submitted a {noun}, or an admin, can cancel it")
