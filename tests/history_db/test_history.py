"""What a search is given from the history, and what a lookup finds there."""

from dataclasses import replace

import psycopg
import sqlalchemy as sa

from history_db.search import neighbours
from history_db.search.nearest import NearestIndex
from history_db.tables import libraries, schedules
from tests.fixtures import CPU, GPU, OTHER_GPU, Scripted, matmul
from tuner.ops import parse_workload


def task_for(store, workload, **fields):
    tuner = Scripted([(1.0, 10.0)])
    store.run(store.submit(workload, **fields), tuner)
    return tuner.task


def test_a_search_gets_the_nearest_like_workloads_with_their_trials_fastest_first(store):
    store.tune(matmul(k=4096))
    store.tune(matmul(k=128), [(1, 30.0), (2, None), (3, 20.0)])
    store.tune({"op": "softmax", "rows": 64, "cols": 64})

    near, far = task_for(store, matmul(k=64)).neighbours

    assert (near.workload.k, far.workload.k) == (128, 4096)
    assert 0 < near.distance < far.distance
    assert [(trial.status, trial.latency_us) for trial in near.trials] == [("ok", 20.0), ("ok", 30.0), ("wrong", None)]
    seeds = store.get("/v1/jobs", limit=1)["items"][0]["seeds"]
    assert [(seed["workload"]["k"], seed["distance"]) for seed in seeds] == [(128, near.distance), (4096, far.distance)]


def test_a_control_gets_no_neighbours(store):
    store.tune(matmul())
    assert task_for(store, matmul(), history=False).neighbours == ()


def test_a_long_search_is_sampled_but_keeps_its_best_and_some_failures(store):
    store.tune(matmul(k=128), [(n, None if n % 7 == 0 else 5000.0 - n) for n in range(1, 3001)])
    (near,) = task_for(store, matmul()).neighbours
    assert len(near.trials) <= neighbours.FASTEST_KEPT + neighbours.OTHERS_KEPT
    assert near.trials[0].latency_us == 2000.0
    assert near.trials[-1].status == "wrong"


def test_the_same_workload_on_a_far_device_is_a_neighbour_however_crowded_it_is_nearby(sqlite_store):
    store = sqlite_store
    store.add_worker(GPU), store.add_worker(OTHER_GPU)
    store.tune(matmul(k=1024), device=OTHER_GPU.id)
    store.tune(matmul(k=1024), device="cpu")
    for step in range(1, neighbours.NEIGHBOURS + 2):
        store.tune(matmul(k=1024 + 16 * step), device=GPU.id)
    found = task_for(store, matmul(k=1024), device=GPU.id).neighbours
    assert [near.device for near in found] == [GPU] * neighbours.NEIGHBOURS + [OTHER_GPU]


def test_lookup_is_exact_then_nearest_then_nothing(store):
    assert store.lookup(matmul()).status_code == 404
    best = store.tune(matmul())["best"]

    exact = store.lookup({"op": "MatMul", "k": 64, "n": 64, "m": 64, "batch": 1, "dtype": "FP32"}).json()
    assert (exact["match"], exact["schedule"]["id"]) == ("exact", best["schedule_id"])
    nearest = store.lookup(matmul(k=96)).json()
    assert (nearest["match"], nearest["schedule"]) == ("nearest", exact["schedule"])
    assert nearest["distance"] > 0
    assert store.lookup({"op": "softmax", "rows": 8, "cols": 8}).status_code == 404
    assert store.client.get(f"/v1/schedules/{best['schedule_id']}/source").text == "// source"
    assert store.client.get(f"/v1/schedules/{best['schedule_id']}/library").content == b"\x7fELF library"


def test_an_exact_lookup_takes_three_round_trips_to_postgresql(postgresql_store, monkeypatch):
    store, sent, execute = postgresql_store, [], psycopg.Cursor.execute
    store.tune(matmul())
    monkeypatch.setattr(
        psycopg.Cursor, "execute", lambda cursor, *given, **more: sent.append(given) or execute(cursor, *given, **more)
    )
    assert store.lookup(matmul()).json()["match"] == "exact"
    assert len(sent) == 3  # the token, the devices and the schedule


def test_a_record_from_another_toolchain_or_thread_count_is_a_seed_and_never_an_answer(store):
    store.tune(matmul())
    for device in (replace(CPU, toolchain="tvm 2"), replace(CPU, cores=4)):
        store.add_worker(device)
        assert store.lookup(matmul(), device=device.id).json()["match"] == "nearest"
        task = task_for(store, matmul(), device=device.id)
        assert task.incumbent is None
        assert CPU in [near.device for near in task.neighbours]
        assert store.lookup(matmul(), device=device.id).json()["match"] == "exact"


def test_a_winner_gives_way_only_to_a_clear_win_and_is_kept(store):
    first = store.tune(matmul(), [(1, 100.0)])["best"]
    assert store.tune(matmul(), [(1, 99.5)], force=True)["best"] == first
    control = store.tune(matmul(), [(1, 150.0)], history=False)["best"]
    assert control["latency_us"] == 150.0
    assert store.lookup(matmul()).json()["schedule"]["id"] == first["schedule_id"]

    faster = store.tune(matmul(), [(1, 50.0)], force=True)["best"]

    assert store.lookup(matmul()).json()["schedule"]["id"] == faster["schedule_id"]
    every = store.get("/v1/schedules", standing="any")["items"]
    assert [(s["latency_us"], s["standing"]) for s in every] == [(50, "current"), (150, "beaten"), (100, "replaced")]


def test_a_slower_job_that_ends_later_does_not_displace_a_winner_that_it_never_met(store):
    slow = Scripted([(1, 100.0)], during=lambda: store.tune(matmul(), [(1, 50.0)], strategy="genetic"))
    assert store.run(store.submit(matmul()), slow)["best"]["latency_us"] == 50.0


def test_a_schedule_without_a_library_says_so_and_answers_no_repeat(store):
    best = store.tune(matmul())["best"]
    with store.database.write() as connection:
        connection.execute(libraries.delete())
    response = store.client.get(f"/v1/schedules/{best['schedule_id']}/library")
    assert (response.status_code, "rebuilt" in response.json()["detail"]) == (409, True)
    assert store.submit(matmul())["status"] == "queued"


def test_the_index_finds_a_row_that_commits_after_a_later_one(store):
    for k in (16, 32, 48):
        store.tune(matmul(k=k))
    with store.database.write() as connection:
        late = connection.execute(sa.select(schedules).where(schedules.c.pk == 2)).one()._asdict()
        connection.execute(sa.text("UPDATE jobs SET schedule_pk = NULL"))
        connection.execute(libraries.delete())
        connection.execute(schedules.delete().where(schedules.c.pk == 2))
        index, workload = NearestIndex(), parse_workload(matmul(k=32))
        assert index.nearest(connection, workload, CPU, 5)[0].distance > 0
        connection.execute(schedules.insert(), late)
        assert [near.distance > 0 for near in index.nearest(connection, workload, CPU, 5)] == [False, True, True]
