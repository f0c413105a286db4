"""A history carried from store to store."""

import gzip
import json
from dataclasses import replace
from pathlib import Path

import pytest
import sqlalchemy as sa

from benchmarks.harness.processes import Command, wait_for
from history_db import tables
from history_db.archive import merge
from history_db.search import outside
from service.settings import Settings
from service.worker.rebuild import rebuild
from tests.fixtures import CPU, GPU, Scripted, Store, matmul
from tuner.kernels.space import KernelSpace
from tuner.ops import parse_workload
from tuner.records import Config
from tuner.task import Winner
from tuner.tune import KernelError
from warmtune._runtime.detect import local_devices

VERSION_1 = Path(__file__).with_name("history-v1.jsonl")
ASKED = [(matmul(), CPU.id), (matmul(128), CPU.id), (matmul(96), CPU.id), (matmul(), GPU.id), (matmul(8), "cuda")]


def fill(store):
    """Every kind of record, and a job that is still open."""
    store.add_worker(CPU)
    store.add_worker(GPU)
    store.tune(matmul(), [(1.0, 20.0), (2.0, None)], device="cpu")
    store.tune(matmul(), [(1.0, 15.0)], device="cpu", force=True)
    store.tune(matmul(128), [(0.5, 30.0)], device="cpu")
    store.submit(matmul(128), device="cpu")
    model = store.client.post("/v1/models", json={"name": "Réseau", "layers": [{"workload": matmul(), "count": 3}]})
    store.run(model.json()["layers"][0]["job"], Scripted([(1.0, 2.0)]))
    store.submit(matmul(7), device="cpu")
    store.study(lambda config: config["tile"], space={"tile": [1, 2]})
    with store.database.write() as connection:
        seeds = ((3.0, Config.of("simt", {"tile_m": 32})),)
        outside.add(connection, outside.Logged(parse_workload(matmul()), "MetaSchedule", "cuda sm_80", 3.0, seeds))


def exported(store):
    return store.client.get("/v1/export").raise_for_status().content


def imported(store, content):
    response = store.client.post("/v1/import", content=content)
    assert response.status_code == 200, response.text
    return response.json()


def rows(store):
    with store.database.read() as connection:
        return [connection.execute(sa.select(table)).all() for table in tables.metadata.sorted_tables]


class Rebuilding:
    def __init__(self, latency_us=9.0, error=None):
        self.latency_us, self.error = latency_us, error

    def rebuild(self, workload, config, cancelled):
        if self.error:
            raise KernelError(self.error)
        return Winner(config, 1, self.latency_us, 256, 0, "// rebuilt", b"rebuilt")


def rebuilt(store, schedule, tuner):
    rebuild(replace(store.contexts[CPU.id], tuner=lambda: tuner), schedule["id"], lambda: True)
    return store.client.get(f"/v1/schedules/{schedule['id']}/library")


@pytest.fixture
def empty(tmp_path):
    store = Store(Settings(home=tmp_path / "empty", database_url=None))
    yield store
    store.database.close()


@pytest.mark.parametrize("to_postgresql", [False, True])
def test_an_empty_store_of_the_other_kind_gives_the_same_answers(empty, postgres, tmp_path, monkeypatch, to_postgresql):
    monkeypatch.setattr(merge, "_BATCH", 2)
    other = Store(Settings(home=tmp_path, database_url=postgres.new_database()))
    source, target = (empty, other) if to_postgresql else (other, empty)
    fill(source)
    content = exported(source)
    report = imported(target, gzip.compress(content))
    assert report["added"] == report["records"] and all(report["added"].values())
    assert b"ELF" not in content and b"// source" not in content

    for workload, device in ASKED:
        before = source.lookup(workload, device=device).json()
        before["schedule"] |= {"imported": True, "has_library": False}
        assert target.lookup(workload, device=device).json() == before
    ended = [job for job in source.get("/v1/jobs")["items"] if job["status"] != "queued"]
    assert target.get("/v1/jobs")["items"] == [job | {"imported": True, "worker_id": None} for job in ended]
    for path in ("/v1/savings", "/v1/models", *(f"/v1/jobs/{job['id']}/trials" for job in ended)):
        assert target.get(path) == source.get(path)
    assert target.client.post("/v1/jobs", json={"workload": matmul()}).status_code == 422  # no worker has offered them

    for store in (target, source):
        before = rows(store)
        assert not any(imported(store, content)["added"].values())
        assert rows(store) == before
    other.database.close()


