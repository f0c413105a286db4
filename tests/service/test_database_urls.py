"""The forms of `WARMTUNE_DATABASE_URL` that libpq accepts."""

import pytest
import sqlalchemy as sa

from benchmarks.harness.processes import Command, wait_for
from history_db.database import Database
from service.settings import Settings
from tests.fixtures import Store, matmul


@pytest.mark.parametrize(
    ("url", "hosts", "ports", "password"),
    [
        ("postgresql://me:a,b@h1:5432,h2:5433/db?sslmode=require", "h1,h2", "5432,5433", "a,b"),
        ("postgres://h1,[::1]:6000/db", "h1,::1", "5432,6000", None),
        ("postgresql://me:a,b@h1/db", "h1", "", "a,b"),
    ],
)
def test_a_list_of_hosts_reaches_libpq(url, hosts, ports, password):
    database = Database(url)
    _, given = database.engine.dialect.create_connect_args(database.url)
    assert (given["host"], given.get("port", ""), given.get("password"), given["dbname"]) == (
        hosts,
        ports,
        password,
        "db",
    )


def test_a_worker_runs_jobs_with_several_hosts_and_names_from_the_environment(
    postgres, migrated_database, tmp_path, monkeypatch
):
    whole = sa.make_url(postgres.new_database(migrated_database))
    monkeypatch.setenv("PGDATABASE", whole.database)
    monkeypatch.setenv("PGUSER", whole.username)
    url = f"postgresql://{whole.host}:{whole.port},{whole.host}:{whole.port}"
    store, settings = Store(Settings(database_url=url)), {"home": tmp_path, "database_url": url}

    with Command("worker", "--device", "cpu", settings=settings, module="benchmarks.harness.stand_in"):
        wait_for(lambda: store.get("/v1/workers", status="running")["items"])
        job = store.submit(matmul(), budget={"max_trials": 2})
        wait_for(lambda: store.job(job)["status"] == "succeeded")
    store.database.close()
