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


def test_head_is_the_last_revision_and_revisions_sort_by_name():
    revisions = [script.revision for script in ScriptDirectory(scripts()).walk_revisions()]
    assert revisions[0] == HEAD
    assert revisions == sorted(revisions, reverse=True)


def test_migrations_build_the_declared_schema(store):
    options = {"include_name": lambda name, kind, _: kind != "table" or name in metadata.tables}
    with store.database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection, opts=options), metadata) == []


def test_a_newer_store_is_refused_untouched(sqlite_settings):
    sqlite_settings.home.mkdir()
    path = sqlite_settings.home / "history.sqlite"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(
            "CREATE TABLE alembic_version (version_num TEXT); INSERT INTO alembic_version VALUES ('9999')"
        )
    before = path.read_bytes()
    with pytest.raises(ProblemError, match="newer warmtune"):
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
