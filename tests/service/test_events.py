"""Event streams. The test client returns a stream only once it has ended, so open ones are read on threads."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.harness.processes import wait_for
from history_db.jobs import jobs, trials
from tests.fixtures import Scripted, matmul


def read_events(store, job, headers=None):
    text = store.client.get(f"/v1/jobs/{job['id']}/events", headers=headers).text
    return [dict(line.split(": ", 1) for line in block.splitlines()) for block in text.strip().split("\n\n")]


@pytest.fixture
def open_streams(store):
    """A function that opens streams on a job, waits until the watcher feeds them, and returns their futures."""
    subscriptions = store.client.app.state.job_watcher._subscriptions

    def open_streams(job, count=1, headers=None):
        expected = len(subscriptions) + count
        futures = [pool.submit(read_events, store, job, headers) for _ in range(count)]
        wait_for(lambda: sum(subscription.update is not None for subscription in list(subscriptions)) == expected)
        return futures

    with ThreadPoolExecutor(20) as pool:
        yield open_streams
        store.service.stopping.set()


def test_resuming_from_done_gives_204_and_from_a_trial_gives_the_rest(sqlite_store):
    job = sqlite_store.tune(matmul(), [(second, 2000.0 - second) for second in range(1, 1201)])
    *measured, done = read_events(sqlite_store, job)
    assert [int(event["id"]) for event in measured] == list(range(1, 1201))
    assert (done["event"], json.loads(done["data"])) == ("done", job)
    assert read_events(sqlite_store, job, {"Last-Event-ID": "1199"}) == [measured[-1], done]
    assert read_events(sqlite_store, job, {"Last-Event-ID": "1200"}) == [done]
    resumed = sqlite_store.client.get(f"/v1/jobs/{job['id']}/events", headers={"Last-Event-ID": done["id"]})
    assert (resumed.status_code, resumed.content) == (204, b"")


def test_one_reader_feeds_every_stream(store, open_streams, monkeypatch):
    job = store.submit(matmul())
    streams = open_streams(job, 12)
    calls = []
    for module, name in ((jobs, "stamps"), (jobs, "several"), (trials, "page")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, real=real, **k: calls.append(real.__name__) or real(*a, **k))

    wait_for(lambda: len(calls) >= 2)
    assert set(calls) == {"stamps"}
    store.run(job, Scripted([(1, 30.0), (2, 20.0)]))

    for events in (stream.result(10) for stream in streams):
        assert [event["id"] for event in events if event["event"] == "trial"] == ["1", "2"]
        assert (events[0]["event"], events[-1]["event"]) == ("job", "done")
    assert calls.count("page") == 1


def test_a_stream_ends_when_its_caller_loses_access(store, open_streams):
    job = store.submit(matmul())
    (anonymous,) = open_streams(job)
    admin = store.new_token("admin")
    assert [event["event"] for event in anonymous.result(10)] == ["job"]

    wait_for(lambda: not store.client.app.state.job_watcher._subscriptions)
    reader = store.new_token("read")
    (revoked,), (kept,) = open_streams(job, headers=reader.headers), open_streams(job, headers=admin.headers)
    store.client.post(f"/v1/tokens/{reader.id}/revoke", headers=admin.headers)
    assert [event["event"] for event in revoked.result(10)] == ["job"]
    store.client.post(f"/v1/jobs/{job['id']}/cancel", headers=admin.headers)
    assert kept.result(10)[-1]["event"] == "done"
