"""Retuning and pruning."""

from dataclasses import replace
from types import SimpleNamespace

from history_db import tables
from history_db.pruning import prune as pruning
from history_db.winners import rebuilds
from service.worker.rebuild import rebuild
from tests.fixtures import CPU, GPU, Scripted, Store, matmul
from tuner.kernels import families
from tuner.task import Winner

SOFTMAX = {"op": "softmax", "rows": 4, "cols": 64}


def post(store, path, **body):
    return store.client.post(path, json=body).raise_for_status().json()


def stale(store, **filters):
    return [
        (item["workload"]["op"], item["reason"]) for item in post(store, "/v1/retune", dry_run=True, **filters)["items"]
    ]


def search(store, best_us, workload=None, **fields):
    """Run a job of 20 trials, whose last is the fastest."""
    return store.tune(workload or matmul(), [(n + 1.0, best_us + 19 - n) for n in range(20)], force=True, **fields)


def age(store, days=100):
    with store.database.write() as connection:
        for column in (tables.jobs.c.finished_at, tables.models.c.finished_at, tables.schedules.c.created_at):
            connection.execute(column.table.update().values({column: column - days * 86400}))


def job_ids(store):
    return {job["id"] for job in store.get("/v1/jobs")["items"]}


def test_a_new_toolchain_makes_every_winner_stale_until_it_is_searched_again(store):
    store.tune(matmul())
    store.tune(SOFTMAX)
    assert stale(store) == []
    store.add_worker(replace(CPU, toolchain="tvm 2"))
    assert stale(store) == [("softmax", "toolchain"), ("matmul", "toolchain")]
    assert (stale(store, op="matmul"), stale(store, device="cuda")) == ([("matmul", "toolchain")], [])

    first, second = (post(store, "/v1/retune", limit=1) for _ in range(2))

    assert (first["more"], second["more"], stale(store)) == (True, False, [])
    job = store.run(store.get(f"/v1/jobs/{first['items'][0]['job_id']}"), Scripted([(1.0, 10.0)]))
    assert (job["priority"], job["toolchain"]) == (-100, "tvm 2")
    post(store, f"/v1/jobs/{second['items'][0]['job_id']}/cancel")
    assert stale(store) == [("matmul", "toolchain")]


def test_a_changed_family_makes_its_workloads_stale_unless_they_are_pinned(sqlite_store, monkeypatch):
    sqlite_store.tune(SOFTMAX)
    sqlite_store.tune(matmul())
    post(sqlite_store, f"/v1/schedules/{sqlite_store.tune(matmul(m=8))['best']['schedule_id']}/pin")
    monkeypatch.setitem(families("cpu"), "cpu_gemm", replace(families("cpu")["cpu_gemm"], version=1000))

    (item,) = post(sqlite_store, "/v1/retune")["items"]

    assert (item["workload"]["m"], item["reason"]) == (64, "family")
    assert sqlite_store.run({"id": item["job_id"], "device": CPU.id}, Scripted([(1.0, 10.0)]))["trials"] == 1
    assert stale(sqlite_store) == []


def test_pruning_to_a_tenth_leaves_lookups_repeats_and_totals_as_they_were(store):
    for m in (64, 128):
        search(store, 100.0, matmul(m=m), history=False)
        for best_us in (80.0, 60.0, 40.0):
            search(store, best_us, matmul(m=m))
        store.submit(matmul(m=m))
    largest = search(store, 90.0, budget={"max_trials": 900})
    age(store)
    exported = store.client.get("/v1/export").content

    def observe():
        metrics = [line for line in store.client.get("/metrics").text.splitlines() if "_total{" in line]
        savings = [store.get("/v1/savings", group_by=group, since="2001-01-01T00:00:00Z") for group in ("hour", "op")]
        return savings, metrics, [store.lookup(matmul(m=m)).json() for m in (64, 100, 128)]

    before, jobs_before = observe(), job_ids(store)
    preview = post(store, "/v1/prune", keep_trials=9, dry_run=True)
    assert job_ids(store) == jobs_before

    pruned = post(store, "/v1/prune", keep_trials=9)

    assert pruned == preview | {"dry_run": False}
    assert (pruned["trials"], pruned["libraries"]) == (162, 6)
    assert len(jobs_before - job_ids(store)) == pruned["jobs"] >= 2
    assert observe() == before
    assert post(store, "/v1/prune", keep_trials=9) == pruned | {"trials": 0, "jobs": 0, "libraries": 0}
    for path in ("/", *(f"/jobs/{job_id}" for job_id in job_ids(store)), f"/v1/jobs/{largest['id']}/events"):
        assert store.client.get(path).status_code == 200
    store.client.post("/v1/import", content=exported).raise_for_status()
    assert observe() == before
    assert store.submit(matmul(), budget={"max_trials": 900})["repeat_of"] == largest["id"]
    store.run(store.submit(matmul(m=100)), tuner := Scripted([(1.0, 10.0)]))
    assert [(len(near.trials), near.trials[0].latency_us) for near in tuner.task.neighbours] == [(9, 40.0)] * 2


