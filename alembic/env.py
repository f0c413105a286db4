"""Runs migrations on the connection that start-up passes in; from the `alembic` command, on the configured store."""

import sqlalchemy as sa
from alembic import context

from history_db.database import Database
from history_db.tables import metadata


def is_ours(name: str | None, kind: str, _parents: object) -> bool:
    """On SQLite the queue's tables share the file, and DBOS migrates those itself."""
    return kind != "table" or name in metadata.tables


def run(connection: sa.Connection) -> None:
    context.configure(
        connection, target_metadata=metadata, include_name=is_ours, render_as_batch=True, transactional_ddl=True
    )
    with context.begin_transaction():
        context.run_migrations()


if "connection" in context.config.attributes:
    run(context.config.attributes["connection"])
else:
    from service.context import store_url
    from service.settings import load_settings

    with Database(store_url(load_settings())).write() as connection:
        run(connection)
