"""`@warmtune.autotune` on real Triton kernels: on a GPU if there is one, and otherwise under Triton's interpreter."""

import os
import socket
import warnings

import pytest

torch = pytest.importorskip("torch")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

import warmtune  # noqa: E402
from warmtune._local import LocalClient  # noqa: E402

RIGHT, SKIPS_TAIL, ADDS_TWICE, SPOILS_INPUT, NEVER_COMPILES = range(5)
pytestmark = pytest.mark.filterwarnings("ignore:warmtune rejected", "ignore:Conversion of an array")


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    tl.static_assert(FAULT != 4)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < (n - 1 if FAULT == 1 else n)
    total = tl.load(x + at, inside) + tl.load(y + at, inside) * (2 if FAULT == 2 else 1)
    tl.store(out + at, total, inside)
    if FAULT == 3:
        tl.store(y + at, total, inside)


@triton.jit
def accumulate(x, total, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + at, at < n, 0.0)))


@triton.jit
def double(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, 2 * tl.load(x + at, at < n), at < n)


def config(block, fault=RIGHT, **options):
    return triton.Config({"BLOCK": block, "FAULT": fault}, **options)


BLOCKS = [triton.Config({"BLOCK": block}) for block in (32, 64, 128)]
FAULTY = [config(128, NEVER_COMPILES), config(32), config(64), *(config(128, fault) for fault in range(1, 4))]


class Timer:
    """A `do_bench` by which larger blocks are faster. It learns each launch's config as the grid function."""

    def __init__(self):
        self.timed, self.launches = [], 0

    def grid(self, meta):
        self.last, self.launches = meta["BLOCK"], self.launches + 1
        return (triton.cdiv(meta["n"], meta["BLOCK"]),)

    def __call__(self, launch, quantiles):
        launch()
        launch()
        self.timed.append(self.last)
        return [1 / self.last] * len(quantiles)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WARMTUNE_HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv("WARMTUNE_DATABASE_URL", raising=False)
        with LocalClient() as client:
            yield client


@pytest.fixture
def timer():
    return Timer()


@pytest.fixture
def tuned(client, timer, request):
    def tuned(kernel, configs=None, **options):
        options = {"do_bench": timer, "name": request.node.name, "client": client, **options}
        return warmtune.autotune(configs, ["n"], **options)(kernel)

    return tuned


def vectors(n=100, dtype=torch.float32):
    x, y = (torch.randn(2, n, device=DEVICE) * 20).to(dtype)
    return x, y, torch.empty_like(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32])
def test_a_config_that_is_fast_and_wrong_is_never_chosen(tuned, timer, dtype):
    kernel, (x, y, out) = tuned(add, FAULTY), vectors(dtype=dtype)
    x[-1], y[-1] = 1, 2
    expected = x + y
    with pytest.warns(UserWarning, match="rejected 3 of"):
        kernel[timer.grid](x, y, out.zero_(), 100)
    assert kernel.best_config == config(64) and sorted(timer.timed) == [32, 64]
    assert torch.equal(out, expected) and torch.equal(x + y, expected)


@pytest.mark.parametrize("reference", [None, lambda args: {"out": args["x"] + args["y"]}], ids=["config", "function"])
def test_a_skipped_write_shows_though_the_output_held_the_answer(tuned, timer, reference):
    kernel, (x, y, _) = tuned(add, [config(32), config(128, SKIPS_TAIL)], reference=reference), vectors()
    kernel[timer.grid](x, y, x + y, 100)
    assert kernel.best_config == config(32)


def test_a_warm_up_call_on_zeros_hides_no_wrong_config(tuned, timer):
    kernel, zeros = tuned(add, [config(32), config(128, ADDS_TWICE)]), torch.zeros(3, 100, device=DEVICE)
    kernel[timer.grid](*zeros, 100)
    assert kernel.best_config == config(32) and not zeros.any()


@pytest.mark.parametrize(
    "reference", [config(32), lambda args: {"out": args["x"] + args["y"]}], ids=["config", "function"]
)
def test_the_users_reference_overrules_the_first_config(tuned, timer, reference):
    kernel, (x, y, out) = tuned(add, [config(128, ADDS_TWICE), config(64)], reference=reference), vectors()
    kernel[timer.grid](x, y, out, 100)
    assert kernel.best_config == config(64) and torch.equal(out, x + y)


def test_it_is_an_error_if_no_config_is_right(tuned, timer):
    kernel, (x, y, out) = tuned(add, [config(32)], reference=lambda args: {"out": args["x"]}), vectors()
    with pytest.raises(warmtune.JobError, match="100 values of out differ"):
        kernel[timer.grid](x, y, out.zero_(), 100)
    assert not out.any()


def test_naming_the_outputs_frees_the_other_tensors(tuned, timer):
    kernel = tuned(add, [config(32), config(128, SPOILS_INPUT)], outputs=["out"])
    kernel[timer.grid](*vectors(), 100)
    assert kernel.best_config == config(128, SPOILS_INPUT)


def test_a_known_shape_is_only_launched_even_by_another_process(tuned, timer, client):
    tuned(add, FAULTY)[timer.grid](*vectors(), 100)
    for _ in range(2):
        kernel, before = tuned(add, FAULTY), timer.launches
        kernel[timer.grid](*vectors(), 100)
        kernel[timer.grid](*vectors(), n=100)
        assert timer.launches == before + 2 and kernel.best_config == config(64)
        client._cache.answer = lambda _: None  # now the store must answer
    del client._cache.answer


