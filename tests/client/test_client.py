"""The client against a live service: jobs, retries, and the cache."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import warmtune
from benchmarks.harness.processes import wait_for
from history_db.winners import rebuilds, schedules
from tests.client.served import Served, store_kernel
from tests.fixtures import GPU, Scripted, Store, matmul
from warmtune import _cache, _http, _transport
from warmtune._runtime.detect import local_devices

HERE = local_devices()[-1].device
ONES = np.ones((64, 64), np.float32)


@pytest.fixture
def store(sqlite_settings):
    store = Store(sqlite_settings)
    store.add_worker(HERE)
    yield store
    store.database.close()


@pytest.fixture
def served(store):
    with Served(store) as served:
        yield served


@pytest.fixture
def client(served, tmp_path, monkeypatch):
    monkeypatch.setattr(_transport, "_BRIEF_TIMEOUT", _transport._TIMEOUT)  # a busy host is not a service that is down
    with warmtune.Client(served.url, cache=tmp_path / "cache") as client:
        yield client


def test_a_job_is_submitted_waited_for_and_looked_up(store, served, client):
    assert client.lookup(matmul()) is None
    job = client.submit(matmul(dtype="FP32"), max_trials=7, strategy="genetic")
    assert (job.status, job.latency_us, job.device) == ("queued", None, HERE.id)
    assert store.job(vars(job))["budget"] == {"max_trials": 7, "max_seconds": 120}
    with pytest.raises(TimeoutError, match="still queued"):
        client.wait(job, timeout_s=0.01)
    with ThreadPoolExecutor(1) as pool:
        asked, waiting = len(served.paths), pool.submit(client.wait, job.id, timeout_s=300)
        wait_for(lambda: len(served.paths) > asked + 1)  # it has seen the job queued, and asked again
        store.run(vars(job), Scripted([(1.0, 12.5)]))
        job = waiting.result()
    assert (job.status, job.latency_us, job.trials) == ("succeeded", 12.5, 1)
    exact, near = client.lookup(job.workload), client.lookup(matmul(m=128))
    assert (exact.exact, exact.cached, exact.schedule.id) == (True, False, job.schedule_id)
    assert (near.exact, near.schedule) == (False, exact.schedule)


def test_failures_and_refusals_name_their_cause(store, client):
    job = client.submit(matmul())
    store.run(vars(job), Scripted([(1.0, None)]))
    with pytest.raises(warmtune.JobError, match="1 wrong"):
        client.wait(job)
    assert client.wait(client.cancel(client.submit(matmul()))).status == "cancelled"
    for ask in (client.submit, client.lookup, client.kernel):
        for fields, cause in ((matmul(strides=2), "strides: unknown field"), ({"op": "nothing"}, "op: should be")):
            with pytest.raises(warmtune.RefusedError, match=cause):
                ask(fields, device="cpu")
    with pytest.raises(warmtune.NotTunedError, match="has not been tuned on unknown-device"):
        client.kernel(matmul(), device="unknown-device")
    with pytest.raises(warmtune.RefusedError, match="no job") as refusal:
        client.job("nothing")
    assert refusal.value.status == 404


def test_a_request_whose_reply_was_lost_makes_one_job(store, served, client):
    store.tune(matmul())
    served.losing = 2
    job = client.submit(matmul())  # a repeat ends at once, so only its key can tie the attempts together
    assert served.paths == ["/v1/jobs"] * 3
    assert [each["id"] for each in store.get("/v1/jobs")["items"] if each["repeat_of"]] == [job.id]


def test_only_the_winner_for_this_workload_and_this_host_is_ever_run(store, served, client):
    store.tune(matmul())
    with pytest.raises(warmtune.NotTunedError, match=r"128×64×64 .*the nearest is matmul 64×64×64"):
        client.kernel(matmul(m=128), device="cpu")
    for device, cause in (
        (replace(GPU, arch="sm_75"), "cannot run on this host"),
        (replace(HERE, cores=999, toolchain="tvm 0.1"), r"built by tvm 0\.1"),
    ):
        store.add_worker(device)
        store.tune(matmul(), device=device.id)
        with pytest.raises(warmtune.NotTunedError, match=cause):
            client.kernel(matmul(), device=device.id)
    assert not [path for path in served.paths if path.endswith("/library")]


def test_the_cache_follows_the_service_mends_itself_and_outlasts_it(store, served, client, tmp_path):
    store_kernel(store, HERE, matmul(), tmp_path)
    first = client.kernel(matmul(), device="cpu")
    store_kernel(store, HERE, matmul(), tmp_path, latency_us=5.0)
    second = client.kernel(matmul(), device="cpu")
    assert (first.schedule.latency_us, second.schedule.latency_us) == (10.0, 5.0)
    second.library.unlink()
    second.library.write_bytes(b"cut short")
    for _ in range(2):
        assert (client.kernel(matmul(), device="cpu")(ONES, ONES) == 64).all()
    assert len([path for path in served.paths if path.endswith("/library")]) == 3
    assert client.lookup(matmul()).exact and not client.lookup(matmul(m=128)).exact

    served.stop()
    script = f"""
