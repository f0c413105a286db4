"""What happens to stored winners and cached binaries when a family changes."""

import dataclasses
import subprocess
import sys

import pytest

from benchmarks.harness.processes import ROOT
from tests.fixtures import matmul
from tests.tuner.kernels.cuda_check import H100
from tuner.kernels import families, sources
from tuner.kernels.space import KernelSpace
from tuner.ops import parse_workload


def raise_version(monkeypatch, name):
    family = families("cpu")[name]
    monkeypatch.setitem(families("cpu"), name, dataclasses.replace(family, version=family.version + 1))


def test_a_repeat_searches_again_after_a_family_changed_while_lookups_serve_the_old_winner(store, monkeypatch):
    first = store.tune(matmul())
    raise_version(monkeypatch, "cpu_rowwise")  # It does not serve matmuls.
    assert store.submit(matmul())["repeat_of"] == first["id"]

    raise_version(monkeypatch, "cpu_gemm")
    assert store.submit(matmul())["status"] == "queued"
    assert store.lookup(matmul()).json()["schedule"]["id"] == first["best"]["schedule_id"]

    second = store.tune(matmul(), [(1.0, 5.0)])
    assert store.submit(matmul())["repeat_of"] == second["id"]
    assert store.lookup(matmul()).json()["schedule"]["latency_us"] == 5.0


def test_a_repeat_searches_again_when_a_new_family_serves_it(sqlite_store, monkeypatch):
    sqlite_store.tune(matmul())
    monkeypatch.setitem(families("cpu"), "newcomer", families("cpu")["cpu_gemm"])
    assert sqlite_store.submit(matmul())["status"] == "queued"


@pytest.mark.parametrize(
    ("edited", "stale"),
    [
        ("cuda.gemm.mma", {"mma"}),
        ("cuda.gemm.wgmma.ring", {"wgmma"}),
        ("cuda.conv.stem", set()),
        ("cuda.lib.ptx", {"mma", "wgmma"}),
        ("compiler", {"mma", "wgmma"}),
    ],
)
def test_an_edit_retires_only_the_binaries_that_depend_on_it(monkeypatch, edited, stale):
    space = KernelSpace(parse_workload(matmul(dtype="float16")), H100)
    configs = {config.family: config for config in space.sample()}

    def keys():
        sources.source_digest.cache_clear()
        return {name: space.kernel(config).binary_key(generic=True) for name, config in configs.items()}

    before, read = keys(), sources._source
    with monkeypatch.context() as patch:
        patch.setattr(sources, "_source", lambda module: read(module) + b"#" * (module == f"tuner.kernels.{edited}"))
        after = keys()
    assert keys() == before
    assert {name for name in before if before[name] != after[name]} == stale


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_every_family_has_a_digest_of_its_code(kind):
    assert {len(sources.source_digest(family.emit.__module__)) for family in families(kind).values()} == {64}


def test_families_can_be_listed_and_planned_without_tvm():
    program = """
import sys
from tuner.kernels import families
import service.http.app, tuner.tune
assert families("cuda") and families("cpu") and "tvm" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
