"""`torch.compile(backend="warmtune")` on a CPU, through Inductor, with kernels from the local store."""

import json
import os
import subprocess
import sys
import tomllib
import warnings
from importlib.metadata import EntryPoint

import pytest

torch = pytest.importorskip("torch")

from torch._inductor.utils import run_and_get_code  # noqa: E402

import warmtune  # noqa: E402
from benchmarks.harness.processes import ROOT  # noqa: E402
from tests.backend.networks import assert_near, compiled, gradients, kernels_called, perceptron, swapped  # noqa: E402
from tests.client.served import JSON, held_port, mock  # noqa: E402
from warmtune._inductor import compiling, supply  # noqa: E402
from warmtune._inductor.race import Race, Times  # noqa: E402

FROZEN = [("conv2d", "bias", "residual", "((x * minimum(maximum((x + 3), 0), 6)) / 6)")]
FROZEN += [("matmul", "bias", "gelu"), ("attention",), ("gated_matmul",)]

PROCESS = """
import json, sys, torch, warmtune
from torch._dynamo.utils import counters
from tests.backend.networks import Mixed, assert_near, compiled, kernels_called, swapped
from warmtune._inductor.race import Race
from warmtune._local import ChildService

if sys.argv[1] == "2":  # The second process may neither start the service nor time anything.
    ChildService._start = Race.run = None
torch.manual_seed(int(sys.argv[1]))
model, x = Mixed().eval(), torch.randn(2, 16, 6, 6)
with torch.no_grad(), torch._inductor.config.patch(freezing=True):
    run = compiled(model)
    assert_near(run(x), model(x))
    assert kernels_called(run, x) == 4
assert [row.workload.get("constant_weights") for row in warmtune.compile_report().rows] == [True, True, None, True]
print(json.dumps([swapped(), counters["inductor"]["fxgraph_cache_hit"]]))
"""


def test_frozen_inference_folds_and_packs_and_a_second_process_with_other_weights_finds_it_all_cached():
    settings = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    for number in "12":
        done = subprocess.run([sys.executable, "-c", PROCESS, number], env=settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        layers, cache_hits = json.loads(done.stdout)
        assert list(map(tuple, layers)) == FROZEN
        assert ("warmtune: tuning: 100%" in done.stderr) == (number == "1")
    assert cache_hits == 1


def test_training_swaps_the_backward_matmuls_and_follows_the_weights():
    model, x = perceptron(), torch.randn(8, 16)
    run = compiled(model)
    for _ in range(2):
        for got, wanted in zip(gradients(model, run, x), gradients(model, model, x), strict=True):
            assert_near(got, wanted)
        torch.nn.init.normal_(model[0].weight)
    rows = warmtune.compile_report().rows
    assert all(row.swapped for row in rows)
    assert [row.graph.split()[1] for row in rows] == ["forward"] * 2 + ["backward"] * 4
    assert sum(row.workload.get("transpose_a", False) for row in rows) == 2


def test_changing_batch_sizes_become_one_range_and_a_size_beyond_it_compiles_again():
    model = perceptron()[:2]
    run = compiled(model)
    with torch.no_grad():
        for batch in (8, 5, 2, 77, 1024, 1025, 3000):
            x = torch.randn(batch, 16)
            assert_near(run(x), model(x))
            assert kernels_called(run, x) == 1
    sizes = [row.workload["m"] for row in warmtune.compile_report().rows]
    assert sizes == [8, {"min": 1, "max": 1024}, {"min": 1, "max": 4096}]


def test_a_convolution_that_becomes_channels_last_still_gives_the_strides_that_were_traced():
    def function(x, weights):
        y = torch.nn.functional.conv2d(x, weights, stride=(2, 1), groups=2)
        return y, y.as_strided((3, 5), (7, 2)) + 1

    x, weights = torch.randn(2, 4, 7, 6), torch.randn(6, 2, 3, 2)
    for got, wanted in zip(compiled(function)(x, weights), function(x, weights), strict=True):
        assert_near(got, wanted)
    (row,) = warmtune.compile_report().rows
    assert (row.swapped, row.workload["layout"]) == (True, "NHWC")


def test_a_kernel_reads_an_operand_as_it_was_before_an_update_in_place():
    def function(cache, rows, values):
        before = cache.clone()
        cache[rows] = values
        product = before @ cache.T
        return product @ product.index_put((rows,), values).T

    cache, rows, values = torch.randn(8, 8), torch.tensor([1, 3]), torch.randn(2, 8)
    ours = cache.clone()
    assert_near(compiled(function)(ours, rows, values), function(cache, rows, values))
    assert torch.equal(ours, cache)
    assert [(row.swapped, row.count) for row in warmtune.compile_report().rows] == [(True, 2)]


def test_attention_makes_none_of_the_copies_around_it_and_reads_keys_as_they_were_copied():
    def function(q, keys, rows, values):
        before = keys.transpose(1, 2).contiguous()
        keys[:, rows] = values
        heads = torch.nn.functional.scaled_dot_product_attention(q.transpose(1, 2).contiguous(), before, before)
        return heads.transpose(1, 2).flatten(2)

    q, keys, rows, values = torch.randn(2, 3, 4, 8), torch.randn(2, 5, 4, 8), torch.tensor([1]), torch.randn(2, 1, 4, 8)
    ours = keys.clone()
    got, (code,) = run_and_get_code(lambda: compiled(function)(q, ours, rows, values))
    assert_near(got, function(q, keys, rows, values))
    assert torch.equal(ours, keys)
    assert swapped() == [("attention",)] and "aten.clone" not in code


def test_a_swap_is_kept_only_where_the_kernel_is_faster(monkeypatch):
    monkeypatch.setattr(Race, "terms", property(lambda race: f"scripted {race._caller.digest}"))
    monkeypatch.setattr(Race, "run", lambda race: Times(2.0, 3.0 if race._swap.workload["n"] == 32 else 1.0))
    model, x = perceptron(), torch.randn(8, 16)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "warmtune")
        run = compiled(model, options={"warmtune.always_swap": False})
        assert_near(run(x), model(x))
        assert kernels_called(run, x) == 1
    lines = [" ".join(line.split()[2:]) for line in str(warmtune.compile_report()).splitlines()[1:]]
    assert lines == [
        "1 warmtune 2.0 3.0 it is faster matmul 8×32×16 NT float32 bias relu",
        "1 PyTorch 2.0 1.0 PyTorch is as fast matmul 8×16×32 NT float32 bias",
    ]


