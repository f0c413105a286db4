"""A database that is down or full while the service runs."""

import sys
from contextlib import contextmanager
from unittest.mock import MagicMock

import pytest
import sqlalchemy as sa

from benchmarks.harness.processes import wait_for
from history_db import health
from history_db.database import Database
from history_db.savings import savings
from service.jobs import transitions
from service.settings import Settings
from service.worker.arrivals import JobArrivals
from service.worker.process import Worker
from service.worker.supervisor import Supervisor
from tests.fixtures import CPU, Scripted, Store, matmul
from warmtune._runtime.detect import LocalDevice

FULL = sa.exc.OperationalError("INSERT", None, OSError("database or disk is full"))


@contextmanager
def down(store):
    """The store's connections are cut, and it takes no new ones."""
    name, server = store.database.url.database, Database(store.database.url.set(database="postgres"))
    with server.read().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.exec_driver_sql(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        cut = f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'"
        wait_for(lambda: not connection.exec_driver_sql(cut).all())
        yield
        connection.exec_driver_sql(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    server.close()


def test_requests_get_a_503_during_an_outage_and_their_answers_straight_after(postgresql_store):
    store = postgresql_store
    store.tune(matmul())

    def statuses():
        answers = store.lookup(matmul()), store.client.get("/v1/jobs"), store.client.get("/healthz")
        return [answer.status_code for answer in answers]

    with down(store):
        assert statuses() == [503] * 3
    assert statuses() == [200] * 3
    with down(store):
        pass  # the pooled connections are now dead, and nothing has noticed
    assert statuses() == [200] * 3


def test_a_job_keeps_its_trials_through_an_outage_and_says_so_in_a_line(postgresql_store, caplog):
    store = postgresql_store

    class Interrupted(Scripted):
        def run(self, *arguments):
            with down(store):
                result = super().run(*arguments)
                wait_for(lambda: "waiting for the database" in caplog.text)
            return result

    job = store.run(store.submit(matmul()), Interrupted([(1, 30.0), (2, 20.0)]))

    assert (job["status"], job["attempts"], job["curve"]) == ("succeeded", 1, [[1, 30], [2, 20]])
    assert [record.exc_info for record in caplog.records if record.levelname != "INFO"] == [None]


@pytest.mark.parametrize("handed_back", [True, False])
def test_a_worker_that_leaves_closes_its_tuner_only_once_no_job_can_be_harmed(sqlite_store, monkeypatch, handed_back):
    """A search whose tuner is closed under it fails, and would store that if it still had its lease."""
    store, tuner = sqlite_store, MagicMock()
    worker = Worker(store.service, store.contexts[CPU.id].worker_id, LocalDevice(CPU, 0), lambda *_: tuner)
    worker.tuner()
    monkeypatch.setattr("service.worker.process.threading.Timer", MagicMock())
    monkeypatch.setattr("service.worker.process.os._exit", sys.exit)
    if not handed_back:
        monkeypatch.setattr(transitions, "hand_back", MagicMock(side_effect=FULL))
    with pytest.raises(SystemExit):
        worker.leave()
    assert tuner.__exit__.called == handed_back


def test_stopping_during_an_outage_does_not_speak_of_a_restart(postgresql_store, monkeypatch, caplog):
    store = postgresql_store
    monkeypatch.setattr("service.worker.launch.MODULE", "benchmarks.harness.stand_in")
    supervisor = Supervisor(store.service, [LocalDevice(CPU, 0)]).__enter__()
    wait_for(lambda: store.get("/v1/workers", status="running")["items"])
    with down(store):
        supervisor.__exit__()
        wait_for(lambda: not supervisor.running)
    assert "restart" not in caplog.text


def test_a_winner_that_a_full_disk_undid_does_not_hide_the_next_from_the_index(sqlite_store, monkeypatch):
    store = sqlite_store

    def fill_the_disk(*_):
        monkeypatch.undo()
        monkeypatch.setattr("service.worker.retries.log.warning", lambda *_: store.tune(matmul(k=4096)))
        raise FULL

    monkeypatch.setattr(savings, "_store", fill_the_disk)
    assert store.tune(matmul())["status"] == "succeeded"
    assert store.lookup(matmul(k=4000)).json()["schedule"]["workload"]["k"] == 4096


def test_an_api_without_workers_on_postgresql_needs_no_home(postgresql_store, tmp_path):
    (tmp_path / "file").touch()
    store = Store(Settings(home=tmp_path / "file/home", database_url=postgresql_store.service.settings.database_url))
    with Supervisor(store.service, []):
        assert store.submit(matmul())["status"] == "queued"
    store.database.close()


def test_a_store_that_cannot_be_written_is_not_healthy(store, monkeypatch):
    monkeypatch.setattr(health, "WRITE_EVERY_S", 0)
    assert store.client.get("/healthz").status_code == 200
    read_only = "PRAGMA query_only = 1" if store.database.url.drivername == "sqlite" else "SET TRANSACTION READ ONLY"
    sa.event.listen(store.database.engine, "begin", lambda connection: connection.exec_driver_sql(read_only))
    assert [store.client.get(path).status_code for path in ("/v1/jobs", "/healthz")] == [200, 503]


def test_a_full_disk_is_not_healthy(sqlite_store, monkeypatch):
    assert sqlite_store.client.get("/healthz").status_code == 200
    monkeypatch.setattr(health.shutil, "disk_usage", lambda _: MagicMock(free=4096))
    assert sqlite_store.client.get("/healthz").status_code == 503


def test_an_idle_worker_reads_nothing_until_it_is_notified_and_listens_again_after_an_outage(postgresql_store):
    store, statements = postgresql_store, []
    arrivals = JobArrivals(store.database, CPU.id, 0.01)
    sa.event.listen(store.database._glancer, "before_cursor_execute", lambda *_: statements.append(1))
    wait_for(lambda: arrivals.wait() or statements)
    assert (any(arrivals.wait() for _ in range(10)), len(statements)) == (False, 1)

    job = store.submit(matmul())
    wait_for(arrivals.wait)
    store.client.post(f"/v1/jobs/{job['id']}/cancel")
    assert not arrivals.wait()
    with down(store):
        pass
    store.submit(matmul())
    wait_for(arrivals.wait)
