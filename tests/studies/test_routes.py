"""Studies over REST, and in history files and pages."""

import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from service.settings import Settings
from service.studies import rounds
from tests.fixtures import Store, matmul
from tests.service.dashboard.reading import part, visit

SPACE = {"tile": [8, 16, 32, 64, 128, 256], "depth": [1, 2, 3, 4], "order": ["rows", "columns"], "fuse": [False, True]}
BEST = {"tile": 64, "depth": 3, "order": "columns", "fuse": True}
SMALL = {"tile": [1, 2, 3, 4, 5, 6]}
FIELDS = {"kernel": "blur", "version": "1", "device": "gpu", "shape": {"n": 64}}


def latency_us(config):
    penalties = abs(math.log2(config["tile"] / 64)), abs(config["depth"] - 3), config["order"] == "rows"
    return 10 + sum(penalties) + (not config["fuse"])


def timed(configs):
    return [{"config": config, "latency_us": config["tile"]} for config in configs]


def test_other_shapes_versions_and_devices_give_seeds_and_only_a_repeat_is_answered(store):
    first = store.study(latency_us, space=SPACE)
    assert (first["status"], first["stop_reason"], first["seeds"]) == ("succeeded", "converged", [])
    assert first["best"] == {"config": BEST, "latency_us": 10} and first["trials"] < first["size"] == 96

    respelled = {name: [*reversed(values), values[0]] for name, values in reversed(SPACE.items())}
    assert store.open_study(space=respelled, shape={"n": 64.0}) == first
    assert store.ask(first) == []

    for change in ({"shape": {"n": 96}}, {"version": "2"}, {"device": "other"}):
        study = store.open_study(space=SPACE, **change)
        assert (study["status"], study["best"], study["seeds"][0]["study"]) == ("running", None, first["id"])
        assert store.ask(study, 1) == [BEST]
        store.tell(study, [{"config": BEST, "latency_us": 10}])
        assert store.study(latency_us, space=SPACE, **change)["trials"] <= 12
    for change in ({"history": False}, {"kernel": "sharpen"}):
        assert store.open_study(space=SPACE, **change)["seeds"] == []


def test_a_seed_is_refitted_to_other_knobs(sqlite_store):
    sqlite_store.study(latency_us, space=SPACE)
    study = sqlite_store.open_study(space={"tile": [10, 60, 300], "depth": [3, 9], "new": ["x"]})
    assert sqlite_store.ask(study, 1) == [{"tile": 60, "depth": 3, "new": "x"}]


def test_listed_configs_come_back_as_they_were_given(sqlite_store):
    configs = [{"a": 1}, {"a": True}, {"a": "1"}, {"a": None}, {"a": -0.5, "b": 0}, {}]
    offered = sqlite_store.ask(sqlite_store.open_study(configs=configs), 100)
    assert sorted(map(json.dumps, offered)) == sorted(map(json.dumps, configs))


@pytest.mark.parametrize("strategy", ["xgboost", "genetic"])
def test_a_space_too_large_to_list_is_searched(sqlite_store, strategy):
    def bowl(config):
        return 1 + sum((value - 2) ** 2 for value in config.values())

    study = sqlite_store.study(
        bowl, space=dict.fromkeys("abcdefgh", tuple(range(10))), strategy=strategy, max_trials=64
    )
    tried = sqlite_store.get(f"/v1/studies/{study['id']}/trials")["items"]
    assert study["size"] == 1e8 and study["saved_s"] is None and len(tried) == study["trials"] <= 64
    assert study["best"]["latency_us"] < min(trial["latency_us"] for trial in tried[:8])


def test_a_repeated_tell_counts_once_but_wrong_overrules_ok(store):
    study = store.open_study(space=SMALL)
    trials = timed([{"tile": 1}, {"tile": 2}, {"tile": 1.0}])
    assert store.tell(study, trials)["trials"] == store.tell(study, trials)["trials"] == 2
    assert store.tell(study, [{"config": {"tile": 2}, "latency_us": 0.1}])["best"]["config"] == {"tile": 1}
    store.tell(study, [{"config": {"tile": 1}, "status": "wrong", "message": "a\0b"}])
    study = store.tell(study, trials)
    assert (study["trials"], study["best"]) == (2, {"config": {"tile": 2}, "latency_us": 2})


def test_a_config_that_was_never_told_is_offered_again(store, monkeypatch):
    study = store.open_study(space=SPACE)
    lost, offered = store.ask(study, 2), []
    while configs := store.ask(study):
        offered += configs
        study = store.tell(study, [{"config": config, "latency_us": latency_us(config)} for config in configs])
    assert study["trials"] == len(offered) and all(config in offered for config in lost)

    study = store.open_study(space=SMALL)
    lost = store.ask(study, 1)
    monkeypatch.setattr(rounds, "OFFER_S", -1)
    assert store.ask(study, 1) == lost


def test_clients_of_two_processes_share_a_study(store):
    other = Store(store.service.settings)
    study = store.open_study(space=SPACE)
    assert other.open_study(space=SPACE)["id"] == study["id"]
    with ThreadPoolExecutor(4) as pool:
        offers = [config for some in pool.map(lambda each: each.ask(study, 2), [store, other] * 2) for config in some]
        assert len({json.dumps(config) for config in offers}) == 8
        list(pool.map(lambda each: each.study(latency_us, space=SPACE), [store, other]))
    (study,) = other.get("/v1/studies")["items"]
    numbers = [trial["number"] for trial in store.get(f"/v1/studies/{study['id']}/trials")["items"]]
    assert study["best"]["config"] == BEST and numbers == list(range(1, study["trials"] + 1))
    other.database.close()