def test_pruning_spares_what_is_new_open_or_outside_its_filters(sqlite_store, monkeypatch, tmp_path):
    store = sqlite_store
    store.add_worker(GPU)
    for workload, device in ((matmul(), "cpu"), (SOFTMAX, "cpu"), (matmul(), "cuda"), (matmul(m=1), "cpu")):
        search(store, 10.0, workload, device=device)
    store.submit(matmul(m=1), device="cpu", force=True)
    assert post(store, "/v1/prune", keep_trials=1)["trials"] == 0
    age(store)
    for route in ("/v1/prune", "/v1/retune"):
        assert "ever offered 'cpuu'" in store.client.post(route, json={"device": "cpuu"}).json()["detail"]
    assert post(store, "/v1/prune", keep_trials=1, device="cpu", op="matmul")["trials"] == 19

    monkeypatch.setattr(pruning, "SLICE_S", 0)
    first = post(store, "/v1/prune", keep_trials=1)
    assert (first["trials"], post(store, "/v1/prune", keep_trials=1, cursor=first["next"])["trials"]) == (19, 19)
    other = Store(store.service.settings.model_copy(update={"home": tmp_path / "other"}))
    other.client.post("/v1/import", content=store.client.get("/v1/export").content).raise_for_status()
    assert other.lookup(SOFTMAX, device="cpu").json()["match"] == "exact"


def test_the_latest_of_equal_models_stays_whole_and_a_pruned_jobs_key_is_forgotten(store):
    def submit():
        return store.client.post("/v1/jobs", json={"workload": matmul()}, headers={"Idempotency-Key": "one"}).json()

    search(store, 10.0)
    repeat = submit()
    *_, latest = (post(store, "/v1/models", layers=[{"workload": matmul()}]) for _ in range(3))
    age(store)
    latest = store.get(f"/v1/models/{latest['id']}")

    pruned = post(store, "/v1/prune")

    assert (pruned["models"], pruned["jobs"]) == (2, 3)
    assert store.get(f"/v1/models/{latest['id']}")["layers"] == latest["layers"]
    assert submit()["id"] != repeat["id"]


def test_a_pruned_library_is_rebuilt_when_it_is_asked_for(store):
    first, second, pinned, current = (search(store, us)["best"]["schedule_id"] for us in (80.0, 60.0, 40.0, 20.0))
    post(store, f"/v1/schedules/{pinned}/pin")
    age(store)
    post(store, "/v1/prune")
    context = store.contexts[CPU.id]

    def asked_for():
        return store.database.glance(lambda c: rebuilds.asked_for(c, context.device_pk, failed_too=False))

    def download(schedule_id):
        return store.client.get(f"/v1/schedules/{schedule_id}/library")

    def build(schedule_id, workspace_bytes):
        tuner = SimpleNamespace(rebuild=lambda _, config, __: Winner(config, 1, 5.0, workspace_bytes, 0, "", b"again"))
        rebuild(replace(context, tuner=lambda: tuner), schedule_id, lambda: True)

    assert (download(pinned).status_code, download(current).status_code, asked_for()) == (200, 200, [])
    assert download(first).headers["Retry-After"] == "1"
    assert store.client.post(f"/v1/schedules/{second}/pin").status_code == 409
    assert set(asked_for()) == {first, second}
    build(first, 64)
    build(second, 128)
    assert (download(first).content, asked_for()) == (b"again", [])
    assert "its family has changed" in download(second).json()["detail"]
    assert store.lookup(matmul()).json()["schedule"]["id"] == pinned


def test_only_an_admin_retunes_or_prunes(sqlite_store):
    headers = sqlite_store.new_token().headers
    for path in ("/v1/retune", "/v1/prune", "/maintenance"):
        assert sqlite_store.client.post(path, json={}, headers=headers).status_code == 403


def test_an_old_study_keeps_its_best_trials_and_its_totals(store, monkeypatch):
    def numbers(study):
        return [trial["number"] for trial in store.get(f"/v1/studies/{study['id']}/trials")["items"]]

    def prune(**fields):
        return post(store, "/v1/prune", **{"older_than_days": 0, "keep_trials": 4} | fields)

    outcomes = [{"config": {"tile": tile}, "latency_us": tile, "seconds": 2} for tile in range(1, 21)]
    space = {"tile": list(range(1, 41))}
    ended, running = (
        store.tell(store.open_study(space=space, max_trials=most), outcomes[:told])
        for most, told in ((20, 20), (30, 5))
    )
    assert (ended["status"], running["status"]) == ("succeeded", "running")
    for unaffected in ({"older_than_days": 1}, {"op": "matmul"}, {"device": "cpu"}):
        assert prune(**unaffected)["trials"] == 0
    assert prune(dry_run=True)["trials"] == 16 and len(numbers(ended)) == 20
    monkeypatch.setattr("history_db.pruning.prune.SLICE_S", 0)
    pruned = prune()
    assert pruned["trials"] == 16 and prune(cursor=pruned["next"])["next"] is None
    assert numbers(ended) == [1, 2, 3, 12] and len(numbers(running)) == 5
    assert store.get(f"/v1/studies/{ended['id']}") == ended == store.open_study(space=space, max_trials=20)
    assert store.client.get(f"/studies/{ended['id']}").status_code == 200

    late = store.tell(
        ended, [{"config": {"tile": 1}, "status": "wrong"}, outcomes[0] | {"config": {"tile": 40}, "latency_us": 9}]
    )
    assert (late["trials"], late["seconds"], late["best"]["config"]) == (21, 42, {"tile": 2})
    assert numbers(ended)[-1] == 21