def test_a_file_of_version_1_opens_and_an_interrupted_import_can_be_finished(empty, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(merge._Merger, "trial", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            imported(empty, VERSION_1.read_bytes())
    report = imported(empty, VERSION_1.read_text().replace("\n", "\r\n\r\n").encode("utf-16"))
    assert (report["added"]["job"], report["added"]["trial"], report["records"]["job"]) == (0, 5, 5)
    found = empty.lookup(matmul(), device="cpu").json()
    assert (found["match"], found["schedule"]["latency_us"], found["outside"][0]["latency_us"]) == ("exact", 15, 3)


def test_a_bad_file_changes_nothing_and_is_refused_with_its_line_and_cause(empty):
    text, before = VERSION_1.read_text(), rows(empty)
    lines = text.splitlines(keepends=True)
    for content, cause in [
        ("".join(lines[:-1]), "cut short"),
        (text[:-40], f"line {len(lines) - 1}: not valid JSON, or cut short"),
        ("".join(lines[:-2] + lines[-1:]), "records were written"),
        (text + text, "more after the last record"),
        (text.replace('"version":1', '"version":4'), "version 4"),
        (text.replace('"standing"', '"library":"f0VMRg==","standing"'), "schedule.library: unknown field"),
        (text.replace('"type":"outside","workload":1', '"type":"outside","workload":99'), "refers to workload 99"),
        (text.replace('"target":"cuda', '"target":"\\u0000'), "outside.target"),
        (text.replace('"disturbed":false', '"disturbed":false,"latency_us":NaN'), "trial.latency_us"),
        (text.replace("sm_90", "sm_x"), "no architecture"),
        (text.replace(lines[3], lines[3] * 2), "occurs twice"),
        (json.dumps(matmul()), "neither"),
        ("", "neither"),
    ]:
        response = empty.client.post("/v1/import", content=content)
        assert (response.status_code, cause in response.json()["detail"]) == (422, True), response.text
    assert empty.client.post("/v1/import", content=gzip.compress(text.encode())[:-4]).status_code == 400
    assert rows(empty) == before


def test_a_library_is_served_only_once_it_has_been_rebuilt(store):
    imported(store, VERSION_1.read_bytes())
    schedule = store.lookup(matmul(), device="cpu").json()["schedule"]
    assert "has rebuilt and checked it yet" in store.client.get(f"/v1/schedules/{schedule['id']}/library").text
    refused = rebuilt(store, schedule, Rebuilding(error="3 outputs are off"))
    assert (refused.status_code, "3 outputs are off" in refused.text) == (409, True)
    assert rebuilt(store, schedule, Rebuilding()).content == b"rebuilt"
    after = store.lookup(matmul(), device="cpu").json()["schedule"]
    assert after == schedule | {"has_library": True, "workspace_bytes": 256, "signature": after["signature"]}
    assert after["signature"]["main"][-1]["shape"] == [256]
    assert store.submit(matmul(), device="cpu")["stop_reason"] == "reused"


@pytest.mark.parametrize(
    ("own_us", "again_us", "standings"),
    [(15.2, 9.0, ["beaten", "beaten"]), (50.0, 16.0, ["waiting", "current"]), (50.0, 60.0, ["waiting", "beaten"])],
)
def test_a_winner_gives_way_only_to_one_that_is_rebuilt_and_clearly_faster(sqlite_store, own_us, again_us, standings):
    store = sqlite_store
    own = store.tune(matmul(), [(1.0, own_us)])["best"]["schedule_id"]
    imported(store, VERSION_1.read_bytes())
    assert store.lookup(matmul()).json()["schedule"]["id"] == own
    (rival,) = [each for each in store.get("/v1/schedules", standing="any")["items"] if each["latency_us"] == 15]
    rebuilt(store, rival, Rebuilding(again_us))
    assert [rival["standing"], store.get(f"/v1/schedules/{rival['id']}")["standing"]] == standings
    assert store.lookup(matmul()).json()["schedule"]["id"] == (rival["id"] if "current" in standings else own)


def test_a_real_worker_rebuilds_what_fits_and_says_why_the_rest_does_not(empty, tmp_path):
    here = local_devices()[-1].device
    empty.add_worker(here)
    good, bad = (empty.tune(matmul(m))["best"] for m in (8, 16))
    config = json.dumps(KernelSpace(parse_workload(matmul(8)), here).sample()[0].to_json())
    content = exported(empty).decode().replace(json.dumps(good["config"], separators=(",", ":")), config, 1)
    settings = {"home": tmp_path / "site", "starter_history": False}
    with Command("serve", "--port", "0", "--device", "cpu", settings=settings) as site, site.client() as http:
        http.post("/v1/import", content=content).raise_for_status()
        library, failure = (f"/v1/schedules/{best['schedule_id']}/library" for best in (good, bad))
        wait_for(lambda: http.get(library).content.startswith(b"\x7fELF"), every_s=0.2)
        wait_for(lambda: "does not fit" in http.get(failure).text, every_s=0.2)
