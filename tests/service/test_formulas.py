"""Formulas in the form, in workload files and on pages."""

import html
import json

import pytest

from service.reader import read_workloads
from tests.service.dashboard.reading import part
from tuner.ops import parse_workload

POOL = {
    "op": "formula",
    "inputs": {"X": [4, 16], "np": [4]},
    "define": ["top[i,p] = max(X[i, 2 * p + j])", "y[i,p] = where(top[i,p] < np[i], 0, top[i,p])"],
    "outputs": ["y", "top"],
    "extents": {"j": 3, "p": 8},
    "fill": {"X": "-inf"},
}
TYPED = {name: json.dumps(value) for name, value in POOL.items() if isinstance(value, dict)}
TYPED |= {"op": "formula", "define": "\r\n".join(POOL["define"]), "outputs": "y, top", "history": "on"}


def post(store, fields):
    return store.client.post("/jobs/new", data=fields, follow_redirects=False)


def test_the_form_takes_a_formula_and_its_page_shows_it_as_text(sqlite_store):
    address = post(sqlite_store, TYPED).headers["location"]
    job = sqlite_store.submit(POOL)
    assert address == f"/jobs/{job['id']}" and job["workload"] == POOL | {"dtype": "float32"}
    assert html.escape(POOL["define"][1]) in sqlite_store.client.get(address).text
    again = sqlite_store.client.get("/jobs/new", params={"workload": json.dumps(POOL)}).text
    assert html.escape("\n".join(POOL["define"])) in again


def test_the_form_takes_a_formula_as_a_gates_activation(sqlite_store):
    fields = {"op": "gated_matmul", "m": "8", "n": "8", "k": "8", "activation": "x * sigmoid(1.702 * x)"}
    assert '<input id="activation"' in sqlite_store.client.get("/jobs/new").text
    assert (
        post(sqlite_store, fields | {"history": "on"}).headers["location"].endswith(sqlite_store.submit(fields)["id"])
    )


def test_a_fault_stands_beside_its_field(sqlite_store):
    answer = post(sqlite_store, TYPED | {"define": "top[i] = X[i,0]\ny[i] = <script>"})
    assert "line 2, column 8" in part(answer.text, "define-error") and "= <script>" not in answer.text
    assert "not valid JSON" in part(post(sqlite_store, TYPED | {"inputs": "{x: 3}"}).text, "inputs-error")
    assert "greater than" in part(post(sqlite_store, TYPED | {"inputs": '{"X": [0]}'}).text, "inputs-error")


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        (json.dumps(POOL, indent=1), POOL),
        (
            'op,inputs,define\nformula,"{""A"": [4, 6]}","s[i] = sum(A[i,j]); y[i] = s[i] // 2"\n',
            {"op": "formula", "inputs": {"A": [4, 6]}, "define": ["s[i] = sum(A[i,j])", "y[i] = s[i] // 2"]},
        ),
        (
            'm,n,k,epilogue\n8,8,8,"Bias, where(x > 0, x, 0.1 * x), residual"\n',
            {"op": "matmul", "m": 8, "n": 8, "k": 8, "epilogue": ["bias", "where(x > 0, x, 0.1 * x)", "residual"]},
        ),
    ],
)
def test_files_hold_formulas(text, fields, tmp_path):
    (path := tmp_path / "workloads.txt").write_text(text)
    assert read_workloads(str(path)) == [parse_workload(fields)]
