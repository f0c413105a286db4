"""Batch lookups and submissions, and the list of wanted workloads."""

from dataclasses import replace

import pytest
import sqlalchemy as sa

from benchmarks.harness.processes import wait_for
from history_db import tables
from history_db.winners import wanted
from service.jobs import misses
from tests.fixtures import CPU, Scripted, matmul

SOFTMAX = {"op": "softmax", "rows": 4, "cols": 64}


def listed(store, **filters):
    return [(entry["workload"]["m"], entry["lookups"]) for entry in store.get("/v1/wanted", **filters)["items"]]


def test_a_batch_answers_as_single_lookups_do(store):
    store.tune(matmul())
    workloads = [matmul(m=128), matmul(dtype="FP32"), SOFTMAX, matmul()]
    singly = [answer.json() if answer.is_success else None for answer in map(store.lookup, workloads)]
    headers = store.new_token("read").headers

    items = store.client.post("/v1/schedules/lookups", json={"workloads": workloads}, headers=headers).json()["items"]

    assert items == singly
    assert [item and item["match"] for item in items] == ["nearest", "exact", None, "exact"]


@pytest.mark.parametrize("path", ["/v1/schedules/lookups", "/v1/jobs/batch"])
def test_a_bad_batch_names_its_first_fault(sqlite_store, path):
    def refusal(workloads):
        return sqlite_store.client.post(path, json={"workloads": workloads}).json()["detail"]

    assert refusal([matmul(), matmul(depth=1), matmul(m=0)]) == "workloads.1.depth: unknown field"
    assert "at most 1000 items" in refusal([matmul()] * 1001)
    assert sqlite_store.client.post(path, json={"workloads": []}).json() == {"items": []}


def test_a_batch_of_jobs_is_checked_whole_and_resumes_under_its_key(store):
    token = store.new_token(quota=2)
    store.client.headers.update(token.headers)

    def submit(workloads):
        body = {"workloads": workloads, "budget": {"max_trials": 7}, "force": True}
        return store.client.post("/v1/jobs/batch", json=body, headers={"Idempotency-Key": "once"})

    assert submit([matmul(), matmul(m=10**6, n=10**6)]).json()["errors"][0]["field"] == "workloads.1"
    assert store.get("/v1/jobs")["items"] == []
    workloads = [matmul(m=m) for m in (1, 2, 3)]
    assert submit(workloads).status_code == 429
    first = store.run(store.get("/v1/jobs")["items"][-1], Scripted([(1.0, 10.0)]))

    jobs = submit(workloads).json()["items"]

    assert [(job["workload"]["m"], job["budget"]["max_trials"]) for job in jobs] == [(1, 7), (2, 7), (3, 7)]
    assert (jobs[0]["id"], len(store.get("/v1/jobs")["items"])) == (first["id"], 3)
    assert store.submit(matmul(m=2), budget={"max_trials": 7}, force=True)["id"] == jobs[1]["id"]


def test_wanted_workloads_are_counted_tuned_and_then_gone(store):
    store.tune(matmul())
    for m in (1, 2, 2, 64, 3, 3, 3):
        store.lookup(matmul(m=m))
    store.lookup(matmul(m=10**6, n=10**6))  # It can never be tuned.
    assert listed(store) == [(3, 3), (2, 2), (1, 1)]
    store.client.post("/v1/schedules/lookups", json={"workloads": [matmul(m=1)] * 4})
    assert listed(store, limit=2) == [(1, 5), (3, 3)]
    assert listed(store, cursor=store.get("/v1/wanted", limit=2)["next"]) == [(2, 2)]
    assert listed(store, op="softmax") == listed(store, device="cuda") == []

    first, second = store.client.post("/v1/wanted/tune", json={"limit": 2}).json()["items"]
    (third,) = store.client.post("/v1/wanted/tune").json()["items"]

    assert [entry["job_id"] for entry in store.get("/v1/wanted")["items"]] == [first["id"], second["id"], third["id"]]
    store.run(first, Scripted([(1.0, 10.0)]))
    assert listed(store) == [(3, 3), (2, 2)]


def test_a_winner_of_an_older_toolchain_leaves_a_workload_wanted(sqlite_store):
    sqlite_store.tune(matmul())
    sqlite_store.add_worker(replace(CPU, toolchain="tvm 2"))
    sqlite_store.lookup(matmul())
    assert listed(sqlite_store) == [(64, 1)]


def test_the_wanted_list_keeps_the_most_asked(store, monkeypatch):
    monkeypatch.setattr(wanted, "MAX_ROWS", 2)
    monkeypatch.setattr(misses, "MAX_HELD", 3)
    for m in (1, 2, 2, 3, 3, 3, 4, 4, 4, 4):
        store.lookup(matmul(m=m))
    assert listed(store) == [(3, 3), (2, 2)]


def test_a_miss_does_not_wait_for_a_writer_and_is_stored_later(sqlite_store, monkeypatch):
    monkeypatch.setattr(misses, "FLUSH_S", 0.01)
    with sqlite_store.database.write():
        assert [sqlite_store.lookup(matmul()).status_code for _ in range(3)] == [404] * 3
    wait_for(lambda: sqlite_store.database.glance(lambda c: c.scalar(sa.select(tables.wanted.c.lookups))) == 3)
