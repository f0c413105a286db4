"""`warmtune export` and `warmtune import`, on the local store and through a service."""

import gzip
import json
import subprocess
import sys

from benchmarks.harness.processes import ROOT, environment
from tests.client.served import Served
from tests.service.reader.test_metaschedule import log, plain_matmul, record
from tests.service.test_commands import warmtune  # noqa: F401
from tests.service.test_export_import import VERSION_1


def test_a_history_goes_from_a_file_to_a_service_and_back_unchanged(warmtune, sqlite_store, tmp_path):  # noqa: F811
    local, back = {"home": tmp_path / "local"}, tmp_path / "back.jsonl.gz"
    assert "5 jobs, 5 trials" in warmtune("import", VERSION_1, **local)[1]
    assert warmtune("import", VERSION_1, **local)[:2] == (0, "imported nothing new\n")
    assert warmtune("export", tmp_path / "local.jsonl", **local)[0] == 0
    (tmp_path / "cut").write_bytes(VERSION_1.read_bytes()[:2000])
    with Served(sqlite_store) as served:
        status, _, errors = warmtune("import", tmp_path / "cut", "--server", served.url)
        assert (status, f"{tmp_path / 'cut'}, line" in errors) == (2, True)
        assert warmtune("import", tmp_path / "local.jsonl", "--server", served.url)[0] == 0
        assert json.loads(warmtune("export", back, "--server", served.url, "--json")[1])["records"]["trial"] == 5
    assert warmtune("export", back, "--server", served.url)[0] == 1
    assert sorted(gzip.decompress(back.read_bytes()).splitlines()) == sorted(
        (tmp_path / "local.jsonl").read_bytes().splitlines()
    )
    assert not list(tmp_path.glob(".*part"))


def test_a_log_is_imported_with_a_report_and_read_as_a_list_of_workloads(warmtune, tmp_path):  # noqa: F811
    log(tmp_path, [plain_matmul(), "[0, 0]"], [record(0, [4e-6]), record(0, [1e10])])
    report = json.loads(warmtune("import", tmp_path, "--json")[1])
    assert (report["added"]["outside"], report["added"]["schedule"], report["logged"][0]["latency_us"]) == (1, 0, 4)
    assert [(each["file"], each["first_lines"]) for each in report["skipped"]] == [
        ("database_workload.json", [2]),
        ("database_tuning_record.json", [2]),
    ]
    narrow = environment({"home": tmp_path / "home"}) | {"PYTHONIOENCODING": "ascii"}
    again = subprocess.check_output([sys.executable, "-m", "service", "import", tmp_path], cwd=ROOT, env=narrow)
    assert b"4.00 ?s on llvm" in again and b"imported nothing new" in again
    assert json.loads(warmtune("tune", tmp_path, "--dry-run")[1]) == report["logged"][0]["workload"]
    assert warmtune("import", tmp_path / "home")[0] == 2


def test_an_export_never_replaces_a_store(warmtune, tmp_path):  # noqa: F811
    warmtune("import", VERSION_1)
    status, _, errors = warmtune("export", tmp_path / "home/history.sqlite")
    assert (status, "SQLite database" in errors) == (2, True)
    assert warmtune("import", VERSION_1)[1] == "imported nothing new\n"
