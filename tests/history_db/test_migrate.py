import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from history_db.database import Database
from history_db.migrate import HEAD, migrate, scripts
from history_db.tables import metadata
from service.context import open_service, store_url
from service.problems import ProblemError
from service.settings import Settings


def test_head_is_the_last_revision_and_revisions_sort_by_name():
    revisions = [script.revision for script in ScriptDirectory(scripts()).walk_revisions()]
    assert revisions[0] == HEAD
    assert revisions == sorted(revisions, reverse=True)


def test_migrations_build_the_declared_schema(store):
    options = {"include_name": lambda name, kind, _: kind != "table" or name in metadata.tables}
    with store.database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection, opts=options), metadata) == []


@pytest.mark.parametrize(
    ("revision", "cause"), [("9999", "newer warmtune"), ("ae1027a6acf", "another program"), ("0000_a", "another")]
)
def test_a_newer_or_foreign_store_is_refused_untouched(sqlite_settings, revision, cause):
    sqlite_settings.home.mkdir()
    path = sqlite_settings.home / "history.sqlite"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(
            f"CREATE TABLE alembic_version (version_num TEXT); INSERT INTO alembic_version VALUES ('{revision}')"
        )
    before = path.read_bytes()
    with pytest.raises(ProblemError, match=cause):
        open_service(sqlite_settings)
    assert path.read_bytes() == before
    assert list(sqlite_settings.home.iterdir()) == [path]


def test_several_that_start_at_once_migrate_once(settings):
    settings.home.mkdir()
    databases = [Database(store_url(settings)) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(migrate, databases))
    with databases[0].read() as connection:
        assert connection.scalars(sa.text("SELECT version_num FROM alembic_version")).all() == [HEAD]
    for database in databases:
        database.close()


def test_an_sqlite_without_returning_is_refused_at_the_start(sqlite_settings, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(ProblemError, match=r"needs 3\.35"):
        open_service(sqlite_settings)


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_a_database_that_is_not_utf_8_is_refused_with_the_remedy(postgres, encoding):
    other, name = Database(postgres.new_database()), encoding.lower()
    with other.read().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0")
    other.close()
    with pytest.raises(ProblemError, match=f"{encoding}: create it with ENCODING 'UTF8'"):
        open_service(Settings(database_url=other.url.set(database=name).render_as_string()))


def test_a_silent_server_is_given_up_on_as_soon_as_the_url_says(postgres):
    database = Database(f"{postgres.new_database()}?connect_timeout=9")
    with database.read() as connection:
        given = connection.connection.driver_connection.info.get_parameters()
    database.close()
    assert (given["connect_timeout"], given["tcp_user_timeout"], given["keepalives_idle"]) == ("9", "30000", "10")
