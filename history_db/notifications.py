"""Wakes idle workers when a job is queued, with PostgreSQL's LISTEN and NOTIFY. On SQLite, workers poll instead."""

from collections.abc import Iterator

import sqlalchemy as sa

from history_db.database import Database

_CHANNEL = "warmtune_jobs"


def announce_job(connection: sa.Connection, device_id: str) -> None:
    """Tell the listeners, once this transaction commits, that the device has a job."""
    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_notify(_CHANNEL, device_id)))


def listen_for_jobs(database: Database, device_id: str) -> Iterator[None]:
    """Yield whenever the device may have a new job, until the connection is lost.

    It first yields as soon as it is listening, since a job may have been announced before that.
    """
    import psycopg

    with database.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        try:
            connection.exec_driver_sql(f"LISTEN {_CHANNEL}")
            yield
            driver = connection.connection.driver_connection
            assert isinstance(driver, psycopg.Connection)
            yield from (None for notice in driver.notifies() if notice.payload == device_id)
        except psycopg.OperationalError as error:
            raise sa.exc.OperationalError(None, None, error) from None
        finally:
            connection.invalidate()  # A connection that listens must not go back to the pool.
