"""Winners called on PyTorch and CuPy arrays, on a side stream and in a CUDA graph."""

import subprocess
import sys

import numpy as np
import pytest

import warmtune
from benchmarks.harness.processes import ROOT
from service.settings import Settings
from tests.client.served import Served, store_kernel
from tests.fixtures import Store, matmul
from tests.tuner.faults import local_gpu
from tests.tuner.models.small_models import Builder
from tests.tuner.models.test_compiled_models import any_kernels
from tuner.models.compile.compiler import compile_network
from tuner.models.network import read_network
from tuner.ops.lib.reference import mismatch, random_inputs

pytestmark = pytest.mark.gpu

FIELDS = matmul(96, 128, 2048, dtype="float16", transpose_b=True, epilogue=["bias"], constant_weights=True)
BUSY_CYCLES = 100_000_000
"""The side stream is kept busy before the input arrives, so a launch on any other stream would read zeros."""
SPIN = 'extern "C" __global__ void spin(long long n) { for (long long t = clock64(); clock64() - t < n;); }'


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    device, folder = local_gpu().device, tmp_path_factory.mktemp("kernels")
    store = Store(Settings(home=folder, database_url=None))
    store.add_worker(device)
    workload = store_kernel(store, device, FIELDS, folder, family="mma")
    with Served(store) as served, warmtune.Client(served.url, cache=folder / "cache") as client:
        return workload, client.kernel(FIELDS), random_inputs(workload, 0)


def test_pytorch_on_a_side_stream(case):
    torch = pytest.importorskip("torch")
    workload, kernel, inputs = case
    a, b, bias = (torch.tensor(x).cuda() for x in inputs)
    late, shifted = torch.zeros_like(a), a.new_zeros(a.numel() + 1)[1:].view(a.shape)
    with pytest.raises(ValueError, match="b is on the CPU, but the kernel runs on cuda:0"):
        kernel(a, b.cpu(), bias)
    answer = kernel(a, b, bias)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        kernel(late, b, bias)  # so that the allocator has this stream's memory at hand
        torch.cuda._sleep(BUSY_CYCLES)
        outs = [kernel(late.copy_(a), b, bias), kernel(shifted.copy_(a), b.T.contiguous().T, bias)]
    torch.cuda.synchronize()
    assert mismatch(workload, inputs, answer.cpu().numpy()) is None
    assert all(torch.equal(out, answer) for out in outs)


def test_pytorch_in_a_cuda_graph(case):
    torch = pytest.importorskip("torch")
    workload, kernel, inputs = case
    a, b, bias = (torch.tensor(x).cuda() for x in inputs)
    bound, static, graph = kernel.bind(b), torch.zeros_like(a), torch.cuda.CUDAGraph()
    bound(static, bias)
    with torch.cuda.graph(graph):
        out = bound(static, bias)
    static.copy_(a)
    graph.replay()
    assert mismatch(workload, inputs, out.cpu().numpy()) is None


def test_cupy_on_a_side_stream(case):
    cupy = pytest.importorskip("cupy")
    workload, kernel, inputs = case
    a, b, bias = map(cupy.asarray, inputs)
    late, spin = cupy.zeros_like(a), cupy.RawKernel(SPIN, "spin")
    answer = kernel(a, cupy.asarray(np.asfortranarray(inputs[1])), bias)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        kernel(late, b, bias)
        spin((1,), (1,), (np.int64(BUSY_CYCLES),))
        late.data.copy_from_device_async(a.data, a.nbytes, stream)
        out = kernel(late, b, bias)
        stream.synchronize()
    assert mismatch(workload, inputs, answer.get()) is None
    assert (out.get() == answer.get()).all()


def test_cupy_in_a_cuda_graph_whose_workspace_is_not_handed_out_again(case):
    cupy = pytest.importorskip("cupy")
    workload, kernel, inputs = case
    with cupy.cuda.Stream(non_blocking=True) as stream:
        a, b, bias = map(cupy.asarray, inputs)
        bound, static = kernel.bind(b), cupy.zeros_like(a)
        bound(static, bias)
        stream.begin_capture()
        out = bound(static, bias)
        graph = stream.end_capture()
        bystander = cupy.zeros(kernel.schedule.workspace_bytes, np.uint8)
        static.data.copy_from_device_async(a.data, a.nbytes, stream)
        graph.launch(stream)
        stream.synchronize()
        assert mismatch(workload, inputs, out.get()) is None
        assert not bystander.get().any()


def test_a_bound_kernel_is_saved_loaded_and_compiled_by_pytorch(case, tmp_path):
    torch = pytest.importorskip("torch")
    workload, kernel, inputs = case
    a, b, bias = (torch.tensor(x).cuda() for x in inputs)
    kernel.bind(b).save(tmp_path / "bound")
    loaded = warmtune.load(tmp_path / "bound")
    compiled = torch.compile(lambda a, bias: loaded(a, bias), fullgraph=True, backend="aot_eager")
    for function in (loaded, compiled):
        assert mismatch(workload, inputs, function(a, bias).cpu().numpy()) is None


def test_a_compiled_model_runs_without_tvms_compiler(tmp_path):
    local, b = local_gpu(), Builder()
    layers = b.Tanh(b.MatMul(b.input("x", (64, 64)), np.full((64, 32), 1 / 64, "float32")))
    network = read_network(b.save(tmp_path / "m.onnx", layers), {})
    compile_network(network, any_kernels(network, local.device, tmp_path), local, tmp_path / "model")
    script = """
import sys, numpy as np, warmtune
(answer,) = warmtune.Model(sys.argv[1])(x=np.ones((64, 64), "float32")).values()
assert np.allclose(answer, np.tanh(1.0)) and "tvm" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "model"], cwd=ROOT, check=True)
