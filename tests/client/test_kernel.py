"""Winners called on arrays, on the CPU."""

import numpy as np
import pytest

import warmtune
from service.settings import Settings
from tests.client.served import Served, store_kernel
from tests.fixtures import Store, matmul
from tuner.ops.lib.reference import mismatch, random_inputs
from warmtune._runtime.detect import local_devices

HERE = local_devices()[-1].device
IMAGE = {"op": "conv2d", "height": 9, "width": 7, "in_channels": 3, "out_channels": 8, "kernel": 3, "padding": 1}
WORKLOADS = {
    "plain": matmul(24, 40, 32, epilogue=["bias", "residual", "relu"]),
    "unit": matmul(1, 8, 1, dtype="int8"),
    "constant": IMAGE | {"constant_weights": True, "epilogue": ["bias"]},
    "bfloat16": {"op": "layer_norm", "rows": 5, "cols": 48, "dtype": "bfloat16"},
}


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    store = Store(Settings(home=folder, database_url=None))
    store.add_worker(HERE)
    with Served(store) as served, warmtune.Client(served.url, cache=folder / "cache") as client:
        return {
            name: (store_kernel(store, HERE, fields, folder), client.kernel(fields, device="cpu"))
            for name, fields in WORKLOADS.items()
        }


def placed(array, offset):
    """A copy that starts `offset` bytes past a multiple of 64."""
    spare = np.empty(array.nbytes + 128, np.uint8)
    start = -spare.ctypes.data % 64 + offset
    copy = spare[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize("name", WORKLOADS)
def test_numpy_arrays_give_the_right_answer_however_they_lie(kernels, name):
    workload, kernel = kernels[name]
    inputs = random_inputs(workload, 0)
    answer = kernel(*(placed(x, 0) for x in inputs))
    assert mismatch(workload, inputs, answer) is None
    frozen = [placed(x, 0) for x in inputs]
    for array in frozen:
        array.flags.writeable = False
    for arrays in ([placed(x, 4) for x in inputs], [np.asfortranarray(x) for x in inputs], frozen):
        assert kernel(*arrays).tobytes() == answer.tobytes()
    blank = np.zeros_like(answer)
    for out in (placed(blank, 0), placed(blank, 4), np.asfortranarray(blank)):
        assert kernel(*inputs, out=out) is out
        assert out.tobytes() == answer.tobytes()


def test_the_output_may_be_one_of_the_inputs(kernels):
    workload, kernel = kernels["plain"]
    a, b, bias, residual = (placed(x, 0) for x in random_inputs(workload, 0))
    assert (kernel(a, b, bias, residual) == kernel(a, b, bias, residual, out=residual)).all()


def test_bound_weights_are_packed_once_and_kept(kernels):
    workload, kernel = kernels["constant"]
    data, weights, bias = random_inputs(workload, 0)
    answer, bound, doubled = kernel(data, weights, bias), kernel.bind(weights), kernel.bind(2 * weights)
    weights[...] = 0
    assert (bound(data, bias) == answer).all()
    assert (doubled(data, 2 * bias) == 2 * answer).all()
    with pytest.raises(TypeError, match=r"takes the arrays \(a, bias\), but was given 3"):
        bound(data, weights, bias)
    with pytest.raises(ValueError, match="constant_weights"):
        kernels["plain"][1].bind(weights)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda b: b.T, ValueError, r"b must have the shape \[32, 40\], not \[40, 32\]"),
        (lambda b: b.astype(np.float64), TypeError, "b must be float32, not float64"),
        (lambda b: b.astype(">f4"), TypeError, "b must be float32, not >f4"),
        (lambda b: b.tolist(), TypeError, "b must be a PyTorch, CuPy or NumPy array, not list"),
    ],
)
def test_a_wrong_array_is_refused_by_name(kernels, spoil, error, message):
    workload, kernel = kernels["plain"]
    a, b, bias, residual = random_inputs(workload, 0)
    with pytest.raises(error, match=message):
        kernel(a, spoil(b), bias, residual)


@pytest.mark.parametrize("name", WORKLOADS)
def test_pytorch_tensors_give_what_numpy_arrays_do(kernels, name):
    torch = pytest.importorskip("torch")
    workload, kernel = kernels[name]
    inputs = random_inputs(workload, 0)
    tensors = [torch.tensor(x.astype(np.float32)).to(getattr(torch, x.dtype.name)) for x in inputs]
    answer = kernel(*tensors)
    assert (answer.float().numpy() == kernel(*inputs).astype(np.float32)).all()
    shifted = [torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape) for t in tensors]
    out = torch.zeros(*answer.shape, 2, dtype=answer.dtype)[..., 0]
    assert kernel(*shifted, out=out) is out and torch.equal(out, answer)


def test_pytorch_tensors_that_cannot_be_served_are_refused(kernels):
    torch = pytest.importorskip("torch")
    workload, kernel = kernels["plain"]
    a, b, *rest = map(torch.tensor, random_inputs(workload, 0))
    with pytest.raises(TypeError, match="b is from NumPy, but a is from PyTorch"):
        kernel(a, b.numpy(), *rest)
    with pytest.raises(ValueError, match="b is on meta:0, but the kernel runs on the CPU"):
        kernel(a, b.to("meta"), *rest)
    with pytest.raises(ValueError, match="b requires a gradient"):
        kernel(a, torch.nn.Parameter(b), *rest)
    with torch.no_grad():
        assert torch.equal(kernel(a, torch.nn.Parameter(b), *rest), kernel(a, b, *rest))