def broken_up(a, b):
    a = a @ b
    torch._dynamo.graph_break()
    return b @ a.T


def warnings_of(a, b):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_near(torch.compile(broken_up, backend=warmtune.torch_backend)(a, b), broken_up(a, b))
    assert not swapped()
    return [str(each.message) for each in caught if "warmtune" in str(each.message)]


def test_a_type_with_no_kernel_leaves_inductors_code_and_one_warning():
    (warning,) = warnings_of(torch.randn(4, 8).double(), torch.randn(8, 8).double())
    assert "mm 4×8, 8×8: no kernel takes float64" in warning
    assert [row.workload for row in warmtune.compile_report().rows] == [None, None]


def test_a_service_that_is_down_leaves_inductors_code_and_one_warning(monkeypatch):
    monkeypatch.setattr(supply, "_PATIENCE_S", 0.0)
    with held_port() as port:
        monkeypatch.setenv("WARMTUNE_SERVER", address := f"http://127.0.0.1:{port.getsockname()[1]}")
        (warning,) = warnings_of(torch.randn(4, 8), torch.randn(8, 8))
    assert address in warning


def test_a_service_with_no_worker_for_this_device_is_not_waited_for(monkeypatch):
    untuned = (404, {"Content-Type": "application/problem+json"}, {"detail": "no winner", "status": 404})
    with mock(untuned, (200, JSON, {"items": [{"status": "lost"}]})) as (address, seen):
        monkeypatch.setenv("WARMTUNE_SERVER", address)
        (warning,) = warnings_of(torch.randn(4, 8), torch.randn(8, 8))
    assert "has no worker for cpu-" in warning
    assert len(seen) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"warmtune.seconds": 1}, "warmtune.seconds is not an option; warmtune has warmtune.max_seconds, "),
        ({"warmtune.max_trials": 1.5}, "warmtune.max_trials should be a positive int, not 1.5"),
        ({"warmtune.max_seconds": 0}, "warmtune.max_seconds should be a positive float, not 0"),
        ({"warmtune.always_swap": "no"}, "should be True or False"),
        ({"freezin": True}, "Unexpected optimization option freezin"),
    ],
)
def test_a_wrong_option_is_refused_by_name(options, message):
    with pytest.raises(Exception, match=message):
        compiled(torch.mm, options=options)(torch.ones(2, 2), torch.ones(2, 2))


def test_a_mode_reaches_inductor(monkeypatch):
    seen = {}
    monkeypatch.setattr(compiling, "compile_fx", lambda module, inputs, **given: seen.update(given) or module.forward)
    torch.compile(lambda x: x + 1, backend=warmtune.torch_backend, mode="reduce-overhead")(torch.ones(2))
    assert seen["config_patches"] == {"triton.cudagraphs": True}


@pytest.mark.parametrize("folder", [".", "client"])
def test_both_distributions_name_the_backend(folder):
    group = "torch_dynamo_backends"
    entries = tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]["entry-points"][group]
    assert EntryPoint("warmtune", entries["warmtune"], group).load() is warmtune.torch_backend
