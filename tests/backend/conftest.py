"""All tests of the backend share one local store, and one cache of Inductor's, since both take seconds to fill."""

import sys

import pytest


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(autouse=True)
def fresh_compiler(home, monkeypatch):
    monkeypatch.setenv("WARMTUNE_HOME", str(home))
    for name in ("WARMTUNE_SERVER", "WARMTUNE_DATABASE_URL"):
        monkeypatch.delenv(name, raising=False)
    torch = sys.modules["torch"]
    torch.compiler.reset()
    torch.manual_seed(0)
