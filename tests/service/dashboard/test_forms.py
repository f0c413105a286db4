"""What a browser may send, and what may be downloaded."""

import csv
import io

from service.http.auth import COOKIE
from tests.fixtures import matmul
from tests.service.dashboard.reading import MARKUP, element, new_token, part, populate, table, visit

MATMUL = {"op": "matmul", "m": "8", "n": "8", "k": "8", "history": "on"}
CONV = {"op": "conv2d", "height": "9", "width": "9", "in_channels": "4", "out_channels": "4", "kernel": "3"}


def post(store, path, fields=None, **headers):
    return store.client.post(path, data=fields, headers=headers, follow_redirects=False)


def test_the_form_submits_what_the_api_would(sqlite_store):
    typed = {"kernel": "3x5", "padding": "1, 2", "epilogue": "bias+relu", "constant_weights": "on", "stride": ""}
    search = {"history": "on", "strategy": "genetic", "max_trials": " 9 ", "m": "left from another operator"}
    spelled = {"kernel": [3, 5], "padding": [1, 2], "epilogue": ["bias", "relu"], "constant_weights": True}

    answer = post(sqlite_store, "/jobs/new", CONV | typed | search)
    joined = sqlite_store.submit(CONV | spelled, strategy="genetic", budget={"max_trials": 9})

    assert (answer.status_code, answer.headers["location"]) == (303, f"/jobs/{joined['id']}")


def test_each_error_stands_beside_its_field_and_what_was_typed_is_kept(sqlite_store):
    for fields, name, message in [
        (MATMUL | {"m": "0"}, "m", "greater than or equal to 1"),
        (MATMUL | {"n": MARKUP}, "n", "valid integer"),
        (MATMUL | {"k": ""}, "k", "required"),
        (MATMUL | {"epilogue": "tanh"}, "epilogue", "'relu'"),
        (MATMUL | {"max_seconds": "nan"}, "max_seconds", "finite"),
        (MATMUL | {"device": "cuda"}, "device", "no worker has ever offered a GPU"),
        (MATMUL | {"history": "", "compare": "on"}, "compare", "itself a control"),
        (MATMUL | dict.fromkeys("mnk", "1000000"), "workload", "its tensors need"),
        (CONV | {"kernel": "11"}, "kernel", "the filter spans 11"),
        (CONV | {"stride": "1x2x3"}, "stride", "not 3 numbers"),
        ({"op": "json", "workload": '{"op": "softmax", "rows": 1, "colz": 1}'}, "workload", "colz: unknown field"),
        ({"op": "json", "workload": '{"op": "softmax", "\\ud800": 1}'}, "workload", ""),
        ({"op": "json", "workload": "[" * 100_000}, "workload", "not valid JSON"),
        ({}, "op", "should be one of"),
    ]:
        answer = post(sqlite_store, "/jobs/new", fields)
        assert answer.status_code == 422, name
        assert message in part(answer.text, f"{name}-error")
        assert 'id="injected"' not in answer.text
    assert 'value="0"' in element(post(sqlite_store, "/jobs/new", MATMUL | {"m": "0"}).text + "</input>", 'id="m"')
    assert sqlite_store.get("/v1/jobs")["items"] == []


def test_a_bad_address_gets_a_page_that_names_the_cause(store):
    for path, status, cause in [
        ("/jobs/nothing", 404, "no job"),
        ("/jobs/%00/trials.csv", 404, "no job"),
        ("/schedules/%3Cb%3E", 404, "no schedule &#39;&lt;b&gt;&#39;"),
        ("/models/nothing", 404, "no model"),
        ("/jobs?cursor=x", 422, "Cursor"),
        ("/schedules?search=%00", 422, "Search"),
        ("/?op=fft", 422, "Op"),
        ("/jobs/new?workload=3", 422, "JSON object"),
    ]:
        answer = store.client.get(path)
        assert (answer.status_code, answer.headers["content-type"]) == (status, "text/html; charset=utf-8"), path
        assert cause in answer.text
    assert store.client.get("/static/..%2Fassets.py").status_code == 404


