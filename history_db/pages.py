"""Pagination. A cursor is the last key seen, so a page costs the same wherever it lies in the list."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import sqlalchemy as sa
from pydantic import BaseModel

from history_db.database import Query, Row

Item = TypeVar("Item")


class Page(BaseModel, Generic[Item]):
    items: list[Item]
    next: str | None


def fetch(
    connection: sa.Connection,
    query: Query,
    key: sa.Column[int],
    limit: int,
    cursor: str | None,
    *,
    newest_first: bool = True,
) -> tuple[Sequence[Row], str | None]:
    """Return one page of the query's rows, which must include `key`, and the cursor of the next page."""
    if cursor is not None:
        last = sa.literal(int(cursor), sa.BigInteger)
        query = query.where(key < last if newest_first else key > last)
    rows = connection.execute(query.order_by(key.desc() if newest_first else key).limit(limit + 1)).all()
    return rows[:limit], str(rows[limit - 1]._mapping[key]) if len(rows) > limit else None


def matching(query: Query, *filters: tuple[sa.ColumnElement[Any], object]) -> Query:
    """Return the query narrowed by each (column, value) filter whose value is not None."""
    return query.where(*(column == value for column, value in filters if value is not None))
