"""`warmtune.tune`: through a service, on the local store, and with neither."""

import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import warmtune
from benchmarks.harness.processes import ROOT, environment, wait_for
from tests.client.served import Served
from tests.studies.test_routes import BEST, FIELDS, SPACE, latency_us


class Timer:
    def __init__(self, after=lambda count: None):
        self.seen, self.after = [], after

    def __call__(self, config):
        self.after(len(self.seen))
        self.seen.append(config)
        return None if config["tile"] == 8 else latency_us(config)


@pytest.fixture
def served(sqlite_store):
    with Served(sqlite_store) as served:
        yield served


@pytest.fixture
def client(served, tmp_path):
    with warmtune.Client(served.url, cache=tmp_path / "cache", patience_s=0) as client:
        yield client


def test_an_interrupted_study_goes_on_and_a_repeat_times_nothing(client, sqlite_store):
    first, second, third = Timer(lambda count: 1 / (5 - count)), Timer(), Timer()
    with pytest.raises(ZeroDivisionError):
        warmtune.tune(first, **FIELDS, space=SPACE, client=client)
    for timer in (second, third):
        assert warmtune.tune(timer, **FIELDS, space=SPACE, client=client) == warmtune.Best(BEST, 10.0)
    (study,) = sqlite_store.get("/v1/studies")["items"]
    assert study["trials"] == len(first.seen) + len(second.seen) and not third.seen


def test_when_the_service_goes_down_the_search_goes_on_here_and_is_cached(client, served):
    first, second = Timer(lambda count: count == 3 and served.stop()), Timer()
    with pytest.warns(UserWarning, match="without its history"):
        assert warmtune.tune(first, **FIELDS, space=SPACE, client=client).config == BEST
    assert len({str(sorted(config.items())) for config in first.seen}) == len(first.seen) < 96
    assert warmtune.tune(second, **FIELDS, space=SPACE, client=client).config == BEST and not second.seen


def test_the_light_distribution_needs_no_service(monkeypatch, tmp_path):
    monkeypatch.setattr("warmtune._local.ROOT", tmp_path)
    monkeypatch.setenv("WARMTUNE_HOME", str(tmp_path))
    monkeypatch.delenv("WARMTUNE_SERVER", raising=False)
    space = SPACE | {"wide": range(100)}
    best = warmtune.tune(lambda config: latency_us(config) + config["wide"] / 1e6, **FIELDS, space=space)
    assert best.latency_us <= 11.001 and not (tmp_path / "history.sqlite").exists()


def test_mistakes_are_named(client):
    with pytest.raises(TypeError, match="either `configs` or `space`"):
        warmtune.tune(Timer(), **FIELDS, client=client)
    with pytest.raises(ValueError, match=r"space\['order'\] should be a list"):
        warmtune.tune(Timer(), **FIELDS, space={"order": "rows"}, client=client)
    with pytest.raises(ValueError, match="the timer gave nan"):
        warmtune.tune(lambda _: float("nan"), **FIELDS, space=SPACE, client=client)
    with pytest.raises(warmtune.JobError, match="no config of blur works"):
        warmtune.tune(lambda _: None, **FIELDS, configs=[BEST], client=client)


def test_the_documented_example_uses_the_local_store_and_its_service_ends_with_it(tmp_path):
    (example,) = [
        code
        for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/studies.md").read_text(), re.DOTALL)
        if "warmtune.tune" in code
    ]
    (tmp_path / "service.py").write_text("raise SystemExit('service.py was imported')")
    settings = environment({"home": tmp_path / "home"}) | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-u", "-W", "error::UserWarning", "-c", f"{example}\ninput()"]
    with subprocess.Popen(command, cwd=tmp_path, env=settings, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as script:
        assert script.stdout.readline().startswith(b"Best(config=")
        (child,) = psutil.Process(script.pid).children()
        address = Path(next(each.laddr for each in child.net_connections("unix") if each.laddr))
        assert address.parent.stat().st_mode & 0o077 == 0
        script.kill()
    wait_for(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, timeout_s=30)
    assert (tmp_path / "home/history.sqlite").exists() and not address.parent.exists()