import sys, numpy, warmtune
kernel = warmtune.Client({served.url!r}, cache={str(tmp_path / "cache")!r}).kernel({matmul()}, device="cpu")
print(kernel(*numpy.ones((2, 64, 64), "float32")).min(), "tvm" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "64.0 False\n"
    with warmtune.Client(served.url, cache=tmp_path / "cache", patience_s=0.1) as later:
        assert (later.kernel(matmul(), device="cpu")(ONES, ONES) == 64).all()
        assert later.lookup(matmul()) == warmtune.Match(exact=True, distance=0, schedule=second.schedule, cached=True)
        for ask in (later.lookup, later.submit, later.kernel):
            with pytest.raises(warmtune.UnavailableError, match="cannot reach"):
                ask(matmul(m=128), device="cpu")
        for entry in (tmp_path / "cache").glob("*/answers/*"):
            entry.write_bytes(entry.read_bytes().replace(b'"workspace_bytes": ', b'"workspace_bytes": 1'))
        with pytest.raises(warmtune.UnavailableError):
            later.kernel(matmul(), device="cpu")


def test_a_full_cache_drops_what_was_used_least_recently_and_only_that(store, served, client, tmp_path, monkeypatch):
    def files():
        return [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]

    def use(k):
        for path in files():  # so that the order of use does not rest on the clock's resolution
            os.utime(path, (path.stat().st_mtime - 60,) * 2)
        return client.kernel(matmul(k=k), device="cpu")

    for k in (64, 32, 16):
        store_kernel(store, HERE, matmul(k=k), tmp_path)
    notes = tmp_path / "cache/mine/answers/notes.txt"
    notes.parent.mkdir(parents=True)
    notes.write_text("not the client's")
    use(64)
    dropped = use(32)
    room_for_two = sum(max(path.stat().st_size, _cache.BLOCK_BYTES) for path in files()) + _cache.BLOCK_BYTES
    monkeypatch.setattr(_cache, "MAX_BYTES", room_for_two)
    use(64)
    use(16)
    assert (dropped.library.parent.exists(), notes.exists()) == (False, True)
    assert (dropped(ONES[:, :32], ONES[:32]) == 32).all()

    served.stop()
    monkeypatch.setattr(_cache, "MAX_BYTES", 0)
    with warmtune.Client(served.url, cache=tmp_path / "cache", patience_s=0) as later:
        for k in (64, 16, 64):
            assert (later.kernel(matmul(k=k), device="cpu")(ONES[:, :k], ONES[:k]) == k).all()
        with pytest.raises(warmtune.UnavailableError):
            later.kernel(matmul(k=32), device="cpu")


def test_importing_the_package_loads_no_dependency():
    script = "import sys, warmtune; print(*{'numpy', 'httpx', 'pydantic', 'tvm_ffi'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.strip() == b""


def test_the_package_shows_only_its_promised_names_and_its_errors_share_a_base():
    assert sorted(name for name in vars(warmtune) if not name.startswith("_")) == sorted(warmtune.__all__)
    for error in (warmtune.JobError, warmtune.NotTunedError, warmtune.RefusedError, warmtune.UnavailableError):
        assert issubclass(error, warmtune.WarmtuneError)


def test_many_workloads_are_submitted_and_looked_up_in_few_requests(store, served, client, monkeypatch):
    monkeypatch.setattr(_http, "_BATCH_ITEMS", 2)
    workloads = [matmul(m=m) for m in (1, 2, 3)]
    served.losing = 1
    jobs = client.submit_many(iter(workloads), max_trials=7)
    assert [job.workload["m"] for job in jobs] == [1, 2, 3]
    assert served.paths == ["/v1/jobs/batch"] * 3
    for job in jobs[:2]:
        store.run(vars(job), Scripted([(1.0, 12.5)]))

    matches = client.lookup_many([*workloads, {"op": "softmax", "rows": 4, "cols": 8}])

    assert [match and match.exact for match in matches] == [True, True, False, None]
    assert sorted(entry.workload["op"] for entry in client.wanted()) == ["matmul", "softmax"]
    with pytest.raises(warmtune.RefusedError, match=r"counting from workload 2: workloads\.1\.m"):
        client.lookup_many([*workloads, matmul(m=0)])
    served.stop()
    assert client.lookup_many(workloads[:2]) == [replace(match, cached=True) for match in matches[:2]]
    assert client.lookup_many([]) == client.submit_many([]) == []


def test_a_kernel_is_pinned_or_loaded_by_its_id_whatever_has_won_since(store, served, client, tmp_path):
    store_kernel(store, HERE, matmul(), tmp_path)
    first = client.lookup(matmul()).schedule
    store.tune(matmul(), [(1.0, 1.0)], force=True)

    assert (client.kernel(matmul(), schedule=first.id)(ONES, ONES) == 64).all()
    assert client.pin(first) == client.kernel(matmul(), device="cpu").schedule == first
    assert client.unpin(first.id) != client.lookup(matmul()).schedule
    with pytest.raises(warmtune.RefusedError, match="not for matmul 1×64×64"):
        client.kernel(matmul(m=1), schedule=first)
    with pytest.raises(warmtune.NotTunedError, match="no schedule unknown"):
        client.kernel(matmul(), schedule="unknown")
    served.stop()
    assert client.kernel(matmul(), schedule=first.id).schedule == first


def test_a_client_retunes_prunes_and_waits_for_a_pruned_library(store, served, client, tmp_path):
    store_kernel(store, HERE, matmul(), tmp_path)
    first, context = client.lookup(matmul()).schedule, store.contexts[HERE.id]
    with pytest.raises(TypeError, match="expected one schedule or its id, not a Match"):
        client.pin(client.lookup(matmul()))
    with store.database.read() as connection:
        (winner,) = schedules.rivals(connection, 1, context.device_pk).values()
    store.tune(matmul(), [(1.0, 1.0)], force=True)
    assert client.prune(older_than_days=0)["libraries"] == 1

    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(client.kernel, matmul(), schedule=first)
        wait_for(lambda: store.database.glance(lambda c: rebuilds.asked_for(c, context.device_pk, failed_too=False)))
        with store.database.write() as connection:
            rebuilds.succeed(connection, first.id, winner)
        assert (loading.result()(ONES, ONES) == 64).all()

    store.add_worker(replace(HERE, toolchain="tvm 99"))
    (stale,) = client.retune()
    assert (stale.reason, client.job(stale.job_id).status) == ("toolchain", "queued")
