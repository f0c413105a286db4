"""The functions in the page on quantised checkpoints, run as they are written, on layers packed as each format does."""

import re

import pytest

import warmtune
from benchmarks.harness.processes import ROOT
from service.settings import Settings
from tests.client.served import Served, store_kernel
from tests.fixtures import Store
from warmtune._runtime.detect import local_devices

torch = pytest.importorskip("torch")
M, N, K, GROUP = 3, 16, 64, 32


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The page's names. Its client's jobs are answered with an untuned kernel, so that no search is needed."""
    folder, here = tmp_path_factory.mktemp("checkpoints"), local_devices()[-1].device
    store, names = Store(Settings(home=folder, database_url=None)), {}
    store.add_worker(here)

    class Client(warmtune.Client):
        def submit(self, workload, **options):
            store_kernel(store, here, workload, folder)
            return super().submit(workload, **options)

    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/quantised.md").read_text(), re.DOTALL)), names)
    with Served(store) as served, Client(served.url, cache=folder / "cache") as names["client"]:
        yield names


def assert_close(found, x, weights):
    wanted = x.float() @ weights.float().T
    assert (found.float() - wanted).norm() < 0.01 * wanted.norm()


def packed(values, columns=range(8)):
    """Each int32 holds eight neighbours along the last axis. Its nibbles, from the lowest, hold these of them."""
    return sum(values[..., column::8] << 4 * place for place, column in enumerate(columns)).to(torch.int32)


def random_layer():
    """Values as `[k, n]`, zeros and scales as `[groups, n]`, and an input."""
    torch.manual_seed(0)
    groups = K // GROUP, N
    return torch.randint(16, (K, N)), torch.randint(1, 16, groups), torch.rand(groups).half(), torch.randn(M, K).half()


@pytest.mark.parametrize("desc_act", [False, True])
def test_a_gptq_layer_under_torch(page, desc_act):
    values, zeros, scales, x = random_layer()
    g_idx = (torch.randperm(K) if desc_act else torch.arange(K)) // GROUP
    layer = page["gptq_layer"](M, packed(values.T).T, packed(zeros - 1), scales, g_idx.int())
    assert_close(layer(x), x, ((values - zeros[g_idx]) * scales[g_idx]).T)


def test_an_awq_layer_under_torch(page):
    values, zeros, scales, x = random_layer()
    columns, groups = (0, 2, 4, 6, 1, 3, 5, 7), torch.arange(K) // GROUP
    layer = page["awq_layer"](M, packed(values, columns), packed(zeros, columns), scales)
    assert_close(layer(x), x, ((values - zeros[groups]) * scales[groups]).T)


@pytest.mark.parametrize("kind", ["int4", "int8", "float8_e4m3fn"])
def test_a_torchao_layer(page, kind):
    ao = pytest.importorskip("torchao.quantization")
    configs = {
        "int4": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(GROUP)),
        "int8": ao.Int8WeightOnlyConfig(),
        "float8_e4m3fn": ao.Float8WeightOnlyConfig(),
    }
    ao.quantize_(linear := torch.nn.Linear(K, N, dtype=torch.bfloat16), configs[kind])
    if kind == "int4":
        found = page["torchao_int4_layer"](M, linear.weight)(x := torch.randn(M, K).bfloat16())
    else:
        a, a_scale = torch.randint(-100, 100, (M, K)).to(getattr(torch, kind)), torch.rand(M)
        found, x = page["torchao_8_bit_layer"](M, linear.weight)(a, a_scale), a.float() * a_scale[:, None]
    assert_close(found, x, linear.weight.dequantize())
