"""A range, from its submission through a real tuner to calls at any size, with the service up and down."""

import dataclasses
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import warmtune
from service.settings import Settings
from tests.client.served import Served
from tests.fixtures import Store, matmul
from tests.ranges.libraries import store_range
from tuner.ops import parse_workload
from tuner.ranges import assembly
from tuner.ranges.records import config_from_json
from tuner.tune import Tuner
from warmtune._runtime.detect import local_devices

HERE = local_devices()[-1]
LAYER = matmul("2..40", 24, 16, transpose_b=True, constant_weights=True, epilogue=["bias"])
BATCHED = matmul("8..9", 8, 8, batch="1..3")
WEIGHTS, BIAS = (np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in ((24, 16), 24))


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    home = tmp_path_factory.mktemp("ranges")
    store = Store(Settings(home=home, database_url=None))
    store.add_worker(HERE.device)
    with Served(store) as served, Tuner(HERE, home, starter=False) as tuner:
        client = warmtune.Client(served.url, cache=home / "cache", patience_s=0)
        job = client.submit(LAYER, device="cpu", max_trials=3, max_seconds=8)
        while waiting := store.get("/v1/jobs", status="queued")["items"]:
            store.run(waiting[0], tuner)
        store.run(dataclasses.asdict(job), tuner)
        store_range(store, HERE.device, BATCHED, home)
        yield SimpleNamespace(store=store, served=served, client=client, tuner=tuner, job=client.wait(job))


def rows(*shape):
    return np.random.default_rng(shape).normal(size=(*shape, 16)).astype(np.float32)


def assert_right(kernel, a, *weights):
    np.testing.assert_allclose(kernel(a, *weights, BIAS), a @ WEIGHTS.T + BIAS, atol=1e-4)


def test_one_kernel_and_one_packing_serve_every_size(tuned):
    kernel = tuned.client.kernel(LAYER, device="cpu")
    bound = kernel.bind(WEIGHTS)
    for m in range(2, 41):
        assert_right(bound, rows(m))
    assert_right(kernel, rows(3, 5), WEIGHTS)
    assert_right(bound, rows(14)[::2])
    out = np.empty((3, 5, 24), np.float32)
    assert bound(rows(3, 5), BIAS, out=out) is out
    checked = {each["sizes"]["m"] for each in kernel.schedule.config["timings"]}
    assert {2, 40} < checked and all(2 <= m <= 40 for m in checked)


def test_other_sizes_and_shapes_are_refused(tuned):
    bound = tuned.client.kernel(LAYER, device="cpu").bind(WEIGHTS)
    for a, out, message in [
        (rows(41), None, r"matmul 2\.\.40×24×16 NT .*: m is 41, outside the range 2\.\.40"),
        (rows(1), None, "m is 1, outside the range"),
        (rows(7, 6), None, "m is 42, outside the range"),
        (rows(), None, "a must have 2 axes, not 1"),
        (rows(7), np.empty((8, 24), np.float32), r"out must have the shape \[7, 24\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            bound(a, BIAS, out=out)


def test_a_point_without_a_winner_gets_the_range_even_offline(tuned):
    client, point = tuned.client, LAYER | {"m": 15}
    match = client.lookup(point, device="cpu")
    assert not match.exact and match.range.id == tuned.job.schedule_id == client.kernel(point, device="cpu").schedule.id
    assert client.kernel(point, schedule=match.range).schedule == match.range
    assert client.kernel(LAYER | {"m": 40}, device="cpu").schedule.workload["m"] == 40, "its own winner goes first"
    tuned.served.stop()
    try:
        assert_right(client.kernel(LAYER | {"m": 17, "dtype": "fp32"}, device="cpu"), rows(17), WEIGHTS)
        for part in ("2..30", {"min": 3, "max": 40}):
            assert_right(client.kernel(LAYER | {"m": part, "dtype": "fp32"}, device="cpu"), rows(17), WEIGHTS)
        for other in ({"m": 41}, {"m": "2..41"}, {"m": 17, "batch": 2}, {"m": 17, "n": 32}):
            with pytest.raises(warmtune.UnavailableError):
                client.kernel(LAYER | other, device="cpu")
    finally:
        tuned.served.start()
    with pytest.raises(warmtune.NotTunedError):
        client.kernel(LAYER | {"m": 41}, device="cpu")


def test_a_ranged_batch_keeps_its_axis_and_serves_a_matmul_that_has_none(tuned):
    kernel = tuned.client.kernel(BATCHED, device="cpu")
    for batch in ((), (1,), (3,)):
        a, b = rows(*batch, 9)[..., :8], rows(*batch, 8)[..., 8:]
        assert kernel(a, b).shape == (*batch, 9, 8)
        np.testing.assert_allclose(kernel(a, b), a @ b, atol=1e-4)


def test_a_saved_range_takes_any_size(tuned, tmp_path):
    bound = tuned.client.kernel(LAYER, device="cpu").bind(WEIGHTS)
    bound.save(tmp_path / "layer.kernel")
    assert_right(warmtune.load(tmp_path / "layer.kernel"), rows(33))
    assert_right(pickle.loads(pickle.dumps(bound)), rows(5))


def test_torch_traces_a_range_once_for_all_sizes(tuned):
    torch = pytest.importorskip("torch")
    bound, graphs = tuned.client.kernel(LAYER, device="cpu").bind(torch.from_numpy(WEIGHTS)), []
    compiled = torch.compile(
        lambda a, bias: bound(a, bias),
        backend=lambda graph, _: graphs.append(graph) or graph,
        dynamic=True,
        fullgraph=True,
    )
    for m in (7, 13, 40):
        assert_right(lambda *arrays: compiled(*map(torch.from_numpy, arrays)).numpy(), rows(m))
    assert len(graphs) == 1


def test_a_library_is_rebuilt_from_its_config_with_the_same_buffers(tuned):
    schedule = tuned.client.lookup(LAYER, device="cpu").schedule
    rebuilt = tuned.tuner.rebuild(parse_workload(LAYER), config_from_json(schedule.config))
    assert (rebuilt.workspace_bytes, rebuilt.packed_bytes) == (schedule.workspace_bytes, schedule.packed_bytes)


def test_a_library_whose_check_fails_is_never_served(tuned, monkeypatch):
    """Here the dispatcher gives each kernel one row too few."""
    write, config = assembly.dispatcher.write, tuned.client.lookup(LAYER, device="cpu").schedule.config
    fault = ("? params[i] :", "? params[i] - (params[i] == sizes[0]) :")
    monkeypatch.setattr(assembly.dispatcher, "write", lambda *given: write(*given).replace(*fault))
    with pytest.raises(assembly.RangeError, match="its check gave wrong"):
        tuned.tuner.rebuild(parse_workload(LAYER), config_from_json(config))
