"""The whole path on the CPU: real processes, the real compiler and real timings."""

import json
import signal
import sqlite3
from contextlib import closing

import numpy as np
import psutil
import pytest

from benchmarks.harness.processes import Command, finished, wait_for
from tests.fixtures import matmul

WORKLOAD = matmul(48, 40, 56, epilogue=["bias", "relu"])
SHORT = {"max_trials": 4}


def serve(home, **more):
    return Command("serve", "--port=0", "--device=cpu", settings={"home": home, "starter_history": False, **more})


def submit(client, workload, **fields):
    return client.post("/v1/jobs", json={"workload": workload, **fields}).raise_for_status().json()


def progress(client, job, trials):
    return wait_for(lambda: (now := client.get(f"/v1/jobs/{job['id']}").json())["trials"] >= trials and now)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("home")) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture(scope="module")
def events(client):
    """(name, data) of each event of the first job."""
    job = submit(client, WORKLOAD, budget=SHORT)
    text = client.get(f"/v1/jobs/{job['id']}/events", timeout=300).text
    blocks = [dict(line.split(": ", 1) for line in block.splitlines()) for block in text.strip().split("\n\n")]
    return [(block["event"], json.loads(block["data"])) for block in blocks]


@pytest.fixture(scope="module")
def first(events):
    return events[-1][1]


def test_the_stream_tells_every_trial_and_then_the_ended_job(client, events, first):
    assert (events[-1][0], first["status"], first["seeds"], first["trials"]) == ("done", "succeeded", [], 4)
    stored = client.get(f"/v1/jobs/{first['id']}/trials").json()["items"]
    assert [data for name, data in events if name == "trial"] == stored
    resumed = client.get(f"/v1/jobs/{first['id']}/events", headers={"Last-Event-ID": "3"}).text
    assert resumed.count("event: trial") == 1


def test_the_served_library_computes_the_workload(client, first, tmp_path):
    import tvm

    path = tmp_path / "kernel.so"
    path.write_bytes(client.get(f"/v1/schedules/{first['best']['schedule_id']}/library").content)
    a, b, bias = (np.random.default_rng(0).normal(size=shape).astype("float32") for shape in [(48, 56), (56, 40), 40])
    buffers = a, b, bias, np.full((48, 40), np.nan, "float32"), np.empty(first["best"]["workspace_bytes"], "uint8")
    tensors = [tvm.runtime.tensor(buffer) for buffer in buffers]

    tvm.runtime.load_module(str(path))["main"](*tensors)

    np.testing.assert_allclose(tensors[3].numpy(), np.maximum(a @ b + bias, 0), atol=1e-4)


@pytest.mark.parametrize(("strategy", "k"), [("xgboost", 64), ("genetic", 72)])
def test_a_later_job_is_seeded_by_an_earlier_one(client, first, strategy, k):
    job = finished(client, submit(client, WORKLOAD | {"k": k}, strategy=strategy, budget=SHORT)["id"])
    assert job["status"] == "succeeded" and job["seeds"]
    assert client.get(f"/v1/jobs/{job['id']}/trials").json()["items"][0]["origin"] == "seed"


def test_cancelling_keeps_the_best_so_far(client, first):
    job = submit(client, matmul(96, 200, 160), history=False)
    progress(client, job, trials=1)
    client.post(f"/v1/jobs/{job['id']}/cancel")
    job = finished(client, job["id"])
    assert (job["status"], job["stop_reason"]) == ("cancelled", "cancelled")
    assert client.get(f"/v1/schedules/{job['best']['schedule_id']}/source").text


def test_the_api_process_never_loads_the_compiler(server, client, first):
    client.post("/v1/schedules/lookup", json={"workload": matmul()}).raise_for_status()
    api = psutil.Process(server.process.pid)
    assert not [region.path for region in api.memory_maps() if "libtvm" in region.path or "xgboost" in region.path]
    assert [
        child for child in api.children(recursive=True) for region in child.memory_maps() if "libtvm" in region.path
    ]


def test_the_worker_and_the_metrics_report_the_work(client, first):
    worker = wait_for(lambda: (w := client.get("/v1/workers").json()["items"][0])["busy_s"] and w)
    assert (worker["slots"], worker["device"]) == (1, first["device"])
    metrics = client.get("/metrics").text
    assert f'warmtune_workers{{device="{first["device"]}"}} 1.0' in metrics
    assert 'warmtune_request_seconds_count{route="submit_job",status="202"}' in metrics


def kill_in_mid_job(server, client, home):
    """The job and its trials at the kill. The store is kept locked, so the job cannot end or be handed back."""
    for seed in range(5):
        job = submit(client, matmul(200, 96, 160), history=False, seed=seed, budget={"max_trials": 16})
        progress(client, job, trials=1)
        with closing(sqlite3.connect(home / "history.sqlite", timeout=60)) as store:
            store.execute("BEGIN IMMEDIATE")
            job = client.get(f"/v1/jobs/{job['id']}").json()
            if job["status"] == "running":
                trials = client.get(f"/v1/jobs/{job['id']}/trials").json()["items"]
                descendants = psutil.Process(server.process.pid).children(recursive=True)
                server.process.send_signal(signal.SIGKILL)
                wait_for(lambda descendants=descendants: not any(map(is_alive, descendants)))
                return job, trials
    raise AssertionError("every job ended before it could be caught running")


def test_after_kill_9_a_restart_finishes_the_job_and_still_has_the_winners(tmp_path):
    with serve(tmp_path, worker_timeout_s=10) as server, server.client() as client:
        first = finished(client, submit(client, WORKLOAD, budget=SHORT)["id"])
        killed, before = kill_in_mid_job(server, client, tmp_path)

    with serve(tmp_path) as again, again.client() as client:
        repeat = submit(client, WORKLOAD, budget=SHORT)
        assert (repeat["status"], repeat["trials"], repeat["best"]) == ("succeeded", 0, first["best"])
        job = finished(client, killed["id"])
        trials = client.get(f"/v1/jobs/{job['id']}/trials").json()["items"]
    assert (job["status"], job["attempts"]) == ("succeeded", killed["attempts"] + 1)
    assert trials[: len(before)] == before
    assert len({json.dumps(trial["config"]) for trial in trials}) == len(trials) == job["trials"]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
