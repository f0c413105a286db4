"""Pinning a schedule, and looking one up by its id."""

from tests.fixtures import CPU, Store, matmul


def win(store, latency_us):
    return store.tune(matmul(), [(1.0, latency_us)], force=True)["best"]["schedule_id"]


def served(store, workload=None):
    return store.lookup(workload or matmul()).json()["schedule"]["id"]


def change(store, schedule_id, action, **options):
    return store.client.post(f"/v1/schedules/{schedule_id}/{action}", **options)


def test_a_pinned_schedule_is_served_everywhere_until_it_is_unpinned(store):
    first, second = win(store, 30.0), win(store, 20.0)

    pinned = change(store, first, "pin").json()
    third = win(store, 10.0)

    assert (pinned["pinned"], pinned["standing"]) == (True, "current")
    assert served(store) == served(store, matmul(m=128)) == store.submit(matmul())["best"]["schedule_id"] == first
    assert [each["id"] for each in store.get("/v1/schedules")["items"]] == [first]
    assert [each["id"] for each in store.get("/v1/schedules", dtype="fp32")["items"]] == [first]
    assert [each["id"] for each in store.get("/v1/schedules", standing="replaced")["items"]] == [third, second]
    model = store.client.post("/v1/models", json={"layers": [{"workload": matmul()}]}).json()
    assert model["layers"][0]["schedule_id"] == first
    change(store, second, "pin")
    change(store, first, "unpin")
    assert [each["id"] for each in store.get("/v1/schedules", pinned=True)["items"]] == [second] == [served(store)]
    change(store, second, "unpin")
    assert served(store) == third


def test_an_import_does_not_displace_a_pin_and_cannot_be_pinned_unbuilt(sqlite_store, sqlite_settings, tmp_path):
    other = Store(sqlite_settings.model_copy(update={"home": tmp_path / "other"}))
    other.add_worker(CPU)
    faster, own = win(other, 1.0), win(sqlite_store, 30.0)
    change(sqlite_store, own, "pin")

    sqlite_store.client.post("/v1/import", content=other.client.get("/v1/export").content).raise_for_status()

    assert change(sqlite_store, faster, "pin").status_code == 409
    assert served(sqlite_store) == own


def test_only_an_admin_pins(sqlite_store):
    schedule_id = win(sqlite_store, 30.0)
    submitter, admin = sqlite_store.new_token().headers, sqlite_store.new_token("admin").headers
    for path in (f"{root}/schedules/{schedule_id}/{action}" for root in ("/v1", "") for action in ("pin", "unpin")):
        assert sqlite_store.client.post(path, headers=submitter).status_code == 403
        assert sqlite_store.client.post(path, headers=admin).status_code == 200
    assert change(sqlite_store, "unknown", "pin", headers=admin).status_code == 404


def test_a_lookup_by_id_gives_that_schedule_for_its_own_workload_only(sqlite_store):
    first, _ = win(sqlite_store, 30.0), win(sqlite_store, 20.0)
    assert sqlite_store.lookup(matmul(dtype="fp32"), schedule=first).json()["schedule"]["id"] == first
    assert "is for matmul 64×64×64" in sqlite_store.lookup(matmul(m=1), schedule=first).json()["detail"]
    assert sqlite_store.lookup(matmul(), schedule="unknown").status_code == 404
