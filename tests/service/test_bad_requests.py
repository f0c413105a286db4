import json
import re
from pathlib import Path

import pytest

from service.http.api import errors
from service.problems import invalid
from service.settings import Settings
from tests.fixtures import Store, matmul

CONV = {"op": "conv2d", "height": 8, "width": 8, "in_channels": 4, "out_channels": 4, "kernel": 3}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    store = Store(Settings(home=tmp_path_factory.mktemp("home"), database_url=None))
    store.add_worker()
    return store.client


@pytest.mark.parametrize(
    ("body", "field", "cause"),
    [
        ({}, "workload", "required"),
        ({"workload": CONV | {"strides": 2}}, "workload.strides", "unknown field"),
        ({"workload": CONV | {"groups": 3}}, "workload.groups", "does not divide"),
        ({"workload": CONV | {"kernel": 9}}, "workload.kernel", "spans 9"),
        ({"workload": CONV | {"padding": "same"}}, "workload.padding", "integer"),
        ({"workload": matmul(epilogue="bias")}, "workload.epilogue", "a list"),
        ({"workload": matmul(), "device": "cuda:0"}, "device", "auto, cuda, cpu, or an id"),
        ({"workload": matmul(m=0)}, "workload.m", "greater than or equal to 1"),
        ({"workload": matmul(m=2**31)}, "workload.m", "2147483647"),
        ({"workload": matmul(dtype="float64")}, "workload.dtype", "float16"),
        ({"workload": {"op": "fft"}}, "workload.op", "matmul"),
        ({"workload": {"op": ["matmul"]}}, "workload.op", "matmul"),
        ({"workload": {"m": 1}}, "workload.op", "matmul"),
        ({"workload": "matmul"}, "workload", "JSON object"),
        ({"workload": matmul(), "device": "tpu"}, "device", "no worker has ever offered"),
        ({"workload": matmul(), "strategy": "random"}, "strategy", "genetic"),
        ({"workload": matmul(), "budget": {"max_trials": 10**7}}, "budget.max_trials", "1000000"),
        ({"workload": matmul(), "budget": {"max_trials": True}}, "budget.max_trials", "number"),
        ({"workload": matmul(), "budget": {"max_seconds": float("nan")}}, "budget.max_seconds", "finite"),
        ({"workload": matmul(), "budget": {"trials": 5}}, "budget.trials", "unknown field"),
        ({"workload": matmul(), "history": False, "compare": True}, "compare", "itself a control"),
        ({"workload": matmul(), "source": "import os"}, "source", "unknown field"),
    ],
)
def test_a_bad_request_gets_a_problem_that_names_the_field_and_the_cause(client, body, field, cause):
    response = client.post("/v1/jobs", content=json.dumps(body))
    assert (response.status_code, response.headers["Content-Type"]) == (422, "application/problem+json")
    problem = response.json()
    assert [error["field"] for error in problem["errors"]] == [field]
    assert problem["detail"].startswith(f"{field}: ") and cause in problem["detail"]


@pytest.mark.parametrize(
    ("content", "status", "cause"),
    [
        (b"", 422, "body"),
        (b'{"workload": ', 422, "not valid JSON"),
        (b"\xff\xfe\xfd", 422, "not valid JSON"),
        (b'{"seed": ' + b"9" * 5000 + b"}", 422, "not valid JSON"),
        (b'{"workload": {"op": "matmul", "\\ud800": 1}}', 422, "workload"),
        (b"[" * 100_000, 422, "nested more than 32"),
        (b"[]," * 100_000, 422, "limit of 50,000 lists and objects"),
        (b" " * (2**20 + 1), 413, "1 MiB"),
        (iter([b" " * 2**19] * 3), 413, "1 MiB"),
    ],
    ids=[
        "empty",
        "cut short",
        "not text",
        "long number",
        "surrogate",
        "deep",
        "many lists",
        "large",
        "large in chunks",
    ],
)
def test_a_body_that_cannot_be_read_is_refused_with_the_cause(client, content, status, cause):
    response = client.post("/v1/jobs", content=content)
    assert (response.status_code, cause in response.json()["detail"]) == (status, True)


def test_a_body_is_json_whatever_curl_calls_it(client):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert client.post("/v1/jobs", content=json.dumps({"workload": matmul()}), headers=form).status_code == 202


