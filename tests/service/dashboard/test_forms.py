"""What a browser may send, and what may be downloaded."""

import csv
import io
import json

import pytest

from service.http.auth import COOKIE
from service.http.dashboard import form
from service.reader import read_workloads
from tests.fixtures import matmul
from tests.service.dashboard.reading import MARKUP, element, new_token, part, populate, table, visit
from tuner.ops import OPERATORS, parse_workload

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
        (MATMUL | {"n": MARKUP}, "n", "whole number"),
        (MATMUL | {"n": "1.000"}, "n", "thousands or decimals"),
        (MATMUL | {"max_trials": "1.000"}, "max_trials", "thousands or decimals"),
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


def test_the_form_reads_what_a_workload_file_may_hold(sqlite_store):
    job = sqlite_store.submit(CONV | {"epilogue": ["bias", "relu"], "in_channels": 1024, "dtype": "half"})
    typed = CONV | {"kernel": "3*3", "epilogue": "bias+relu", "in_channels": "1,024", "dtype": "torch.float16"}
    for fields in (typed, {"op": "json", "workload": json.dumps(typed | {"kernel": "3x3"}) + " // pasted"}):
        assert post(sqlite_store, "/jobs/new", fields | {"history": "on"}).headers["location"] == f"/jobs/{job['id']}"


def test_submitting_one_form_twice_gives_one_job(sqlite_store):
    sqlite_store.tune(matmul(8, 8, 8))

    def job_from(form_id, **edits):
        return post(sqlite_store, "/jobs/new", MATMUL | edits | {"form_id": form_id}).headers["location"]

    assert job_from("one") == job_from("one")
    assert len({job_from("one"), job_from("one", seed="1"), job_from("another")}) == 3


def test_every_download_is_a_workload_file(sqlite_store, tmp_path):
    paths = populate(sqlite_store)
    for path, listed in [
        ("/schedules.csv", sqlite_store.get("/v1/schedules")["items"]),
        ("/jobs.csv", sqlite_store.get("/v1/jobs")["items"]),
        (f"{paths['model']}/layers.csv", sqlite_store.get(f"/v1{paths['model']}")["layers"]),
    ]:
        (tmp_path / "file.csv").write_bytes(sqlite_store.client.get(path).content)
        assert read_workloads(str(tmp_path / "file.csv")) == [parse_workload(item["workload"]) for item in listed]


def test_a_browser_gets_pages_where_a_program_gets_json(sqlite_store):
    html = {"accept": "text/html"}
    assert "There is no page at &#39;/jbos&#39;" in sqlite_store.client.get("/jbos", headers=html).text
    assert sqlite_store.client.get("/v1/jbos", headers=html).json()["status"] == 404

    sqlite_store.client.cookies.set(COOKIE, new_token(sqlite_store, "read").token)
    refused = post(sqlite_store, "/jobs/new", MATMUL, **html)
    assert refused.status_code == 403 and "<p>This needs a token with the submit scope" in refused.text

    sqlite_store.client.cookies.set(COOKIE, "wt_revoked")
    assert post(sqlite_store, "/signout", **html).headers["location"] == "/signin"
    assert post(sqlite_store, "/jobs/abc/cancel", **html).headers["location"] == "/signin?next=/jobs/abc"
    assert post(sqlite_store, "/jobs/new", {"m": "1" * 5000}, **html).headers["location"] == "/signin?next=/jobs/new"
    asked = sqlite_store.client.get("/jobs?op=matmul&status=queued", headers=html)
    assert 'name="next" value="/jobs?op=matmul&amp;status=queued"' in asked.text


def test_with_tokens_the_snippets_say_what_to_set(sqlite_store):
    path = f"/schedules/{sqlite_store.tune(matmul())['best']['schedule_id']}"
    assert "WARMTUNE_TOKEN" not in visit(sqlite_store, path)
    sqlite_store.client.cookies.set(COOKIE, new_token(sqlite_store, "read").token)
    assert all(
        "WARMTUNE_TOKEN to your token" in part(visit(sqlite_store, path), id) for id in ("with-client", "with-tvm")
    )


@pytest.mark.parametrize("op", OPERATORS)
def test_the_empty_form_is_valid_whichever_operator_is_chosen_and_sets_no_option(op):
    workload = form._request(form._examples() | {"op": op}).workload
    assert (workload.op, workload.dtype) == (op, "float32")
