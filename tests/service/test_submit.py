from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fixtures import CPU, GPU, OTHER_GPU, Scripted, Store, matmul


def post(store, workload, headers=None, **fields):
    return store.client.post("/v1/jobs", json={"workload": workload, **fields}, headers=headers)


def test_requests_that_are_equal_after_defaults_join_even_when_they_race(store):
    spelt_out = {"device": CPU.id, "strategy": "xgboost", "budget": {"max_trials": 512, "max_seconds": 120}}
    requests = [(matmul(), {}), (matmul(batch=1, dtype="FP32"), spelt_out)] * 4
    with ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(lambda request: store.submit(request[0], **request[1])["id"], requests))
    assert len(ids) == 1
    assert store.submit(matmul(), strategy="genetic")["id"] not in ids


def test_a_repeat_succeeds_at_once_only_within_a_past_budget(store):
    first = store.tune(matmul(), budget={"max_trials": 100, "max_seconds": 50})

    repeat = store.submit(matmul(), strategy="genetic", budget={"max_trials": 100, "max_seconds": 20})

    assert (repeat["status"], repeat["trials"], repeat["best"]) == ("succeeded", 0, first["best"])
    assert repeat["repeat_of"] == first["id"]
    within = {"max_trials": 10, "max_seconds": 10}
    for fields in (
        {"budget": {"max_trials": 101, "max_seconds": 50}},
        {"budget": {"max_trials": 100, "max_seconds": 51}},
        {"budget": within, "force": True},
        {"budget": within, "history": False},
    ):
        assert store.submit(matmul(), **fields)["status"] == "queued"


def test_a_failed_job_names_its_failures_and_answers_no_repeat(store):
    job = store.tune(matmul(), [(1, None), (2, None)])
    assert (job["status"], job["best"], job["trials"]) == ("failed", None, 2)
    assert "2 wrong" in job["error"]
    assert store.lookup(matmul()).status_code == 404
    assert store.submit(matmul())["status"] == "queued"


def test_an_idempotency_key_gives_the_same_job_even_after_it_has_ended(store):
    key = {"Idempotency-Key": "order 7"}
    job = store.run(post(store, matmul(), key, force=True).json(), Scripted([(1, 10.0)]))
    assert post(store, matmul(), key, force=True).json() == job
    reused = post(store, matmul(k=8), key)
    assert (reused.status_code, reused.json()["errors"][0]["field"]) == (422, "Idempotency-Key")


def test_a_full_queue_refuses_new_work_but_not_joins_or_repeats(settings):
    store = Store(settings.model_copy(update={"max_queued_jobs": 2}))
    store.add_worker()
    store.tune(matmul(k=1))
    first, _ = store.submit(matmul(k=2)), store.submit(matmul(k=3))

    refused = post(store, matmul(k=4))

    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "5")
    assert len(store.get("/v1/jobs")["items"]) == 3
    assert store.submit(matmul(k=2))["id"] == first["id"]
    assert store.submit(matmul(k=1))["status"] == "succeeded"
    store.client.post(f"/v1/jobs/{first['id']}/cancel")
    assert store.submit(matmul(k=4))["status"] == "queued"
    store.database.close()


def test_auto_prefers_a_gpu_and_lists_the_models_when_there_are_several(store):
    assert "no worker has ever offered a GPU" in post(store, matmul(), device="cuda").json()["detail"]
    store.add_worker(GPU)
    assert store.submit(matmul())["device"] == GPU.id
    store.add_worker(OTHER_GPU)
    refused = post(store, matmul())
    assert refused.status_code == 422
    assert GPU.id in refused.json()["detail"] and OTHER_GPU.id in refused.json()["detail"]
    assert store.submit(matmul(), device="cpu")["device"] == CPU.id


def test_a_workload_that_does_not_fit_is_refused_with_both_sizes(sqlite_store):
    refused = post(sqlite_store, matmul(10**6, 10**6, 10**6))
    assert refused.status_code == 422
    assert "12,000,000,000,000" in refused.json()["detail"] and f"{CPU.memory_bytes:,}" in refused.json()["detail"]


def test_a_control_waits_for_its_job_and_is_cancelled_with_it(store):
    job = store.submit(matmul(), compare=True)
    assert store.client.post(f"/v1/jobs/{job['id']}/cancel").json()["status"] == "cancelled"
    assert store.get(f"/v1/jobs/{job['control_id']}")["status"] == "cancelled"


@pytest.mark.parametrize("path", ["/v1/jobs", "/v1/schedules", "/v1/workers", "/v1/devices", "trials"])
def test_paging_gives_every_item_once(sqlite_store, path):
    store = sqlite_store
    store.add_worker(GPU), store.add_worker(OTHER_GPU)
    for k in (1, 2, 3):
        job = store.tune(matmul(k=k), [(1, 3.0), (2, 2.0), (3, 1.0)], device="cpu")
    path = f"/v1/jobs/{job['id']}/trials" if path == "trials" else path
    first = store.get(path, limit=2)
    second = store.get(path, limit=2, cursor=first["next"])
    assert (len(first["items"]), len(second["items"]), second["next"]) == (2, 1, None)
    assert first["items"] + second["items"] == store.get(path)["items"]


def test_lists_filter(store):
    store.tune(matmul(k=100))
    store.tune({"op": "softmax", "rows": 8, "cols": 8}, strategy="genetic")
    store.submit(matmul())

    def count(path, **filters):
        return len(store.get(path, **filters)["items"])

    assert [count("/v1/jobs", **f) for f in ({"status": "queued"}, {"op": "matmul"}, {"strategy": "genetic"})] == [
        1,
        2,
        1,
    ]
    assert [count("/v1/jobs", device=device.id) for device in (CPU, GPU)] == [3, 0]
    assert [count("/v1/schedules", search=words) for words in ("64x100 MATMUL", "%", "float32")] == [1, 0, 2]
    assert [count("/v1/workers", status=status) for status in ("starting", "lost")] == [1, 0]


def test_a_device_filter_takes_a_kind_or_auto_as_well_as_an_id(store):
    store.add_worker(GPU)
    for k, device in enumerate(("cpu", "cpu", "cuda"), 1):
        store.tune(matmul(k=k), device=device)
    choices = ("cpu", CPU.id.upper(), "cuda", "auto", OTHER_GPU.id)
    for path, counts in (("jobs", [2, 2, 1, 1, 0]), ("schedules", [2, 2, 1, 1, 0]), ("workers", [1, 1, 1, 1, 0])):
        assert [len(store.get(f"/v1/{path}", device=choice)["items"]) for choice in choices] == counts
    assert [store.get("/v1/savings", device=choice)["searches"] for choice in choices] == [2, 2, 1, 1, 0]
