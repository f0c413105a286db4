"""Serving under a path prefix."""

import html
import re
from dataclasses import replace

import pytest
from fastapi.testclient import TestClient

from service.http.app import create_app
from tests.fixtures import matmul
from tests.service.dashboard.reading import new_token, populate

PREFIX = "/team/warmtune"


@pytest.fixture(params=["setting", "header", "server"])
def client(request, sqlite_store):
    service = sqlite_store.service
    if request.param == "setting":
        service = replace(service, settings=service.settings.model_copy(update={"path_prefix": f"{PREFIX}/"}))
    options = {"header": {"headers": {"X-Forwarded-Prefix": PREFIX}}, "server": {"root_path": PREFIX}}
    return TestClient(create_app(service), "http://localhost", follow_redirects=False, **options.get(request.param, {}))


def test_every_link_keeps_the_prefix_whether_or_not_the_proxy_removes_it(sqlite_store, client):
    links = set()
    for path in (*populate(sqlite_store).values(), "/docs"):
        page = client.get(path)
        assert page.status_code == client.get(PREFIX + path).status_code == 200
        links |= set(re.findall(r"""(?:href=|src=|action=|data-plotly=|url: )["'](?!data:|#)(.*?)["']""", page.text))
    assert len(links) > 20 and [link for link in links if not link.startswith(f"{PREFIX}/")] == []
    assert client.get("/openapi.json").json()["servers"] == [{"url": PREFIX}]
    assert client.post("/v1/jobs", json={"workload": matmul(), "device": "cpu"}).headers["location"].startswith(PREFIX)
    assert {client.get(html.unescape(link)).status_code for link in links if "plotly" not in link} <= {200, 405}


def test_permissions_and_sign_in_hold_under_the_prefix(sqlite_store, client):
    secret = new_token(sqlite_store, "submit").token
    for start in ("", PREFIX):
        assert client.get(f"{start}/healthz").status_code == 200
        assert client.get(f"{start}/v1/tokens", headers={"Authorization": f"Bearer {secret}"}).status_code == 403
        assert (
            client.get(f"{start}/jobs", headers={"Accept": "text/html"}).headers["location"]
            == f"{PREFIX}/signin?next=/jobs"
        )
    signed_in = client.post("/signin", data={"token": secret, "next": "/jobs"})
    assert signed_in.headers["location"] == f"{PREFIX}/jobs" and f"Path={PREFIX};" in signed_in.headers["set-cookie"]


def test_a_forwarded_prefix_cannot_lead_to_another_site(sqlite_store):
    assert "elsewhere" not in sqlite_store.client.get("/jobs", headers={"X-Forwarded-Prefix": "//elsewhere.test"}).text
