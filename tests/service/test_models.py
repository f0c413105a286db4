"""The model routes: one budget, jobs that start each other, and an end in every case."""

from collections import Counter
from dataclasses import replace

import pytest
import sqlalchemy as sa

from tests.fixtures import Scripted, matmul

LAYERS = [{"workload": matmul(64), "count": 2}, {"workload": matmul(512), "count": 3}, {"workload": matmul(64)}]


class Spending(Scripted):
    """Uses every trial that it is given."""

    def run(self, task, *callbacks):
        self.points = [(0.01, 1000.0 / task.budget.max_trials)] * task.budget.max_trials
        return replace(super().run(task, *callbacks), stop_reason="max_trials")


def submit(store, layers=LAYERS, **fields):
    response = store.client.post("/v1/models", json={"name": "net", "layers": layers, **fields})
    assert response.status_code == 202, response.text
    return response.json()


def finish(store, model, tuner=lambda job: Scripted([(1.0, 10.0)])):
    while (model := store.get(f"/v1/models/{model['id']}"))["status"] in ("queued", "running"):
        job = next(layer["job"] for layer in model["layers"] if layer["job"] and layer["job"]["status"] == "queued")
        store.run(job, tuner(job))
    return model


def test_a_model_runs_its_distinct_workloads_in_turn_and_the_first_seeds_the_next(store):
    model = submit(store)
    assert (model["status"], [layer["count"] for layer in model["layers"]]) == ("queued", [3, 3])
    (first,) = [layer["job"] for layer in model["layers"] if layer["job"]]
    store.run(first, Scripted([(1.0, 10.0)]))
    assert store.get("/v1/models")["items"][0]["status"] == "running"

    model = finish(store, model)
    assert (model["status"], model["trials"], model["latency_us"]) == ("succeeded", 2, 60.0)
    (second,) = [layer["job"] for layer in model["layers"] if layer["job"]["id"] != first["id"]]
    assert [seed["workload"] for seed in second["seeds"]] == [first["workload"]]


def test_searches_that_were_cut_short_share_what_is_left_and_the_total_holds(store):
    layers = [{"workload": matmul(64), "count": 100}, {"workload": matmul(65)}]
    model = finish(
        store,
        submit(store, layers, budget={"max_trials": 200}),
        lambda job: Scripted([(1.0, 10.0)]) if job["workload"]["m"] == 65 else Spending([]),
    )
    assert [len(layer["job_ids"]) for layer in model["layers"]] == [2, 1]
    assert model["trials"] == 200

    larger = finish(store, submit(store, layers, budget={"max_trials": 400}), lambda job: Spending([]))
    assert [len(layer["job_ids"]) for layer in larger["layers"]] == [2, 1]  # the first of each is the stored answer
    assert larger["trials"] == 400
    assert larger["latency_us"] < model["latency_us"]


def test_an_equal_model_is_joined_while_open_and_then_answered_from_the_store(store):
    model = submit(store, budget={"max_trials": 20})
    assert submit(store, budget={"max_trials": 20})["id"] == model["id"]
    done = finish(store, model, lambda job: Spending([]))
    again = submit(store, budget={"max_trials": 20})
    assert (again["status"], again["trials"], again["latency_us"]) == ("succeeded", 0, done["latency_us"])


def test_a_layer_with_no_working_kernel_fails_the_model_after_the_rest_are_tuned(sqlite_store):
    model = finish(
        sqlite_store, submit(sqlite_store), lambda job: Scripted([(1.0, None if job["workload"]["m"] == 512 else 5.0)])
    )
    assert model["status"] == "failed"
    assert "1 of 2 workloads have no kernel; the first is matmul 512×64×64" in model["error"]
    assert [layer["latency_us"] for layer in model["layers"]] == [5.0, None]


def test_cancelling_a_model_ends_its_job_and_starts_no_other(store):
    model = store.client.post(f"/v1/models/{submit(store)['id']}/cancel").json()
    assert model["status"] == "cancelled"
    assert [job["status"] for job in store.get("/v1/jobs")["items"]] == ["cancelled"]


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"layers": []}, "layers"),
        ({"layers": [{"workload": matmul(), "count": 0}]}, "layers.0.count"),
        ({"layers": [{"workload": matmul()}, {"workload": matmul(strides=2)}]}, "layers.1.workload.strides"),
        ({"layers": [{"workload": matmul()}, {"workload": matmul(10**6, 10**6, 10**6)}]}, "layers.1.workload"),
        ({"layers": LAYERS, "device": "cuda"}, "device"),
        ({"layers": LAYERS, "name": "a\0b"}, "name"),
        ({"layers": LAYERS, "budget": {"max_seconds": 0}}, "budget.max_seconds"),
    ],
)
def test_a_bad_model_is_refused_by_field_and_leaves_nothing(sqlite_store, body, field):
    response = sqlite_store.client.post("/v1/models", json=body)
    assert (response.status_code, response.json()["errors"][0]["field"]) == (422, field)
    assert sqlite_store.get("/v1/models")["items"] == sqlite_store.get("/v1/jobs")["items"] == []


def test_an_unknown_model_is_not_found(sqlite_store):
    assert sqlite_store.client.get("/v1/models/nothing").status_code == 404


def test_the_statements_that_accept_a_model_do_not_grow_with_its_layers(store):
    def statements_in_transactions(layers):
        counts = Counter()

        def count(connection, *_):
            counts[connection.get_execution_options().get("reading", False)] += 1

        sa.event.listen(store.database.engine, "before_cursor_execute", count)
        model = submit(store, [{"workload": matmul(m)} for m in range(1, layers + 1)])
        sa.event.remove(store.database.engine, "before_cursor_execute", count)
        return counts[False], sum(layer["schedule_id"] is not None for layer in model["layers"])

    for m in range(2, 9):
        store.tune(matmul(m))
    (few, _), (many, answered) = statements_in_transactions(3), statements_in_transactions(200)
    assert (many, answered) == (few, 7)
