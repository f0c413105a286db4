"""Leases: what happens to a job when its worker dies, pauses or leaves."""

import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from benchmarks.harness.processes import wait_for
from history_db import workers
from history_db.jobs import lifecycle
from history_db.winners import rebuilds
from service.jobs import transitions
from service.worker.isolation import IsolationGate
from service.worker.process import Worker
from service.worker.rebuild import rebuild
from tests.fixtures import CPU, Scripted, matmul
from tuner.records import Config, Trial
from tuner.task import Winner
from warmtune._runtime.detect import LocalDevice


def lose_worker(store, job, trials, exit=None):
    """Wait until the job's trials are stored, let its worker be found dead, and start another."""
    wait_for(lambda: store.job(job)["trials"] == trials)
    with store.database.write() as connection:
        workers.stop(connection, store.contexts[CPU.id].worker_id, exit)
    store.add_worker()
    transitions.take_over(store.service)


def test_a_job_goes_on_from_its_stored_trials_and_the_worker_that_wakes_writes_nothing(store):
    job = store.submit(matmul())
    second = Scripted([(3, 30.0)])

    def pause():
        lose_worker(store, job, trials=2)
        assert store.job(job)["status"] == "queued"
        store.run(job, second)

    ended = store.run(job, Scripted([(1, 50.0), (2, 40.0)], seconds=99.0, during=pause))

    assert [trial.latency_us for trial in second.task.done] == [50.0, 40.0]
    assert (ended["status"], ended["attempts"], ended["seconds"], ended["best"]["latency_us"]) == (
        "succeeded",
        2,
        3,
        30,
    )
    assert ended["curve"] == [[1, 50], [2, 40], [3, 30]]
    assert len(store.get("/v1/schedules", standing="any")["items"]) == 1


def test_a_job_that_keeps_killing_workers_fails_with_the_reason(store):
    job = store.submit(matmul())
    for deaths in range(1, transitions.MAX_LOSSES + 1):
        tuner = Scripted([(1, 10.0)], during=lambda n=deaths: lose_worker(store, job, n, "was killed by SIGSEGV"))
        ended = store.run(job, tuner)
    assert ended["status"] == "failed"
    assert ended["error"] == "3 workers died while running this job; the last was killed by SIGSEGV"


def test_being_handed_back_is_not_held_against_a_job(store):
    job = store.submit(matmul())
    for _ in range(transitions.MAX_LOSSES):
        leave = Scripted(
            [(1, 10.0)], during=lambda: transitions.hand_back(store.service, store.contexts[CPU.id].worker_id)
        )
        assert store.run(job, leave)["status"] == "queued"
        store.add_worker()
    assert store.run(job, Scripted([(1, 10.0)]))["status"] == "succeeded"


def test_a_job_that_is_taken_just_as_its_worker_leaves_goes_back_to_the_queue(store):
    def closed():
        raise RuntimeError("the tuner has been closed")

    store.service.stopping.set()
    transitions.hand_back(store.service, store.contexts[CPU.id].worker_id)
    job = store.run(store.submit(matmul()), Scripted([(1, None)], during=closed))
    assert (job["status"], job["trials"]) == ("queued", 0)


def test_a_second_delivery_does_nothing(store):
    job, twin = store.submit(matmul()), Scripted([(1, 1.0)])
    ended = store.run(job, Scripted([(1, 10.0)], during=lambda: store.run(job, twin)))
    assert store.run(job, twin) == ended
    assert twin.task is None


def test_writes_that_are_repeated_after_a_lost_reply_count_once(store):
    job, context = store.submit(matmul()), store.contexts[CPU.id]
    batch = [Trial(Config.of("f", {"n": 1}), 1, "seed", "crash", None, 1.0, message="nul \0 and \ud800")]
    for _ in range(2):
        with store.database.write() as connection:
            row = lifecycle.start(connection, job["id"], context.worker_id, context.device_pk, "lease")
            lifecycle.progress(connection, row, 0, batch, 1.0)
    assert (store.job(job)["attempts"], store.job(job)["trials"]) == (1, 1)
    assert [trial["message"] for trial in store.get(f"/v1/jobs/{job['id']}/trials")["items"]] == ["nul \ufffd and ?"]


