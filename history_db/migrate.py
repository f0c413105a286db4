"""Bringing a store's schema up to date, at start-up."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa

from history_db.database import BUSY_TIMEOUT_S, Database, StoreError, lock

HEAD = "0002"
"""The newest revision, named here so that opening a current store does not wait for Alembic to load."""


def migrate(database: Database) -> None:
    """Apply the missing migrations, all or none. A store from a later release is refused untouched."""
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
    """The migrations: inside this package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / "migrations" if (package / "migrations").is_dir() else package.parent / "alembic"


def _revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
    return revision


def _use_write_ahead_log(database: Database) -> None:
    # The switch cannot be made in a transaction, and SQLite does not apply its busy timeout to it.
    deadline = time.monotonic() + BUSY_TIMEOUT_S
    with closing(database.engine.raw_connection()) as connection:
        while True:
            try:
                connection.cursor().execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise StoreError(f"cannot use {database.name}: {error}") from None
                time.sleep(0.05)