def test_reset_to_zero_and_restore_value_leave_one_calls_result(tuned, timer):
    x, total = torch.rand(100, device=DEVICE), torch.full((1,), 7.0, device=DEVICE)
    tuned(accumulate, BLOCKS, reset_to_zero=["total"])[timer.grid](x, total, 100)
    assert total.item() == pytest.approx(x.sum().item()) and sorted(timer.timed) == [32, 64, 128]
    for options in ({"restore_value": ["x"]}, {"name": "undeclared"}):
        kernel, expected = tuned(double, BLOCKS, **options), 2 * x
        kernel[timer.grid](x, 100)
        assert torch.equal(x, expected) and kernel.best_config == BLOCKS[-1]


def test_hooks_pruning_and_heuristics_are_honoured(tuned, timer):
    seen = []
    configs = [triton.Config({"BLOCK": b}, pre_hook=lambda args: seen.append(args["BLOCK"])) for b in (16, 32, 64, 128)]
    kernel = tuned(
        triton.heuristics({"FAULT": lambda args: RIGHT})(add),
        configs,
        prune_configs_by={
            "early_config_prune": lambda configs, args, **_: [c for c in configs if c.kwargs["BLOCK"] < args["n"]],
            "perf_model": lambda BLOCK, **_: -BLOCK,
            "top_k": 2,
        },
        pre_hook=lambda args, reset_only=False: seen.append("reset" if reset_only else "pre"),
        post_hook=lambda args, exception: seen.append("post"),
    )
    kernel[timer.grid](*vectors(), 100)
    assert sorted(timer.timed) == [32, 64] and seen[-2:] == ["reset", 64]
    assert seen.count("pre") == seen.count("post") == timer.launches - 1


def test_a_space_too_large_to_list_is_raced_with_the_default_timer(tuned, timer):
    space = {"BLOCK": [16, 64, 256], "FAULT": [RIGHT, ADDS_TWICE], "num_stages": [1, 2, 3], "maxnreg": range(32, 256)}
    kernel, (x, y, out) = tuned(add, space=space | {"num_warps": [1, 2, 4]}, do_bench=None), vectors(16)
    kernel[timer.grid](x, y, out, 16)
    assert kernel.best_config.kwargs["FAULT"] == RIGHT and torch.equal(out, x + y)


def test_with_the_service_down_it_searches_here_and_then_uses_its_cache(tuned, timer, tmp_path):
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        down = warmtune.Client(f"127.0.0.1:{holder.getsockname()[1]}", cache=tmp_path)
        with pytest.warns(UserWarning, match="without its history: cannot reach"):
            tuned(add, FAULTY, client=down)[timer.grid](*vectors(), 100)
        kernel = tuned(add, FAULTY, client=down)
        with warnings.catch_warnings(action="error", category=UserWarning):
            kernel[timer.grid](*vectors(), 100)
    assert kernel.best_config == config(64) and sorted(timer.timed) == [32, 64]


class Traceable(triton.JITFunction):
    """An interpreted kernel of the class that PyTorch looks for."""

    def run(self, *args, **kwargs):
        return add.run(*args, **kwargs)


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_tunes_and_checks_too(tuned, monkeypatch, dynamic):
    if DEVICE == "cpu":
        monkeypatch.setattr("torch._dynamo.variables.builder.has_triton", lambda: True, raising=False)
        monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    timed = []

    def do_bench(launch, quantiles):
        timed.append(launch())
        return [1 / len(timed)]

    kernel = tuned(add if DEVICE == "cuda" else Traceable(add.fn), FAULTY, do_bench=do_bench)

    def twice_the_sum(x, y):
        out, n = torch.empty_like(x), x.numel()
        kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, out, n)
        return 2 * out

    torch.compiler.reset()
    backend = "inductor" if DEVICE == "cuda" else "eager"
    compiled = torch.compile(twice_the_sum, backend=backend, fullgraph=True, dynamic=dynamic)
    for n in (100, 300) if dynamic else (100,):
        x, y, _ = vectors(n)
        assert torch.equal(compiled(x, y), 2 * (x + y))
    (winner,) = kernel.traced_cache.values()
    assert len(timed) == 2 and winner.kwargs["FAULT"] == RIGHT


def test_a_kernel_inside_an_operator_is_tuned_when_that_is_traced(tuned, timer):
    from torch._higher_order_ops.triton_kernel_wrap import TraceableTritonKernelWrapper
    from torch.fx.experimental.proxy_tensor import make_fx

    kernel = tuned(add if DEVICE == "cuda" else Traceable(add.fn), FAULTY)

    def the_sum(x, y):
        out = torch.empty_like(x)
        TraceableTritonKernelWrapper(kernel, None, None)[timer.grid](x, y, out, 100)  # as `wrap_triton` does on a GPU
        return out

    x, y, _ = vectors()
    assert torch.equal(make_fx(the_sum, tracing_mode="fake")(x, y)(x, y), x + y)
    assert len(timer.timed) == 2 and next(iter(kernel.traced_cache.values())).kwargs["FAULT"] == RIGHT