def test_a_job_whose_worker_is_gone_can_still_be_cancelled(store):
    job, context = store.submit(matmul()), store.contexts[CPU.id]
    with store.database.write() as connection:
        lifecycle.start(connection, job["id"], context.worker_id, context.device_pk, "lease")
        workers.beat(connection, context.worker_id, timeout_s=-1)
    assert store.get("/v1/workers")["items"][0]["status"] == "lost"
    assert store.client.post(f"/v1/jobs/{job['id']}/cancel").json()["status"] == "cancelled"


def test_an_error_in_the_tuner_fails_the_job_and_keeps_its_trials(store):
    def fail():
        raise RuntimeError("no C compiler was found")

    job = store.run(store.submit(matmul()), Scripted([(1, 10.0)], during=fail))
    assert (job["status"], job["error"], job["trials"]) == ("failed", "no C compiler was found", 1)


def test_a_job_that_has_killed_workers_waits_to_run_alone():
    gate, order = IsolationGate(), []

    def suspect():
        with gate.enter(alone=True):
            order.append("suspect")

    with gate.enter(alone=False), gate.enter(alone=False):
        thread = threading.Thread(target=suspect)
        thread.start()
        wait_for(lambda: gate.taken == 3)
        order.append("others")
    thread.join()
    assert order == ["others", "suspect"]


@pytest.mark.parametrize(("stored_us", "kept"), [(None, True), (90.0, True), (20.0, False)])
def test_a_requeued_job_that_is_cancelled_keeps_its_best_so_far(store, stored_us, kept):
    if stored_us:
        store.tune(matmul(), [(1, stored_us)])
    job = store.submit(matmul(), force=True)
    store.run(job, Scripted([(1, 50.0), (2, 40.0), (3, None)], during=lambda: lose_worker(store, job, trials=3)))

    ended = store.client.post(f"/v1/jobs/{job['id']}/cancel").json()
    assert (ended["status"], ended["best"]["latency_us"]) == ("cancelled", 40.0 if kept else stored_us)

    tuner = SimpleNamespace(
        rebuild=lambda _, config, cancelled: Winner(config, 1, 41.0, 128, 0, "// source", b"rebuilt")
    )
    context = replace(store.contexts[CPU.id], tuner=lambda: tuner)
    with store.database.read() as connection:
        pending = rebuilds.pending(connection, context.device_pk, failed_too=False)
    for schedule_id in pending:
        rebuild(context, schedule_id, lambda: True)
    winner = store.lookup(matmul()).json()["schedule"]
    assert (winner["id"], winner["has_library"]) == (ended["best"]["schedule_id"], True)
    assert (winner["latency_us"], winner["workspace_bytes"]) == ((41.0, 128) if kept else (stored_us, 64))


def test_the_entry_of_a_cancelled_job_serves_the_next_waiting_job(store):
    cancelled, usual, urgent = (
        store.submit(matmul(k=k), priority=priority) for k, priority in [(1, 9), (2, 0), (3, 5)]
    )
    store.client.post(f"/v1/jobs/{cancelled['id']}/cancel")
    worker = Worker(store.service, store.contexts[CPU.id].worker_id, LocalDevice(CPU, 0), None)
    worker._tuner = Scripted([(1, 10.0)])

    worker._job(cancelled["id"])
    assert [store.job(job)["status"] for job in (urgent, usual)] == ["succeeded", "queued"]
    worker._job(urgent["id"])
    worker._job(usual["id"])
    assert (store.job(usual)["status"], store.job(usual)["attempts"]) == ("succeeded", 1)


def test_a_job_that_is_cancelled_in_its_final_selection_keeps_its_fastest_trial(sqlite_store):
    class Abandoning(Scripted):
        def run(self, *arguments):
            return replace(super().run(*arguments), winner=None, stop_reason="cancelled")

    job = sqlite_store.run(sqlite_store.submit(matmul()), Abandoning([(1.0, 20.0), (2.0, 10.0)]))

    assert (job["status"], job["best"]["latency_us"]) == ("cancelled", 10.0)
    assert sqlite_store.get(f"/v1/schedules/{job['best']['schedule_id']}")["standing"] == "waiting"
