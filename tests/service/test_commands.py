import functools
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import tomllib
from dataclasses import replace

import pytest
import sqlalchemy as sa

from benchmarks.harness.processes import ROOT, Command, environment, wait_for
from service import cli
from service.problems import ProblemError
from service.worker import launch
from tests.client.served import held_port
from tests.fixtures import Store, matmul
from warmtune._runtime.detect import local_devices


@pytest.fixture
def warmtune(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, and gives its exit status, output and error output."""

    def run(*arguments, **settings):
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as ended:
            patch.setattr(os, "environ", environment({"home": tmp_path / "home"} | settings))
            patch.setattr(sys, "argv", ["warmtune", *map(str, arguments)])
            patch.setattr("service.logs.configure_logs", lambda settings: None)  # pytest owns the handlers
            patch.setattr("service.worker.launch.MODULE", "benchmarks.harness.stand_in")
            cli.main()
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "workloads.jsonl"
    path.write_text(f"{json.dumps(matmul())}\n{json.dumps(matmul(k=96))}\n")
    return path


def lines(output):
    return [json.loads(line) for line in output.splitlines()]


def test_help_loads_nothing_heavy():
    code = "import sys, service.cli; print({'pydantic', 'sqlalchemy', 'httpx', 'numpy', 'tvm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


def test_the_version_is_the_projects(warmtune):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert warmtune("--version")[:2] == (0, f"warmtune {version}\n")


def test_tune_and_lookup_work_on_the_local_store(warmtune, file):
    assert warmtune("lookup", file)[0] == 1

    status, output, _ = warmtune("tune", file, "--device", "cpu", "--max-trials", 5, "--compare", "--json")

    jobs = lines(output)
    assert (status, [job["trials"] for job in jobs]) == (0, [5, 5])
    assert all(job["saving"]["basis"] == [job["control_id"]] for job in jobs)  # On a busy host its kind is unknown.
    status, output, _ = warmtune("lookup", file, "--json")
    assert (status, [found["match"] for found in lines(output)]) == (0, ["exact"] * 2)
    assert warmtune("tune", file, "--device", "cpu", "--max-trials", 5)[1].count("from the store") == 2
    assert warmtune("tune", file, "--device", "cpu", "--max-trials", 5, "--force")[1].count("s of start-up") == 1


def test_a_dry_run_prints_canonical_workloads_and_touches_nothing(warmtune, file, tmp_path):
    status, output, _ = warmtune("tune", file, "--dry-run")
    assert (status, [(fields["k"], fields["dtype"]) for fields in lines(output)]) == (
        0,
        [(64, "float32"), (96, "float32")],
    )
    assert not (tmp_path / "home").exists()


def test_commands_talk_to_a_server_with_a_token(warmtune, file, tmp_path):
    token = warmtune("token", "create", "me", "--scope", "admin")[1].strip()
    settings = {"home": tmp_path / "home"}
    with Command(
        "serve", "--port=0", "--device=cpu", settings=settings, module="benchmarks.harness.stand_in"
    ) as server:
        remote = ("--server", server.url, "--token", token)
        file.write_text(f"{json.dumps(matmul(10**6, 10**6, 10**6))}\n{json.dumps(matmul())}\n")
        status, output, _ = warmtune("tune", file, "--max-trials", 2, "--json", *remote)
        assert (status, [job["status"] for job in lines(output)]) == (2, ["failed", "succeeded"])
        assert [entry["name"] for entry in lines(warmtune("token", "list", "--json", *remote)[1])] == ["me"]
        assert warmtune("token", "revoke", "me", *remote)[0] == 0
        status, _, error = warmtune("lookup", file, *remote)
    assert (status, "revoked" in error) == (1, True)


def assert_one_line(outcome, status, *words):
    assert (outcome[0], outcome[2].count("\n")) == (status, 1), outcome
    assert all(word in outcome[2] for word in words), outcome


def test_bad_input_gets_one_line_and_status_2(warmtune, file, tmp_path):
    assert_one_line(warmtune("tune", tmp_path / "absent.json"), 2, "absent.json")
    assert_one_line(warmtune("tune", file, "--max-trials", 0), 2, "max_trials")
    assert_one_line(warmtune("tune", file, "--device", "tpu"), 2, "'tpu'", "cpu-")
    assert_one_line(warmtune("tune", file, "--server", ""), 2, "--server", "URL")
    assert_one_line(warmtune("serve", jobs_per_gpu="many"), 2, "WARMTUNE_JOBS_PER_GPU")
    assert_one_line(warmtune("serve", "--host", "0.0.0.0"), 2, "token create")
    assert "tpu" in json.loads(warmtune("tune", file, "--device", "tpu", "--json")[1])["error"]


def test_a_home_that_cannot_be_written_gets_one_line(warmtune, file):
    assert_one_line(warmtune("tune", file, home=file / "home"), 1, "cannot write", "WARMTUNE_HOME")


def test_a_damaged_store_gets_one_line_and_is_left_alone(warmtune, file, tmp_path):
    (tmp_path / "history.sqlite").write_text("someone's notes " * 100)
    assert_one_line(warmtune("lookup", file, home=tmp_path), 1, "history.sqlite", "not a database")
    assert (tmp_path / "history.sqlite").read_text() == "someone's notes " * 100


def test_an_unreachable_database_or_server_gets_one_line_without_the_password(warmtune, file):
    with held_port() as closed:
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        outcome = warmtune("worker", database_url=f"postgresql://me:hunter2@{address}/history")
        assert_one_line(warmtune("lookup", file, "--server", address), 1, "cannot reach")
    assert_one_line(outcome, 1, "cannot use the database", "refused")
    assert "hunter2" not in outcome[2]
    assert_one_line(warmtune("worker", database_url="mysql://127.0.0.1/history"), 1, "PostgreSQL")


def test_a_gpu_without_nvrtc_gets_one_line_rather_than_a_silent_cpu(monkeypatch, caplog, tmp_path):
    cpu = local_devices()[-1]
    monkeypatch.setattr(launch, "local_devices", lambda: [cpu])
    monkeypatch.setattr(launch, "NVIDIA_DRIVER", tmp_path)
    monkeypatch.setattr(launch, "gpu_problem", lambda: "NVRTC 13 is not installed")
    assert launch.choose_devices(["auto"]) == launch.choose_devices(["cpu"]) == [cpu]
    assert ["NVRTC" in message for message in caplog.messages] == [True]
    with pytest.raises(ProblemError, match="NVRTC 13 is not installed"):
        launch.choose_devices(["cuda"])


def test_a_port_in_use_gets_one_line(warmtune):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_one_line(warmtune("serve", "--port", taken.getsockname()[1]), 1, "port is in use")


def test_a_disk_that_fills_during_set_up_gets_one_line_and_the_store_works_later(warmtune, file, tmp_path):
    done = subprocess.run(
        [sys.executable, "-B", "-m", "service", "tune", file],
        cwd=ROOT,
        env=environment({"home": tmp_path / "home"}),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000)),
        capture_output=True,
        text=True,
    )
    assert_one_line((done.returncode, done.stdout, done.stderr), 1, "history.sqlite", "disk")
    assert warmtune("token", "list")[0] == 0


def test_on_a_full_disk_new_jobs_get_a_503_and_old_winners_are_still_served(sqlite_store):
    store = sqlite_store
    store.tune(matmul())
    store.database.close()
    sa.event.listen(store.database.engine, "connect", lambda raw, _: raw.execute("PRAGMA max_page_count = 1"))
    answers = [store.client.post("/v1/jobs", json={"workload": matmul(k=k)}) for k in range(100, 140)]
    assert (answers[-1].status_code, "disk is full" in answers[-1].json()["detail"]) == (503, True)
    assert len(store.get("/v1/jobs", status="queued")["items"]) == sum(answer.is_success for answer in answers)
    assert store.lookup(matmul()).json()["match"] == "exact"


def test_ctrl_c_cancels_and_keeps_the_best_so_far(sqlite_settings, file):
    store = Store(sqlite_settings)
    command = [sys.executable, "-m", "benchmarks.harness.stand_in", "tune", file, "--device=cpu", "--max-trials=100000"]
    env, pipe = environment({"home": sqlite_settings.home}), subprocess.PIPE
    listen = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    with subprocess.Popen(
        command, cwd=ROOT, env=env, stdout=pipe, stderr=pipe, text=True, preexec_fn=listen
    ) as process:
        try:
            wait_for(lambda: any(job["trials"] for job in store.get("/v1/jobs")["items"]))
        finally:
            process.send_signal(signal.SIGINT)
        output, error = process.communicate(timeout=60)
    assert_one_line((process.returncode, output, error), 130, "interrupted")
    assert [job["status"] for job in store.get("/v1/jobs")["items"]] == ["cancelled"] * 2
    assert store.lookup(matmul()).json()["schedule"]["id"] in output


def test_wanted_workloads_are_tuned_and_a_winner_is_pinned(warmtune, file, sqlite_settings):
    Store(sqlite_settings).add_worker(local_devices()[-1].device, timeout_s=0)
    assert warmtune("wanted")[:2] == (0, "nothing is wanted\n")
    assert warmtune("lookup", file)[0] == 1
    assert warmtune("wanted")[1].count("1 × matmul") == 2

    status, output, _ = warmtune("wanted", "--tune", "--device", "cpu", "--limit", 1, "--max-trials", 2, "--json")

    (job,) = lines(output)
    assert (status, job["status"], len(lines(warmtune("wanted", "--json")[1]))) == (0, "succeeded", 1)
    assert warmtune("pin", job["best"]["schedule_id"])[1].endswith("is pinned\n")
    assert "(pinned)" in warmtune("lookup", file)[1]
    assert warmtune("unpin", job["best"]["schedule_id"])[1].endswith("is not pinned\n")
    assert warmtune("pin", "unknown") == (1, "", "warmtune: there is no schedule 'unknown'\n")


def test_a_store_is_retuned_and_pruned_and_a_pruned_winner_is_gone_back_to(warmtune, sqlite_settings):
    store, here = Store(sqlite_settings), local_devices()[-1].device
    store.add_worker(replace(here, toolchain="tvm 0"), timeout_s=0)
    store.tune(matmul(), [(1.0, 10.0)])
    assert warmtune("retune", "--device", "cpu", "--dry-run")[1].endswith(": new toolchain\n")
    (job,) = lines(warmtune("retune", "--device", "cpu", "--max-trials", 3, "--json")[1])
    assert warmtune("retune", "--device", "cpu")[:2] == (0, "nothing is stale\n")
    store.add_worker(here, timeout_s=0)
    store.tune(matmul(), [(1.0, 1.0)], force=True)

    assert warmtune("prune")[1] == "dropped: trials 0, jobs 0, models 0, libraries 0\n"
    assert warmtune("prune", "--older-than-days", "nan")[0] == 2
    (pruned,) = lines(warmtune("prune", "--older-than-days", 0, "--keep-trials", 1, "--json")[1])

    assert (pruned["trials"], pruned["libraries"]) == (3, 1)
    assert warmtune("pin", job["best"]["schedule_id"])[1].endswith("is pinned\n")
