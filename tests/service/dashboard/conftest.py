"""A real browser that fails a test on any console error or outside request, and a server on a scripted store."""

import os

import pytest

from tests.client.served import Served

PATIENCE_MS = 180_000


@pytest.fixture(scope="module")
def browser():
    try:
        from benchmarks.service.screenshot import chromium, find_chromium
    except ImportError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{error.name} is not installed")
    if find_chromium() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    with chromium() as launched:
        yield launched


@pytest.fixture
def complaints():
    """What the browser complained of. A test removes those that it expects."""
    found = []
    yield found
    assert found == []


@pytest.fixture
def page(browser, complaints):
    def check_address(request):
        if not request.url.startswith(("http://127.0.0.1:", "data:")):
            complaints.append(f"asked for {request.url}")

    context = browser.new_context()
    context.set_default_timeout(PATIENCE_MS)
    context.on("request", check_address)
    context.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    context.on("weberror", lambda error: complaints.append(str(error.error)))
    yield context.new_page()
    context.close()


@pytest.fixture
def site(sqlite_store):
    """Ask for it before `page`, so that it outlives the page."""
    with Served(sqlite_store) as served:
        yield served
