"""Each figure here is worked out by hand from the scripted curves."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

import pytest

from benchmarks.harness.processes import wait_for
from history_db.database import lock
from history_db.search.nearest import NearestIndex
from service.worker.job import run_job
from tests.fixtures import CPU, GPU, Scripted, matmul
from tuner.execution.measuring.messages import Spoiled

COLD = [(2.0, 300.0), (10.0, 104.0), (18.0, 100.0)]
"""Within 5% of 100 µs after 10 s."""
WARM = [(0.5, 110.0), (1.5, 102.0)]


def test_measured_is_the_difference_in_time_to_within_5_percent_of_the_better_result(store):
    job = store.submit(matmul(), compare=True)
    assert store.run(job, Scripted(WARM, 3.0))["saving"]["kind"] == "unknown"
    control = store.run(store.job({"id": job["control_id"]}), Scripted(COLD, 20.0))

    assert (control["history"], control["saving"]) == (False, None)
    assert store.job(job)["saving"] == {
        "kind": "measured",
        "saved_s": 8.5,
        "with_history_s": 1.5,
        "without_history_s": 10.0,
        "target_us": 105.0,
        "missed_by": None,
        "basis": [control["id"]],
        "search_s": 3.0,
        "basis_search_s": 20.0,
    }


def test_the_mark_comes_from_the_winners_in_turns_and_not_from_the_trials(store):
    job = store.submit(matmul(), compare=True)
    store.run(job, Scripted([(0.5, 156.0), (1.5, 150.0)], 3.0))  # The host was slow then.
    store.run(store.job({"id": job["control_id"]}), Scripted(COLD, 20.0, winner_us=102.0, retimed_us=(100.0,)))

    job = store.job(job)

    assert job["best"]["latency_us"] == 100.0
    assert [job["saving"][name] for name in ("target_us", "with_history_s", "without_history_s")] == [105, 0.5, 18]


def test_a_disturbed_trial_enters_no_curve_and_a_disturbed_winner_no_saving(store):
    job = store.submit(matmul(), compare=True)
    ended = store.run(job, Scripted([(0.1, Spoiled(1.0)), *WARM]))
    store.run(store.job({"id": job["control_id"]}), Scripted(COLD, retimed_us=(None,), disturbed=True))

    assert (ended["curve"], ended["fastest_us"]) == ([list(point) for point in WARM], 102.0)
    assert (store.job(job)["saving"]["kind"], store.get("/v1/savings")["measured"]["jobs"]) == ("unknown", 0)


def test_a_search_on_a_quiet_host_corrects_the_latencies_stored_on_a_busy_one(store):
    busy = store.tune(matmul(), [(1.0, Spoiled(416.0))])
    control = store.tune(matmul(), [(1.0, Spoiled(500.0))], history=False)
    assert (busy["fastest_us"], busy["saving"]["kind"]) == (None, "unknown")

    store.run(store.submit(matmul(), force=True), Scripted([(1.0, 600.0)], retimed_us=(7.0, 8.0)))

    assert [store.job(job)["best"]["latency_us"] for job in (busy, control)] == [7.0, 8.0]


@pytest.mark.parametrize(
    ("warm", "seconds", "saved_s", "missed_by"),
    [
        ([(14.0, 100.0)], 15.0, -4.0, None),
        ([(1.0, 50.0)], 2.0, 19.0, "control"),
        ([(1.0, 200.0)], 2.0, 0.0, "job"),
        ([(1.0, 200.0)], 30.0, -20.0, "job"),
    ],
)
def test_a_saving_can_be_negative_and_a_worse_kernel_earns_none(sqlite_store, warm, seconds, saved_s, missed_by):
    sqlite_store.tune(matmul(), COLD, 20.0, history=False)
    saving = sqlite_store.tune(matmul(), warm, seconds, force=True)["saving"]
    assert (saving["kind"], saving["saved_s"], saving["missed_by"]) == ("measured", saved_s, missed_by)
    for figures in (saving, sqlite_store.get("/v1/savings")["measured"]):
        assert figures["saved_s"] == figures["without_history_s"] - figures["with_history_s"]


def test_estimated_rests_on_the_median_cold_job_of_similar_workloads_on_that_device(store):
    store.add_worker(GPU)
    cold = [
        store.tune(matmul(k=k), [(arrival_s, 100.0)], history=False, device="cpu")["id"]
        for k, arrival_s in [(32, 4.0), (48, 6.0), (96, 50.0)]
    ]
    store.tune(matmul(4096, 4096, 4096), [(999.0, 100.0)], history=False, device="cpu")
    store.tune(matmul(k=80), [(999.0, 100.0)], history=False, device="cuda")

    saving = store.tune(matmul(), WARM, device="cpu")["saving"]

    assert (saving["kind"], saving["saved_s"], set(saving["basis"])) == ("estimated", 6.0 - 1.5, set(cold))


def test_an_unknown_saving_becomes_estimated_and_then_measured_as_cold_jobs_arrive(store):
    store.tune(matmul(4096, 4096, 4096))
    job = store.tune(matmul(), WARM)
    assert job["seeds"]
    assert (job["saving"]["kind"], job["saving"]["saved_s"]) == ("unknown", None)
    store.tune(matmul(k=96), [(7.0, 100.0)], history=False)
    assert [store.job(job)["saving"][name] for name in ("kind", "saved_s")] == ["estimated", 5.5]
    store.tune(matmul(), COLD, history=False)
    assert [store.job(job)["saving"][name] for name in ("kind", "saved_s")] == ["measured", 8.5]


def test_a_cold_job_that_ends_on_another_worker_at_the_same_moment_still_counts(postgresql_store):
    store = postgresql_store
    store.tune(matmul(4096, 4096, 4096))
    cold, warm = store.submit(matmul(k=96), history=False), store.submit(matmul())
    waiting = "SELECT count(*) FROM pg_locks JOIN pg_database ON oid = database WHERE datname = current_database() "

    with ThreadPoolExecutor() as pool, store.database.write() as connection:
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        lock(connection, f"savings {store.contexts[CPU.id].device_pk}")
        for count, (job, points) in enumerate([(cold, [(7.0, 100.0)]), (warm, WARM)], 1):
            post = replace(store.contexts[CPU.id], service=replace(store.service, index=NearestIndex()))
            pool.submit(run_job, replace(post, tuner=partial(Scripted, points)), job["id"])
            wait_for(lambda count=count: connection.exec_driver_sql(f"{waiting} AND NOT granted").scalar() == count)

    assert [store.job(warm)["saving"][name] for name in ("kind", "saved_s")] == ["estimated", 5.5]


def test_the_totals_keep_the_kinds_apart(store):
    store.tune(matmul(), COLD, 20.0, history=False)
    store.tune(matmul(), WARM, 3.0, force=True)
    store.tune(matmul(k=96), [(2.0, 100.0)], 4.0, strategy="genetic")
    store.tune({"op": "softmax", "rows": 8, "cols": 8}, [(5.0, 1.0)])
    store.submit(matmul(k=96)), store.submit(matmul(k=96))

    totals = store.get("/v1/savings")

    assert totals == {
        "measured": {"jobs": 1, "saved_s": 8.5, "with_history_s": 1.5, "without_history_s": 10.0},
        "estimated": {"jobs": 1, "saved_s": 8.0, "with_history_s": 2.0, "without_history_s": 10.0},
        "reused": {"jobs": 2, "saved_s": 8.0, "with_history_s": 0.0, "without_history_s": 8.0},
        "unknown_jobs": 1,
        "searches": 3,
        "seeded_searches": 2,
        "search_s": 12.0,
        "groups": [],
    }
    by_op = store.get("/v1/savings", group_by="op")["groups"]
    assert [(group["key"], group["searches"]) for group in by_op] == [("matmul", 2), ("softmax", 1)]
    first_day = store.get("/v1/savings", group_by="day")["groups"][0]["key"]
    finished = datetime.fromisoformat(store.get("/v1/jobs", history=True)["items"][-1]["finished_at"])
    assert first_day == f"{finished.astimezone(UTC):%Y-%m-%d}T00:00:00Z"
    assert store.get("/v1/savings", strategy="genetic")["measured"]["jobs"] == 0
    assert store.get("/v1/savings", since="2999-01-01T00:00:00Z", group_by="device")["searches"] == 0
