"""Real worker processes, with the stand-in for the tuner."""

import signal
import subprocess
import sys

import yaml

from benchmarks import faults
from benchmarks.processes import ROOT, Command, environment, finished, wait_for
from benchmarks.stand_in import FATAL_SEED
from tests.fixtures import GPU, Store, matmul
from tuner.detect import local_devices


def worker(settings, **more):
    return Command("worker", "--device", "cpu", settings={"home": settings.home, **more}, module="benchmarks.stand_in")


def test_a_fleet_under_every_fault_loses_nothing(postgres, tmp_path):
    report = faults.run(postgres, tmp_path, jobs=24, trials=40, rounds=1, seed=1)
    assert report.violations == []
    assert report.statuses.total() == 24 and report.resumed


def test_a_worker_takes_its_own_devices_jobs_by_priority_and_drains_on_sigterm(sqlite_settings):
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
        assert command.process.wait(120) == 0

    assert [store.job(job)["status"] for job in (high, usual, low, elsewhere)] == ["succeeded"] * 2 + ["queued"] * 2
    assert (store.job(usual)["trials"], store.job(usual)["attempts"]) == (150, 1)
    assert store.get("/v1/workers")["items"][0]["status"] == "stopped"


def test_a_job_that_kills_its_workers_fails_and_the_job_beside_it_does_not(sqlite_settings):
    store = Store(sqlite_settings)
    store.add_worker(local_devices()[-1].device)
    fatal, beside = store.submit(matmul(k=1), seed=FATAL_SEED), store.submit(matmul(k=2), budget={"max_trials": 70})
    with worker(sqlite_settings, jobs_per_cpu=2):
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
