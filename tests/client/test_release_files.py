"""Files that release 0.1 wrote still open and run.

The archive holds what that release left after tuning `WORKLOADS` on a CPU with AVX2 and compiling one small ONNX model:
its store, an export, a served library, the client's cache and the model's folder. Never make it again with later code.
"""

import hashlib
import io
import tarfile
from dataclasses import replace

import numpy as np
import pytest
import tvm

import warmtune
from benchmarks.harness.processes import ROOT
from service.importing import import_history
from service.settings import Settings
from tests.client.served import Served, held_port
from tests.fixtures import Store, matmul
from tuner.kernels.compiler import compile_kernel
from tuner.kernels.space import KernelSpace
from tuner.ops import parse_workload
from tuner.ops.lib.reference import mismatch, random_inputs
from tuner.records import Config
from warmtune._runtime import detect
from warmtune._runtime.bundle import read_manifest

DEVICE = "cpu-amd-epyc-avx2-x2"
IMAGE = {"op": "conv2d", "height": 6, "width": 5, "in_channels": 4, "out_channels": 8, "constant_weights": True}
WORKLOADS = [
    matmul(8, 16, 32, epilogue=["bias", "relu"]),
    IMAGE | {"kernel": 3, "padding": 1},
    {"op": "rms_norm", "rows": 4, "cols": 32, "dtype": "float16", "eps": 1e-6},
]
RESPELLED = [
    matmul("8", 16.0, np.int64(32), epilogue=("Bias", " RELU"), dtype="fp32", batch=1, transpose_a=False),
    IMAGE | {"op": "Conv2D", "kernel": [3, 3], "padding": [1, 1], "layout": "nchw", "constant_weights": 1},
    {"op": "rms_norm", "rows": 4, "cols": 32, "dtype": "half", "eps": "0.000001"},
]
MODEL_WEIGHTS = (np.arange(128, dtype="float32").reshape(16, 8) % 7 - 3) / 8
MODEL_OFFSETS = (np.arange(1280, dtype="float32").reshape(160, 8) % 5 - 2) / 4
X = np.linspace(-1, 1, 160 * 16, dtype="float32").reshape(160, 16)
MODEL_ANSWER = np.tanh(X @ MODEL_WEIGHTS + MODEL_OFFSETS)


@pytest.fixture
def release(tmp_path):
    with tarfile.open(ROOT / "tests/service/promised/release-0.1.tar.xz") as archive:
        archive.extractall(tmp_path / "release", filter="data")
    return tmp_path / "release"


@pytest.fixture
def avx2(monkeypatch):
    """Gives this host's CPU as one with AVX2, which a CPU with AVX-512 has too."""
    device = detect._cpu()
    if device.arch not in ("avx2", "avx512"):
        pytest.skip("the libraries need AVX2")
    monkeypatch.setattr(detect, "_cpu", lambda: replace(device, arch="avx2"))
    return detect._cpu()


def assert_runs(kernel, fields):
    """The inputs are aligned to 16 bytes, which is enough for new libraries and would crash these."""
    workload = parse_workload(fields)
    inputs = []
    for array in random_inputs(workload, 0):
        spare = np.empty(array.nbytes + 128, np.uint8)
        inputs.append(np.ndarray(array.shape, array.dtype, spare, -spare.ctypes.data % 64 + 16))
        inputs[-1][...] = array
    assert kernel.schedule.signature["alignment"] == 64
    assert mismatch(workload, inputs, kernel(*inputs)) is None


def test_its_store_serves_its_libraries(release, request):
    store = Store(Settings(home=release / "home", database_url=None))
    assert [job["status"] for job in store.get("/v1/jobs")["items"]] == ["succeeded"] * 4
    with Served(store) as served, warmtune.Client(served.url, cache=release / "new cache") as client:
        assert all(client.lookup(fields, device=DEVICE).exact for fields in WORKLOADS)
        request.getfixturevalue("avx2")
        for fields in WORKLOADS:
            assert_runs(client.kernel(fields, device=DEVICE), fields)
    store.database.close()


def test_its_cache_serves_every_spelling_with_the_service_down(release, request):
    with held_port() as closed:
        server = f"http://127.0.0.1:{closed.getsockname()[1]}"
        cached_as = release / "cache" / hashlib.sha256(server.encode()).hexdigest()[:32]
        (release / "cache/service").rename(cached_as)
        client = warmtune.Client(server, cache=release / "cache", patience_s=0)
        assert all(client.lookup(fields, device="cpu").cached for fields in WORKLOADS + RESPELLED)
        request.getfixturevalue("avx2")
        for fields, spelling in zip(WORKLOADS * 2, WORKLOADS + RESPELLED, strict=True):
            assert_runs(client.kernel(spelling, device=DEVICE), fields)


def test_its_export_is_imported_and_its_winners_are_built_again(release, sqlite_store, request):
    import_history(sqlite_store.database, io.BytesIO((release / "export.jsonl").read_bytes()), "export.jsonl")
    assert len(sqlite_store.get("/v1/jobs")["items"]) == len(sqlite_store.get("/v1/schedules")["items"]) == 4
    schedule = sqlite_store.lookup(WORKLOADS[0], device=DEVICE).json()["schedule"]
    request.getfixturevalue("avx2")
    space = KernelSpace(parse_workload(WORKLOADS[0]), read_manifest(release / "model").device)
    config = Config.of(**schedule["config"])
    compile_kernel(space.kernel(config), generic=False, path=release / "rebuilt.so")
    assert_multiplies(release / "rebuilt.so", space.plan(config).workspace_bytes)


def test_its_library_runs_in_plain_tvm(release, avx2):
    assert_multiplies(release / "matmul.so", workspace_bytes=768)


def assert_multiplies(library, workspace_bytes):
    arrays = np.ones((8, 32)), np.ones((32, 16)), np.arange(-40, -24), np.zeros((8, 16))
    *inputs, out = (tvm.runtime.tensor(array.astype("float32")) for array in arrays)
    workspace = tvm.runtime.empty((workspace_bytes,), "uint8")
    tvm.runtime.load_module(str(library))["main"](*inputs, out, workspace)
    assert (out.numpy() == np.maximum(np.arange(-8, 8), 0)).all()


def test_its_compiled_model_runs(release, avx2):
    np.testing.assert_allclose(warmtune.Model(release / "model")(x=X)["tanh2"], MODEL_ANSWER, atol=1e-5)
