"""Access tokens. Only a digest is stored: a secret has 256 random bits, so a slow hash would add nothing."""

import hashlib
import secrets
from collections.abc import Collection
from datetime import datetime
from typing import Literal, get_args

import sqlalchemy as sa
from pydantic import BaseModel, Field

from history_db import pages
from history_db.database import Now, new_id
from history_db.tables import tokens

Scope = Literal["read", "submit", "admin"]


class Token(BaseModel):
    pk: int = Field(default=0, exclude=True)
    id: str
    name: str
    scope: Scope = Field(description="Each scope includes those before it.")
    quota: int = Field(description="How many of its jobs may be queued or running at once.")
    created_at: datetime
    revoked_at: datetime | None

    def allows(self, scope: Scope) -> bool:
        return get_args(Scope).index(self.scope) >= get_args(Scope).index(scope)


class NewToken(Token):
    token: str = Field(description="The secret. It is shown this once.")


_ANY = sa.select(tokens.c.pk).limit(1)
_VALID = sa.select(tokens).where(tokens.c.digest == sa.bindparam("digest"), tokens.c.revoked_at.is_(None))


def owner_name(token: Token | None) -> str:
    """Return the name under which a caller's requests are recorded."""
    return token.id if token else ""


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def create(connection: sa.Connection, name: str, scope: Scope, quota: int) -> NewToken:
    secret = f"wt_{secrets.token_urlsafe(32)}"
    added = tokens.insert().values(
        id=new_id(), name=name, digest=_digest(secret), scope=scope, quota=quota, created_at=Now()
    )
    return NewToken(**connection.execute(added.returning(tokens)).one()._asdict(), token=secret)


def required(connection: sa.Connection) -> bool:
    """Return whether a token was ever created. Revoking the last token must lock the service, not open it."""
    return connection.scalar(_ANY) is not None


def verify(connection: sa.Connection, secret: str) -> Token | None:
    row = connection.execute(_VALID, {"digest": _digest(secret)}).first()
    return Token(**row._asdict()) if row else None


def revoked_among(connection: sa.Connection, token_pks: Collection[int]) -> set[int]:
    query = sa.select(tokens.c.pk).where(tokens.c.pk.in_(token_pks), tokens.c.revoked_at.is_not(None))
    return set(connection.scalars(query))


def revoke(connection: sa.Connection, token_id: str) -> Token | None:
    query = tokens.update().where(tokens.c.id == token_id)
    row = connection.execute(
        query.values(revoked_at=sa.func.coalesce(tokens.c.revoked_at, Now())).returning(tokens)
    ).first()
    return Token(**row._asdict()) if row else None


def page(connection: sa.Connection, limit: int = 100, cursor: str | None = None) -> pages.Page[Token]:
    rows, following = pages.fetch(connection, sa.select(tokens), tokens.c.pk, limit, cursor)
    return pages.Page(items=[Token(**row._asdict()) for row in rows], next=following)
