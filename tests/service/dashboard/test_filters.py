"""Filters and searches, which must mean on a page what they mean to the API."""

from history_db.tables import jobs
from tests.fixtures import matmul
from tests.service.dashboard.reading import table, text, visit


def test_a_search_matches_whole_sizes_in_any_spelling(store):
    conv = {"op": "conv2d", "height": 13, "width": 33, "in_channels": 4, "out_channels": 8}
    workloads = {
        "cube": matmul(dtype="float16"),
        "larger": matmul(164, 64, 640, dtype="bfloat16", epilogue=["bias", "relu"]),
        "pointwise": conv | {"kernel": 1},
        "window": conv | {"kernel": 3},
        "norm": {"op": "layer_norm", "rows": 16, "cols": 8},
    }
    names = {store.tune(workload)["label"]: name for name, workload in workloads.items()}
    for search, expected in {
        "matmul 64x64x64": "cube",
        "64 * 64 × 64": "cube",
        "conv2d 3x3": "window",
        "conv 13x33 4->8": "pointwise window",
        "FP16": "cube",
        "torch.bfloat16 bias+relu": "larger",
        "LayerNorm": "norm",
        "16": "norm",
        "(1 [2 \\3 np.": "",
    }.items():
        found = store.get("/v1/schedules", search=search)["items"]
        assert sorted(names[schedule["label"]] for schedule in found) == expected.split(), search


def test_the_pages_filter_as_the_api_does(sqlite_store):
    store = sqlite_store
    old = store.tune(matmul(k=8))
    with store.database.write() as connection:
        connection.execute(jobs.update().values(finished_at=jobs.c.finished_at - 7200))
    recent = store.tune(matmul())

    for device in ("auto", "CPU"):
        assert all(recent["label"] in visit(store, path, device=device) for path in ("/", "/jobs", "/schedules"))
        assert [len(table(store, path, device=device)) for path in ("/jobs.csv", "/schedules.csv")] == [2, 2]
    last_hour = visit(store, "/", last="hour")
    assert (recent["id"] in last_hour, old["id"] in last_hour) == (True, False)
    assert "No search matches these filters" in text(visit(store, "/", op="softmax"))