def test_a_study_that_failed_or_was_cut_short_answers_no_larger_request(sqlite_store):
    short = sqlite_store.study(latency_us, space=SPACE, max_trials=3)
    assert (short["trials"], short["stop_reason"]) == (3, "max_trials")
    assert sqlite_store.open_study(space=SPACE, max_trials=2)["id"] == short["id"]
    assert sqlite_store.open_study(space=SPACE)["status"] == "running"

    study = sqlite_store.open_study(space={"tile": [1]})
    assert sqlite_store.tell(study, [{"config": {"tile": 1}, "status": "crash"}])["status"] == "failed"
    assert sqlite_store.open_study(space={"tile": [1]})["id"] != study["id"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "give either `configs` or `space`"),
        ({"space": SMALL, "configs": [{"tile": 1}]}, "give either"),
        ({"space": {}}, "there must be a knob"),
        ({"space": {"tile": []}}, "space.tile"),
        ({"space": {"tile": [[1]]}}, "space.tile.0: should be a number, text"),
        ({"space": {"tile": [math.nan]}}, "finite"),
        ({"space": {"tile": ["\ud800"]}}, "printable"),
        ({"space": {"tile": list(range(5000))}}, "the limit is 4,096"),
        ({"space": {str(knob): [1] for knob in range(33)}}, "the limit is 32"),
        ({"configs": [{"a": 1}] * 5001}, "at most 5000"),
        ({"space": SMALL, "shape": {"n": 10**400}}, "shape.n"),
        ({"space": SMALL, "kernel": "a\0"}, "kernel"),
        ({"space": SMALL, "source": "print()"}, "source: unknown field"),
    ],
)
def test_a_bad_study_is_refused_by_name(sqlite_store, fields, message):
    response = sqlite_store.client.post("/v1/studies", content=json.dumps(FIELDS | fields))
    assert response.status_code == 422 and message in response.json()["detail"]


@pytest.mark.parametrize(
    "bad",
    [{"config": {"tile": 7}, "latency_us": 1}, {"config": {}, "latency_us": 1}]
    + [{"config": {"tile": 2}, **rest} for rest in ({}, {"latency_us": 0}, {"latency_us": 1, "status": "wrong"})],
)
def test_a_bad_trial_stores_nothing(sqlite_store, bad):
    path = f"/v1/studies/{sqlite_store.open_study(space=SMALL)['id']}"
    response = sqlite_store.client.post(f"{path}/tell", json={"trials": [*timed([{"tile": 1}]), bad]})
    assert response.status_code == 422 and "trials.1" in response.json()["detail"]
    assert sqlite_store.get(path)["trials"] == 0


def test_scope_and_quota(store, monkeypatch):
    reader, writer = store.new_token("read"), store.new_token(quota=1)

    def open_as(token, n):
        return store.client.post(
            "/v1/studies", json=FIELDS | {"space": SMALL, "shape": {"n": n}}, headers=token.headers
        )

    assert [open_as(*each).status_code for each in ((reader, 1), (writer, 1), (writer, 1), (writer, 2))] == [
        403,
        200,
        200,
        429,
    ]
    path = f"/v1/studies/{open_as(writer, 1).json()['id']}"
    assert store.client.get(path, headers=reader.headers).status_code == 200
    assert store.client.post(f"{path}/ask", headers=reader.headers).status_code == 403
    monkeypatch.setattr(rounds, "ACTIVE_S", -1)
    assert open_as(writer, 2).status_code == 200


def test_an_export_is_of_version_2_only_if_it_has_studies(store, tmp_path):
    def export():
        content = store.client.get("/v1/export").content
        return json.loads(content.splitlines()[0])["version"], content

    store.tune(matmul())
    store.open_study(space=SMALL)
    assert export()[0] == 1
    studies = [store.study(latency_us, space=SPACE), store.study(latency_us, configs=[BEST], version="2")]
    version, content = export()
    other = Store(Settings(home=tmp_path / "other", database_url=None))
    tampered = other.client.post(
        "/v1/import", content=content.replace(b'"best":{"config":{"depth":3', b'"best":{"config":{"depth":9')
    )
    assert tampered.status_code == 422 and "not one of the study's" in tampered.text
    reordered = (json.loads(line, object_pairs_hook=lambda pairs: dict(pairs[::-1])) for line in content.splitlines())
    content = "\n".join(map(json.dumps, reordered))
    assert version == 2 and other.client.post("/v1/import", content=content).json()["added"]["study"] == 2
    for study in studies:
        path = f"/v1/studies/{study['id']}"
        assert other.get(path) == study | {"imported": True}
        assert other.get(f"{path}/trials") == store.get(f"{path}/trials")
    assert other.open_study(space=SPACE)["id"] == studies[0]["id"]
    assert other.ask(other.open_study(space=SPACE, shape={"n": 70}), 1) == [BEST]


def test_the_savings_of_studies_stay_apart(sqlite_store):
    before = sqlite_store.get("/v1/savings")
    study = sqlite_store.study(latency_us, space=SPACE, max_trials=6)
    assert study["saved_s"] == 180 and sqlite_store.get("/v1/savings") == before
    for path in ("/", "/studies", "/studies?kernel=blur"):
        assert "180 s 1 study tried 6 of 96 configs" in part(visit(sqlite_store, path), "study-savings")
    assert "180 s" in part(visit(sqlite_store, f"/studies/{study['id']}"), "saved")
    assert "No study has this kernel" in visit(sqlite_store, "/studies?kernel=other")


def test_the_api_loads_xgboost_only_for_a_search_and_never_tvm():
    script = (
        "import sys, service.http.app; assert 'xgboost' not in sys.modules; "
        "import service.studies.advisor; assert 'tvm' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
