"""Connections and transactions, which behave alike on SQLite and PostgreSQL."""

import os
import re
import secrets
import sqlite3
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar
from urllib.parse import unquote

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

BUSY_TIMEOUT_S = 30
IDLE_TRANSACTION_S = 20
OLDEST_SQLITE = (3, 35)
"""The first SQLite release that has RETURNING."""
_LIBPQ_DEFAULTS = {
    "client_encoding": "utf8",
    "connect_timeout": "5",
    # With the system's defaults, it takes hours to notice a server that vanished without closing its connections.
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "4",
    "tcp_user_timeout": "30000",
}
_SEVERAL_HOSTS = re.compile(r"(?P<before>postgres[\w+]*://(?:[^@]*@)?+)(?P<hosts>[^/?]*,[^/?]*)(?P<after>.*)")
UNAVAILABLE = (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.InternalError, sa.exc.TimeoutError)
"""The errors that mean that the database is down, locked or full, so that the same statement may work later."""

Row = sa.Row[*tuple[Any, ...]]
Query = sa.Select[*tuple[Any, ...]]
Answer = TypeVar("Answer")


class StoreError(Exception):
    """The store cannot be used. The message is one line, written for the user."""


class Database:
    """The connection pools of one store, which is an SQLite file or a PostgreSQL database."""

    def __init__(self, url: str | sa.URL) -> None:
        try:
            self.url = _parse_url(url)
        except (sa.exc.ArgumentError, ValueError):
            raise StoreError("the database URL should look like postgresql://user:password@host/name") from None
        if self.url.get_backend_name() in ("postgres", "postgresql"):
            self.url = self.url.set(drivername="postgresql+psycopg", query={**_LIBPQ_DEFAULTS, **self.url.query})
            self.engine = _postgresql_engine(self.url, pool_pre_ping=True)
        elif self.url.drivername == "sqlite" and self.url.database not in (None, "", ":memory:"):
            self.engine = _sqlite_engine(self.url)
        else:
            raise StoreError(f"the database must be PostgreSQL or an SQLite file, not {self.url}")
        self._reader = self.engine.execution_options(reading=True)
        self._glancer: sa.Engine = self.engine.execution_options(glancing=True)
        if self.engine.dialect.name == "postgresql":
            self._glancer = _postgresql_engine(self.url, isolation_level="AUTOCOMMIT")

    @property
    def name(self) -> str:
        """The store's location, without a password."""
        if self.url.drivername == "sqlite":
            return str(self.url.database)
        servers = {name: value for name, value in self.url.query.items() if name in ("host", "port")}
        return self.url.set(drivername="postgresql", query=servers).render_as_string(hide_password=True)

    def explicit_url(self) -> sa.URL:
        """Return the URL with the database's and the user's names, which libpq may take from the environment."""
        if self.url.drivername == "sqlite":
            return self.url
        with self.read() as connection:
            name, user = connection.exec_driver_sql("SELECT current_database(), session_user").one()
        return self.url.set(database=name, username=user)

    def read(self) -> sa.Connection:
        """Return a connection for reading, to use in a `with`. It never waits for a writer."""
        return self._reader.connect()

    def glance(self, look: Callable[[sa.Connection], Answer]) -> Answer:
        """Run a quick read, for paths where latency matters.

        It opens no transaction. On PostgreSQL it also skips the ping, and lets the server keep its prepared plans.
        """
        try:
            with self._glancer.connect() as connection:
                return look(connection)
        except sa.exc.DBAPIError as error:
            if not error.connection_invalidated:
                raise
        # The server had closed the connection, as in a restart. The pool has now dropped its other old connections.
        with self._glancer.connect() as connection:
            return look(connection)

    def write(self) -> AbstractContextManager[sa.Connection]:
        """Return a transaction, which is committed when its `with` ends."""
        return self.engine.begin()

    def close(self) -> None:
        self.engine.dispose()
        self._glancer.dispose()