@pytest.mark.parametrize("path", ["jobs/nope", "jobs/%00/trials", "jobs/x/events", "schedules/x/library", "nothing"])
def test_what_is_not_there_is_a_404_problem(client, path):
    response = client.get(f"/v1/{path}")
    assert (response.status_code, response.json()["status"]) == (404, 404)


def test_a_missing_route_is_named(client):
    assert client.get("/v1/v1/jobs").json()["detail"] == "there is no route GET '/v1/v1/jobs'"


def test_a_probe_may_ask_for_health_with_head(client):
    assert client.head("/healthz").status_code == 200


def test_every_route_refuses_a_query_parameter_that_it_does_not_have(client):
    paths = client.app.openapi()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if path.startswith("/v1/")]
    assert ("post", "/v1/import") in routes
    for method, path in routes:
        response = client.request(method, path, params={"staus": "failed"})
        assert (response.status_code, [error["field"] for error in response.json()["errors"]]) == (422, ["staus"]), path
    assert client.get("/healthz?probe=1").status_code == 200


@pytest.mark.parametrize(
    ("path", "detail"),
    [
        ("workers?state=lost&limit=1", "state: unknown parameter; this route takes cursor, device, limit, status"),
        ("export?device=cpu", "device: unknown parameter; this route takes none"),
        ("jobs?status=queued&status=running", "status: given more than once"),
    ],
)
def test_a_filter_is_never_dropped_in_silence(client, path, detail):
    response = client.get(f"/v1/{path}")
    assert (response.status_code, response.json()["detail"]) == (422, detail)


def test_the_api_page_loads_only_this_service_s_files(client):
    links = re.findall(r'(?:src|href)="(?!data:)(.*?)"', client.get("/docs").text)
    assert [client.get(link).status_code for link in links if link.startswith("/")] == [200] * len(links) == [200] * 2


MANY_FIELDS = dict.fromkeys(map(str, range(80_000)), 0)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("schedules/lookup", {"workload": matmul(epilogue=[0] * 300_000)}, "workload: .* limit of 2,000 values"),
        ("jobs", {"workload": matmul() | MANY_FIELDS}, "workload: .* limit of 2,000 values"),
        ("jobs", {"workload": matmul(), "budget": MANY_FIELDS}, "budget: .* limit of 100 fields"),
        ("tokens", MANY_FIELDS, "limit of 100 fields"),
        ("models", {"layers": [{}] * 40_000}, "layers"),
        ("models", {"layers": [{"workload": matmul(epilogue=[0] * 300)}] * 1000}, r"layers\.0\.workload\.epilogue"),
    ],
    ids=["a list", "a workload's fields", "a part's fields", "a body's fields", "layers", "lists in layers"],
)
def test_a_large_bad_body_makes_few_errors(client, monkeypatch, path, body, cause):
    counts = []
    monkeypatch.setattr(errors, "invalid", lambda found: counts.append(len(found)) or invalid(found))
    response = client.post(f"/v1/{path}", json=body)
    assert response.status_code == 422 and re.search(cause, response.json()["detail"])
    assert counts[0] <= 301


def job_line(**fields):
    lines = map(json.loads, Path(__file__).with_name("history-v1.jsonl").read_text().splitlines())
    return json.dumps(next(line for line in lines if line.get("type") == "job") | fields, separators=(",", ":"))


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (lambda: job_line(curve=[[]] * 200_000), r"line 2: job\.curve\.0\.0: [^;]*; job\.curve\.0\.1: [^;]*$"),
        (lambda: job_line(curve=[[]] * 300_000), "line 2: .* limit of 500,000 values"),
        (lambda: job_line(phases_s=MANY_FIELDS), "line 2: .* limit of 10,000 fields"),
        (lambda: json.dumps({"type": "workload", "number": 1, "workload": matmul(epilogue=[0] * 9999)}), "2,000"),
        (lambda: "\n# a comment\n" * 100_000, "blank lines and comments in a row are over the limit of 1 MiB"),
    ],
    ids=["a bad curve", "values", "fields", "a workload", "blank lines"],
)
def test_a_large_bad_record_in_an_import_is_refused_early(client, lines, cause):
    response = client.post("/v1/import", content='{"format":"warmtune-history","version":1}\n' + lines())
    assert response.status_code in (413, 422) and re.search(cause, response.json()["detail"])