def test_no_form_can_be_posted_from_another_site(sqlite_store):
    paths = populate(sqlite_store)
    waiting = sqlite_store.submit(matmul(k=7))
    secret = new_token(sqlite_store, "admin").token
    sqlite_store.client.cookies.set(COOKIE, secret)
    before = sqlite_store.get("/v1/jobs")

    for path in ("/jobs/new", f"/jobs/{waiting['id']}/cancel", f"{paths['model']}/cancel", "/signin", "/signout"):
        for foreign in ({"origin": "https://elsewhere.test"}, {"origin": "null"}, {"sec-fetch-site": "cross-site"}):
            assert post(sqlite_store, path, MATMUL | {"token": secret}, **foreign).status_code == 403
    assert sqlite_store.get("/v1/jobs") == before
    assert post(sqlite_store, f"{paths['model']}/cancel", origin="http://localhost").status_code == 303
    assert part(visit(sqlite_store, paths["model"]), "status") == "cancelled"


def test_signing_in_leads_only_to_our_own_pages_and_a_read_token_cannot_submit(sqlite_store):
    secret = new_token(sqlite_store, "read").token
    assert post(sqlite_store, "/signin", {"token": "wt_wrong"}).status_code == 401
    assert sqlite_store.client.get("/jobs.csv").status_code == 401

    for wanted in ("https://elsewhere.test", "//elsewhere.test", "/\\elsewhere.test", "/\t/elsewhere.test"):
        assert post(sqlite_store, "/signin", {"token": secret, "next": wanted}).headers["location"] == "/"
    assert post(sqlite_store, "/signin", {"token": secret, "next": "/?last=day"}).headers["location"] == "/?last=day"
    answer = post(sqlite_store, "/signin", {"token": secret, "next": "/jobs?op=matmul"})

    assert answer.headers["location"] == "/jobs?op=matmul"
    assert {"HttpOnly", "SameSite=lax"} <= set(answer.headers["set-cookie"].split("; "))
    assert "New job" not in visit(sqlite_store, "/jobs")
    assert post(sqlite_store, "/jobs/new", MATMUL).status_code == 403
    post(sqlite_store, "/signout")
    assert sqlite_store.client.get("/jobs.csv").status_code == 401


def test_downloads_hold_the_apis_figures_and_no_formula(sqlite_store):
    paths = populate(sqlite_store)
    sqlite_store.tune(matmul(), [(14.0, 100.0)], force=True)
    name = '-2+3;@SUM(A1); +1;"=4'
    model = sqlite_store.client.post("/v1/models", json={"name": name, "layers": [{"workload": matmul()}]}).json()

    assert table(sqlite_store, f"{paths['job']}/trials.csv")[2]["message"] == f"'{MARKUP}"
    assert table(sqlite_store, f"{paths['model']}/layers.csv")[0]["model"] == f"'{MARKUP}"
    layers = visit(sqlite_store, f"/models/{model['id']}/layers.csv")
    for delimiter in ",;":
        cells = [cell for row in csv.reader(io.StringIO(layers), delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if cell.lstrip(' "').startswith(tuple("=+-@"))]
    assert table(sqlite_store, "/jobs.csv")[1]["measured_saved_s"] == "-4.0"  # a number stays one
    listed = [(row["id"], float(row["latency_us"])) for row in table(sqlite_store, "/schedules.csv", standing="any")]
    assert listed == [(s["id"], s["latency_us"]) for s in sqlite_store.get("/v1/schedules", standing="any")["items"]]


def test_a_download_holds_every_page(sqlite_store):
    job = sqlite_store.tune(matmul(), [(number, 5.0) for number in range(1, 2102)])
    assert [int(row["number"]) for row in table(sqlite_store, f"/jobs/{job['id']}/trials.csv")] == list(range(1, 2102))
