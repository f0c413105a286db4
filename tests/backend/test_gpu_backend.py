"""The backend on a GPU: under CUDA graphs, on a side stream, and in training with autocast."""

import pytest

torch = pytest.importorskip("torch")

import warmtune  # noqa: E402
from tests.backend.networks import Mixed, assert_near, compiled, gradients, perceptron, swapped  # noqa: E402
from tests.tuner.faults import local_gpu  # noqa: E402

pytestmark = pytest.mark.gpu

GRAPHS = {"triton.cudagraphs": True}
BUSY_CYCLES = 100_000_000
"""The side stream is kept busy before the input arrives, so a launch on any other stream would read zeros."""


@pytest.fixture(autouse=True)
def reported():
    local_gpu()
    torch._dynamo.utils.counters.clear()
    yield
    print(warmtune.compile_report())
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def images():
    return torch.randn(4, 64, 12, 12, device="cuda", dtype=torch.float16)


def test_frozen_inference_with_channels_last_under_cuda_graphs():
    model = Mixed(64).eval().to("cuda", torch.float16, memory_format=torch.channels_last)
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        run = compiled(model, options=GRAPHS)
        for _ in range(4):
            x = images().contiguous(memory_format=torch.channels_last)
            assert_near(run(x), model(x), 1e-2)
    assert [each[0] for each in swapped()] == ["conv2d", "matmul", "attention", "gated_matmul"]
    assert swapped()[0][1:3] == ("bias", "residual")


def test_inference_on_a_side_stream():
    model, x = Mixed(64).eval().to("cuda", torch.float16), images()
    run, late = compiled(model), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        run(late)
        torch.cuda._sleep(BUSY_CYCLES)
        out = run(late.copy_(x))
        assert_near(out, model(x), 1e-2)
    assert len(swapped()) == 4


def test_a_changing_batch_under_cuda_graphs():
    model = perceptron(128).to("cuda", torch.float16)
    run = compiled(model, options=GRAPHS)
    with torch.no_grad():
        for batch in (96, *[5] * 3, *[3000] * 3):
            x = torch.randn(batch, 128, device="cuda", dtype=torch.float16)
            assert_near(run(x), model(x), 1e-2)
    sizes = [row.workload["m"] for row in warmtune.compile_report().rows if row.swapped]
    assert sizes == [96] * 2 + [{"min": 1, "max": 8192}] * 2


def test_fp8_products_and_experts():
    def run(a, b, rows, columns, a_blocks, b_blocks, experts, ends):
        scales = ((rows[:1], columns[:, :1]), (rows, columns), (a_blocks.T, b_blocks.T))
        outs = [torch._scaled_mm(a, b.T, *pair, out_dtype=torch.bfloat16) for pair in scales]
        return [*outs, torch._grouped_mm(a.bfloat16(), experts.mT, ends)]

    with torch.device("cuda"):
        operands = [torch.randn(rows, 512).to(torch.float8_e4m3fn) for rows in (64, 256)]
        scales = [torch.rand(shape) + 0.5 for shape in ((64, 1), (1, 256), (4, 64), (2, 4))]
        inputs = [*operands, *scales, torch.randn(3, 128, 512).bfloat16(), torch.tensor([16, 16, 64]).int()]
    for got, wanted in zip(compiled(run)(*inputs), run(*inputs), strict=True):
        assert_near(got, wanted, 1e-2)
    assert swapped() == [("scaled_matmul",)] * 3 + [("grouped_matmul",)]


def test_training_with_autocast_under_cuda_graphs():
    model = perceptron(128).cuda()

    def forward(x):
        with torch.autocast("cuda", torch.bfloat16):
            return model(x)

    run = compiled(forward, options=GRAPHS)
    for _ in range(4):
        x = torch.randn(96, 128, device="cuda")
        torch.compiler.cudagraph_mark_step_begin()
        for got, wanted in zip(gradients(model, run, x), gradients(model, forward, x), strict=True):
            assert_near(got, wanted, 5e-2)
    assert len(swapped()) == 6
