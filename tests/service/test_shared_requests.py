"""Equal requests from several tokens share one job or model, and each token can withdraw its own."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.harness.processes import wait_for
from tests.fixtures import Scripted, matmul

JOB = {"workload": matmul()}
MODEL = {"layers": [{"workload": matmul()}, {"workload": matmul(k=128)}]}


class Caller:
    def __init__(self, store, scope="submit", quota=1000):
        self.client, self.headers = store.client, store.new_token(scope, quota).headers

    def post(self, path, body=None):
        return self.client.post(f"/v1/{path}", json=body, headers=self.headers).json()

    def get(self, path):
        return self.client.get(f"/v1/{path}", headers=self.headers).json()


@pytest.fixture
def callers(store):
    store.client.headers.update(store.new_token("read").headers)
    return Caller(store, quota=2), Caller(store)


@pytest.mark.parametrize("leaver", [0, 1], ids=["the first", "the joiner"])
def test_one_token_withdraws_and_the_search_goes_on_for_the_other(store, callers, leaver):
    first, joined = (caller.post("jobs", JOB) for caller in callers)
    assert (joined["id"], first["requesters"], joined["requesters"]) == (first["id"], 1, 2)
    leaves, stays, path = callers[leaver], callers[1 - leaver], f"jobs/{first['id']}"

    def withdraw():
        assert [leaves.post(f"{path}/cancel")["status"] for _ in range(2)] == ["cancelled"] * 2
        seen = stays.get(path)
        assert (seen["status"], seen["cancelling"], seen["requesters"]) == ("running", False, 1)

    assert store.run(first, Scripted([(1, 10.0)], during=withdraw))["status"] == "succeeded"
    assert [caller.post(f"{path}/cancel")["status"] for caller in (leaves, stays)] == ["cancelled", "succeeded"]


@pytest.mark.parametrize(("kind", "body"), [("jobs", JOB | {"compare": True}), ("models", MODEL)])
def test_the_work_stops_when_the_last_token_withdraws(store, callers, kind, body):
    a, b = callers
    (path,) = {f"{kind}/{caller.post(kind, body)['id']}" for caller in callers}
    assert Caller(store).post(f"{path}/cancel")["status"] == 403

    assert (a.post(f"{path}/cancel")["status"], b.get(path)["status"]) == ("cancelled", "queued")
    assert a.post(kind, body)["status"] == "queued"  # it has joined again
    a.post(f"{path}/cancel")
    assert {job["status"] for job in store.get("/v1/jobs")["items"]} == {"queued"}
    own = [a.post("jobs", {"workload": matmul(k=k)}) for k in (1, 2)]
    assert [a.post(f"jobs/{job['id']}/cancel")["status"] for job in own] == ["cancelled"] * 2  # its quota was free

    b.post(f"{path}/cancel")
    assert {job["status"] for job in store.get("/v1/jobs")["items"]} == {"cancelled"}


def test_an_admin_first_withdraws_its_own_request_and_can_then_cancel_for_all(store, callers):
    admin, user = Caller(store, "admin"), callers[0]
    (path,) = {f"jobs/{caller.post('jobs', JOB)['id']}" for caller in (user, admin)}
    assert [admin.post(f"{path}/cancel") and user.get(path)["status"] for _ in range(2)] == ["queued", "cancelled"]


def test_withdrawing_ends_the_token_s_own_stream(store, callers):
    (path,) = {f"jobs/{caller.post('jobs', JOB)['id']}" for caller in callers}
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(store.client.get, f"/v1/{path}/events", headers=callers[0].headers)
        wait_for(lambda: store.client.app.state.job_watcher._updates)
        callers[0].post(f"{path}/cancel")
        last = stream.result(10).text.strip().split("\n\n")[-1]
    assert last.startswith("event: done") and '"status":"cancelled"' in last
