"""Brings a store's schema up to date at start-up."""

import sqlite3
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa
import tenacity

from history_db.database import BUSY_TIMEOUT_S, Database, StoreError, lock

HEAD = "0006"
"""The newest revision, named here so that opening a current store does not wait for Alembic to load."""


def migrate(database: Database) -> None:
    """Apply the missing migrations in one transaction. A store from a later release is refused and left untouched."""
    with database.read() as connection:
        revision = _revision(connection)
        encoding = connection.scalar(sa.text("SHOW server_encoding")) if database.url.drivername != "sqlite" else "UTF8"
    if encoding != "UTF8":
        raise StoreError(
            f"{database.name} has the encoding {encoding}: create it with ENCODING 'UTF8' TEMPLATE template0"
        )
    if revision is not None and not (revision.isdecimal() and len(revision) == len(HEAD)):
        raise StoreError(f"{database.name} holds another program's tables: give warmtune a database of its own")
    if revision is not None and revision > HEAD:
        raise StoreError(
            f"{database.name} was written by a newer warmtune (schema {revision}; this one knows up to {HEAD}): "
            "upgrade warmtune"
        )
    if database.engine.dialect.name == "sqlite":
        _use_write_ahead_log(database)
    if revision == HEAD:
        return

    from alembic import command, config

    with database.write() as connection:
        lock(connection, "migrate")
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", str(scripts()).replace("%", "%%"))
        command.upgrade(settings, "head")


def scripts() -> Path:
    """Return the folder of migrations, which is inside this package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    return package / "migrations" if (package / "migrations").is_dir() else package.parent / "alembic"


def _revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
    return revision


def _use_write_ahead_log(database: Database) -> None:
    """Switch an SQLite file to WAL mode. SQLite allows that only outside a transaction, and without a busy timeout."""
    while_busy = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_BUSY),
        stop=tenacity.stop_after_delay(BUSY_TIMEOUT_S),
        wait=tenacity.wait_fixed(0.05),
        reraise=True,
    )
    with closing(database.engine.raw_connection()) as connection:
        try:
            while_busy(lambda: connection.cursor().execute("PRAGMA journal_mode = WAL").fetchall())
        except sqlite3.OperationalError as error:
            raise StoreError(f"cannot use {database.name}: {error}") from None