class ListQuery:
    """A query that matches columns against lists of values.

    SQLAlchemy puts a statement with a list together again on each use, so lists of one value get their own statement.
    """

    def __init__(self, build: Callable[[Callable[[Any], sa.ColumnElement[bool]]], Query]) -> None:
        """`build` is given a function that makes the condition for a column. Its list goes by the column's name."""
        self._for_one = build(lambda column: column == sa.bindparam(column.name))
        self._for_many = build(lambda column: column.in_(sa.bindparam(column.name, expanding=True)))

    def rows(self, connection: sa.Connection, lists: Mapping[str, Collection[Any]], **values: Any) -> Sequence[Row]:
        if all(len(listed) == 1 for listed in lists.values()):
            return connection.execute(self._for_one, values | {name: one for name, (one,) in lists.items()}).all()
        return connection.execute(self._for_many, values | {name: list(each) for name, each in lists.items()}).all()


def _parse_url(url: str | sa.URL) -> sa.URL:
    """Parse an SQLAlchemy URL, or one with libpq's list of hosts, as in `postgresql://h1:5432,h2:5432/name`."""
    if isinstance(url, sa.URL) or not (several := _SEVERAL_HOSTS.fullmatch(url)):
        return sa.make_url(url)
    without_hosts = sa.make_url(several["before"] + several["after"])
    servers = [sa.make_url(f"postgresql://{server}") for server in several["hosts"].split(",")]
    hosts = ",".join(unquote(server.host or "") for server in servers)
    ports = ",".join(str(server.port or os.environ.get("PGPORT", 5432)) for server in servers)
    return without_hosts.update_query_dict({"host": hosts, "port": ports})


def _sqlite_engine(url: sa.URL) -> sa.Engine:
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        raise StoreError(
            f"this Python has SQLite {sqlite3.sqlite_version}, and the store needs 3.35 or later: "
            "use another build of Python, or set WARMTUNE_DATABASE_URL"
        )
    engine = sa.create_engine(url, connect_args={"timeout": BUSY_TIMEOUT_S}, pool_size=8, max_overflow=40)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        connection.isolation_level = None
        connection.execute("PRAGMA foreign_keys = ON")

    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        # A transaction that reads first and writes later fails without waiting if another wrote in between.
        if not (options := connection.get_execution_options()).get("glancing"):
            connection.exec_driver_sql("BEGIN" if options.get("reading") else "BEGIN IMMEDIATE")

    return engine


def _postgresql_engine(url: sa.URL, **options: Any) -> sa.Engine:
    engine = sa.create_engine(url, max_overflow=10, **options)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        # A process that is paused inside a transaction must not hold its locks for ever.
        connection.execute(f"SET idle_in_transaction_session_timeout = '{IDLE_TRANSACTION_S}s'")
        connection.commit()

    return engine


class Now(FunctionElement[float]):
    """The time in Unix seconds on the database's clock, which is the only clock that all hosts share."""

    type = sa.Double()
    inherit_cache = True


@compiles(Now, "sqlite")
def _sqlite_now(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(Now, "postgresql")
def _postgresql_now(*_: Any, **__: Any) -> str:
    return "date_part('epoch', statement_timestamp())"


def lock(connection: sa.Connection, name: str) -> None:
    """Hold a named lock until this transaction ends. SQLite needs none, because it runs one writer at a time."""
    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(zlib.crc32(f"warmtune {name}".encode()))))


def insert(connection: sa.Connection, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    """Return an INSERT that takes `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return postgresql.insert(table) if connection.dialect.name == "postgresql" else sqlite.insert(table)


def new_id() -> str:
    return secrets.token_hex(8)


def storable(text: str, limit: int = 4000) -> str:
    """Return the text cut to size, without the NULs and lone surrogates that a database refuses."""
    return text[:limit].replace("\0", "\ufffd").encode(errors="replace").decode()


def cause(error: BaseException) -> str:
    """Return the first line of the driver's message, without the statement or its values."""
    return str(getattr(error, "orig", None) or error).strip().partition("\n")[0]
