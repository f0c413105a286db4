"""Real worker processes, with the stand-in for the tuner."""

import json
import signal
import subprocess
import sys

import pytest
import yaml

from benchmarks.harness.processes import ROOT, Command, environment, finished, wait_for
from benchmarks.harness.stand_in import FATAL_SEED, HOLD
from benchmarks.service import faults
from tests.fixtures import GPU, Store, matmul
from warmtune._runtime.detect import local_devices

STOPPING = ("info", "stopping; unfinished jobs stay queued, and go on from their stored trials")


def worker(settings, **more):
    return Command(
        "worker", "--device", "cpu", settings={"home": settings.home, **more}, module="benchmarks.harness.stand_in"
    )


@pytest.fixture
def hold(sqlite_settings):
    """Until this file is removed, no job gets past its first trial."""
    sqlite_settings.home.mkdir(exist_ok=True)
    (path := sqlite_settings.home / HOLD).touch()
    return path


def test_a_fleet_under_every_fault_loses_nothing(postgres, tmp_path):
    report = faults.run(postgres, tmp_path, jobs=24, trials=40, rounds=1, seed=1)
    assert report.violations == []
    assert report.requests.total() == 24 and len(report.requests) == 5 and report.resumed and report.pruned["trials"]


def test_a_worker_takes_its_own_devices_jobs_by_priority_and_drains_on_sigterm(sqlite_settings, hold):
    store = Store(sqlite_settings)
    store.add_worker(GPU)
    store.add_worker(local_devices()[-1].device)
    elsewhere = store.submit(matmul(), device="cuda", priority=100)
    low, usual, high = (
        store.submit(matmul(k=k), device="cpu", priority=priority, budget={"max_trials": trials})
        for k, priority, trials in [(1, -1, 1), (2, 0, 150), (3, 5, 1)]
    )
    with worker(sqlite_settings) as command:
        wait_for(lambda: store.job(usual)["status"] == "running")
        command.process.send_signal(signal.SIGTERM)
        wait_for(lambda: store.get("/v1/workers", status="draining")["items"])
        hold.unlink()
        assert command.process.wait(120) == 0

    assert [store.job(job)["status"] for job in (high, usual, low, elsewhere)] == ["succeeded"] * 2 + ["queued"] * 2
    assert (store.job(usual)["trials"], store.job(usual)["attempts"]) == (150, 1)
    assert store.get("/v1/workers")["items"][0]["status"] == "stopped"


def said(log):
    """The messages that a command has logged, each of which must be a line of JSON and no traceback."""
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    assert not any("traceback" in entry for entry in entries)
    return [(entry["level"], entry["message"]) for entry in entries]


@pytest.mark.parametrize("words", [["serve", "--port=0"], ["worker"]], ids=["serve", "worker"])
def test_ctrl_c_gets_one_line_and_the_job_goes_on_later_from_its_trials(sqlite_settings, hold, tmp_path, words):
    store, settings = Store(sqlite_settings), {"home": sqlite_settings.home}
    with (
        (tmp_path / "log").open("w") as log,
        Command(*words, "--device=cpu", settings=settings, module="benchmarks.harness.stand_in", log=log) as command,
    ):
        job = store.submit(matmul(), budget={"max_trials": 3})
        wait_for(lambda: store.job(job)["trials"] and "worker ready" in (tmp_path / "log").read_text())
        before, first = said(tmp_path / "log"), store.get(f"/v1/jobs/{job['id']}/trials")["items"]

    assert (command.process.returncode, store.job(job)["status"]) == (0, "queued")
    assert said(tmp_path / "log")[len(before) :] == [STOPPING]
    hold.unlink()
    with worker(sqlite_settings):
        job = finished(store.client, job["id"], 120)
    assert (job["status"], job["trials"], job["attempts"]) == ("succeeded", 3, 2)
    assert store.get(f"/v1/jobs/{job['id']}/trials")["items"][:1] == first


def test_a_job_that_kills_its_workers_fails_and_the_job_beside_it_does_not(sqlite_settings, hold):
    store = Store(sqlite_settings)
    store.add_worker(local_devices()[-1].device)
    fatal, beside = store.submit(matmul(k=1), seed=FATAL_SEED), store.submit(matmul(k=2), budget={"max_trials": 70})
    with worker(sqlite_settings, jobs_per_cpu=2):
        wait_for(lambda: len(store.get("/v1/jobs", status="running")["items"]) == 2)
        hold.unlink()
        fatal, beside = finished(store.client, fatal["id"], 120), finished(store.client, beside["id"], 120)
    assert (fatal["status"], "killed by SIGKILL" in fatal["error"]) == ("failed", True)
    assert (beside["status"], beside["trials"]) == ("succeeded", 70)
    assert beside["attempts"] > 1, "it shared the worker"


def test_the_compose_files_commands_and_settings_make_a_working_service(postgres, tmp_path):
    """As processes, and with the real tuner. Only addresses and paths are changed to this test's own."""
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    ours = {"database_url": postgres.new_database(), "heartbeat_file": tmp_path / "heartbeat"}

    def settings(name):
        names = [key.removeprefix("WARMTUNE_").lower() for key in services[name]["environment"] if key != "PGPASSWORD"]
        return {key: ours[key] for key in names} | {"home": tmp_path / name}

    def run(*arguments):
        command = [sys.executable, "-m", "service", *arguments]
        return subprocess.run(command, cwd=ROOT, env=environment(settings("api")), capture_output=True, text=True)

    def start(name):
        command = [{"0.0.0.0": "127.0.0.1", "8000": "0"}.get(word, word) for word in services[name]["command"]]
        return Command(*command, settings=settings(name))

    token = run("token", "create", "me", "--scope", "admin").stdout.strip()
    with start("api") as api, start("cpu-worker"), api.client(token) as client, api.client() as stranger:
        assert [stranger.get(path).status_code for path in ("/healthz", "/v1/jobs")] == [200, 401]
        job = client.post("/v1/jobs", json={"workload": matmul(), "budget": {"max_trials": 1}}).json()
        assert finished(client, job["id"])["status"] == "succeeded"
        health_check = services["cpu-worker"]["healthcheck"]["test"][1].replace("$$", "$")
        assert subprocess.run(health_check, shell=True, env=environment(settings("cpu-worker"))).returncode == 0
