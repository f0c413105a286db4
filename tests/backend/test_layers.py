"""Which workloads the backend finds in a graph, and that a swap computes what it replaces.

These graphs are rewritten as usual, and then run node by node, which spares Inductor's C++ compiles.
"""

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402

import warmtune  # noqa: E402
from tests.backend.networks import assert_near, compiled, gradients, swapped  # noqa: E402
from warmtune._inductor import compiling, epilogues  # noqa: E402
from warmtune._inductor.race import Race  # noqa: E402
from warmtune._inductor.supply import Supply  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:warmtune leaves")
attend = functional.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    def interpret(module, inputs, **settings):
        torch._inductor.fx_passes.post_grad.view_to_reshape(module)
        return torch._functorch.aot_autograd.make_boxed_func(module)

    monkeypatch.setattr(compiling, "compile_fx_inner", interpret)


def random(*shapes):
    return [torch.randn(shape) if isinstance(shape, tuple) else shape for shape in shapes]


def found(function, inputs, monkeypatch):
    """The report's rows when nothing is tuned."""
    monkeypatch.setattr(Supply, "kernels", lambda self, workloads, budget: {each.key: "none" for each in workloads})
    compiled(function)(*inputs)
    return warmtune.compile_report().rows


def repeated(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)


def halves(x, weights):
    up, gate = functional.linear(x, weights).chunk(2, -1)
    return up * functional.gelu(gate, approximate="tanh")


def in_autocast(x, gate, up):
    with torch.autocast("cpu", torch.bfloat16):
        return functional.silu(functional.linear(x, gate)) * functional.linear(x, up)


def scaled(a, b, a_scale, b_scale, bias=None):
    a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
    return torch._scaled_mm(a, b.T, a_scale, b_scale, bias, out_dtype=torch.float32).relu()


SERVED = {
    "FP8 with a scale for each tensor": (
        scaled,
        [(3, 32), (16, 32), (), (), (16,)],
        {"op": "scaled_matmul", "scaling": "tensor", "epilogue": ["bias", "relu"]},
    ),
    "experts": (
        lambda a, b, ends: torch._grouped_mm(a, b.mT, ends),
        [torch.randn(9, 16).bfloat16(), torch.randn(3, 8, 16).bfloat16(), torch.tensor([2, 2, 9], dtype=torch.int32)],
        {"op": "grouped_matmul", "groups": 3, "m": 9, "n": 8},
    ),
    "a batch of transposed operands": (
        lambda a, b, c: torch.baddbmm(c, a.mT, b.mT).tanh(),
        [(3, 8, 5), (3, 6, 8), (3, 5, 6)],
        {"batch": 3, "transpose_a": True, "transpose_b": True, "epilogue": ["residual", "tanh(x)"]},
    ),
    "operands with gaps, off their alignment": (
        lambda a, b, c: c[1:] + functional.leaky_relu(a[:, :, 1:9] @ b[::2], 0.25),
        [(2, 3, 11), (16, 5), (6,)],
        {"epilogue": ["where((x > 0), x, (x * 0.25))", "bias"]},
    ),
    "weights that PyTorch repeats along a batch": (
        lambda x, w, b, other: functional.linear(x.mT, w, b) + other,
        [(3, 8, 5), (6, 8), (6,), (3, 5, 6)],
        {"m": 15, "transpose_b": True, "epilogue": ["bias", "residual"]},
    ),
    "a gate and its up in one matrix": (halves, [(2, 3, 8), (12, 8)], {"op": "gated_matmul", "m": 6, "n": 6}),
    "autocast": (in_autocast, [(2, 3, 8), (6, 8), (6, 8)], {"op": "gated_matmul", "dtype": "bfloat16"}),
    "conv1d": (
        lambda x, w, b: functional.relu6(functional.conv1d(x, w, b, padding=2, dilation=2)),
        [(2, 4, 9), (5, 4, 3), (5,)],
        {"op": "conv1d", "layout": "NCL", "epilogue": ["bias", "relu6"]},
    ),
    "a transposed convolution": (
        lambda x, w: functional.conv_transpose2d(x, w, stride=2, padding=1, output_padding=(1, 0), groups=2),
        [(1, 4, 3, 5), (4, 3, 3, 3)],
        {"op": "conv_transpose2d", "out_channels": 6, "output_padding": [1, 0]},
    ),
    "heads that are copied into place and back": (
        lambda *given: attend(*(each.transpose(1, 2).contiguous() for each in given)).transpose(1, 2).contiguous(),
        [(2, 3, 4, 8), (2, 5, 4, 8), (2, 5, 4, 8)],
        {"heads": 4, "kv_len": 5, "layout": "BSHD"},
    ),
    "a joint projection whose parts are copied": (
        lambda x: attend(*(each.contiguous() for each in x.view(2, 5, 3, 2, 8).permute(2, 0, 3, 1, 4))),
        [(2, 5, 48)],
        {"joint_qkv": True},
    ),
    "repeated keys and a broadcast mask": (
        lambda q, k, v, mask: attend(q.transpose(1, 2), repeated(k), repeated(v), mask.expand(2, 4, 3, 9), scale=0.7),
        [(2, 3, 4, 8), (2, 2, 9, 8), (2, 2, 9, 8), (2, 1, 1, 9)],
        {"heads": 4, "kv_heads": 2, "kv_len": 9, "mask": [2, 1, 1], "scale": 0.7},
    ),
}


@pytest.mark.parametrize("case", SERVED)
def test_a_swap_computes_what_it_replaces(case):
    function, shapes, fields = SERVED[case]
    inputs = random(*shapes)
    wanted = function(*inputs)
    assert_near(compiled(function)(*inputs), wanted, 2e-2 if wanted.dtype == torch.bfloat16 else 1e-4)
    (row,) = warmtune.compile_report().rows
    assert row.swapped, row.reason
    assert row.workload.items() >= fields.items()


@pytest.mark.parametrize(
    ("after", "epilogue"),
    [
        (lambda y, other: functional.gelu(y.int().float()), None),
        (lambda y, other: (y.relu(), y), None),
        (lambda y, other: (y.exp() * 2, y.exp().sum()), None),
        (lambda y, other: y.relu().double() * 2, ["relu"]),
        (lambda y, other: y + other[:, :1], None),
        (lambda y, other: y.view(6, 4) + other[:, 0], None),
        (lambda y, other: torch.add(y, other, alpha=2), None),
        (lambda y, other: torch.div(y, 2, rounding_mode="floor"), None),
        (lambda y, other: ((y > 0) + (y > 1)) * y, None),
        (lambda y, other: functional.silu(y + other[0]) + other + other, ["bias", "silu", "residual"]),
        (lambda y, other: y.clamp(min=-1) ** 2, ["(maximum(x, (-1)) ** 2)"]),
    ],
)
def test_an_epilogue_takes_only_what_its_kernel_can_do(after, epilogue, monkeypatch):
    (row,) = found(lambda a, b, other: after(a @ b, other), random((4, 8), (8, 6), (4, 6)), monkeypatch)
    assert row.workload.get("epilogue") == epilogue


@pytest.mark.parametrize(
    ("function", "shapes", "reason"),
    [
        (lambda a, b, c: torch.addmm(c, a, b, beta=2), [(4, 8), (8, 6), (6,)], "it has an alpha or a beta"),
        (lambda a, b, c: torch.addmm(c, a, b), [(4, 8), (8, 6), (4, 1)], "neither a bias nor"),
        (lambda q, k: attend(q, k, k, is_causal=True), [(1, 2, 3, 8), (1, 2, 5, 8)], "causal from the first key"),
        (lambda q: attend(q, q, q), [torch.ones(1, 2, 3, 8, requires_grad=True)], "its backward pass needs"),
        (lambda x, w: functional.conv_transpose3d(x, w), [(1, 2, 3, 3, 3), (2, 2, 2, 2, 2)], "over 3 axes"),
    ],
)
def test_a_layer_that_no_workload_describes_is_left_with_its_reason(function, shapes, reason, monkeypatch):
    (row,) = found(function, random(*shapes), monkeypatch)
    assert (row.swapped, row.workload) == (False, None)
    assert reason in row.reason


def test_a_varying_batch_and_length_are_ranges_in_a_product_and_in_masked_attention():
    def function(x, weights, mask):
        q, k, v = functional.gelu(functional.linear(x, weights)).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return attend(q, k, v, mask)

    run, weights = compiled(function), torch.randn(48, 8) / 3
    for batch, length in ((3, 5), (2, 9), (4, 2)):
        x, mask = random((batch, length, 8), (batch, 1, length, length))
        for tensor, axis in ((x, 0), (x, 1), (mask, 0), (mask, 2), (mask, 3)):
            torch._dynamo.mark_dynamic(tensor, axis, min=2, max=12 if axis else 4)
        assert_near(run(x, weights, mask), function(x, weights, mask))
    product, attention = warmtune.compile_report().rows
    assert (product.swapped, attention.swapped) == (True, True), (product.reason, attention.reason)
    assert (product.workload["m"], product.workload["epilogue"]) == ({"min": 1, "max": 48}, ["gelu"])
    assert attention.workload["mask"] == [{"min": 1, "max": 4}, 1, {"min": 1, "max": 12}]


def test_keys_and_values_that_grow_as_separate_inputs_are_one_range_and_are_not_repeated():
    def function(q, k, v):
        return attend(q, repeated(k), repeated(v))

    run = compiled(function)
    for length in (7, 9, 2):
        q, k, v = random((1, 4, 1, 16), (1, 2, length, 16), (1, 2, length, 16))
        for tensor in (k, v):
            torch._dynamo.mark_dynamic(tensor, 2, min=2, max=12)
        assert_near(run(q, k, v), function(q, k, v))
    (row,) = warmtune.compile_report().rows
    assert (row.swapped, row.workload["kv_len"], row.workload["kv_heads"]) == (True, {"min": 1, "max": 12}, 2)


def test_repeated_weights_make_one_range_of_a_varying_batch_and_length():
    run, weights = compiled(lambda x, weights: torch.bmm(x, weights.expand(len(x), -1, -1))), torch.randn(8, 6)
    for batch, length in ((3, 5), (2, 7)):
        x = torch.randn(batch, length, 8)
        torch._dynamo.mark_dynamic(x, (0, 1))
        assert_near(run(x, weights), x @ weights)
    (row,) = warmtune.compile_report().rows
    assert (row.swapped, row.workload["m"], row.workload.get("batch")) == (True, {"min": 1, "max": 1024}, None)


def test_frozen_linear_layers_are_swapped_when_their_rows_span_axes_that_vary():
    first, gate, up = torch.nn.Linear(8, 8), *(torch.nn.Linear(8, 6, bias=False) for _ in range(2))

    def function(x):
        x = first(x) + x
        return functional.silu(gate(x)) * up(x)

    run = compiled(function)
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        for shape in ((3, 5, 8), (2, 7, 8)):
            x = torch.randn(shape)
            for axis in (0, 1):
                torch._dynamo.mark_dynamic(x, axis, min=2, max=8)
            assert_near(run(x), function(x))
    assert swapped() == [("matmul", "bias", "residual"), ("gated_matmul",)]
    assert all(row.workload["constant_weights"] for row in warmtune.compile_report().rows)


def test_a_range_takes_an_empty_batch_where_pytorch_does_not_compile_again_for_one():
    run, (a, b) = compiled(torch.mm), random((4, 8), (8, 6))
    torch._dynamo.mark_dynamic(a, 0)
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        assert_near(run(a, b), a @ b)
        assert run(torch.empty(0, 8), b).shape == (0, 6)
    assert swapped() == [("matmul",)]


@pytest.mark.parametrize(
    ("declared", "guarded", "top"), [(None, 100, 100), (None, 2**31, 1024), (5000, 2**31, 5000), (None, None, 1024)]
)
def test_a_range_ends_at_a_declared_bound_but_not_at_a_distant_guard(declared, guarded, top, monkeypatch):
    a, b = random((4, 8), (8, 6))
    torch._dynamo.mark_dynamic(a, 0, **({"min": 2, "max": declared} if declared else {}))
    (row,) = found(lambda a, b: a @ b if guarded is None or len(a) <= guarded else a, [a, b], monkeypatch)
    assert row.workload["m"] == {"min": 1, "max": top}


def test_a_layer_that_cannot_be_a_range_puts_no_bound_on_its_batch():
    run, weights = compiled(functional.conv1d), torch.randn(3, 2, 3)
    for batch in (20, 100):
        x = torch.randn(batch, 2, 7)
        torch._dynamo.mark_dynamic(x, (0, 2))
        assert_near(run(x, weights), functional.conv1d(x, weights))
    assert [row.reason for row in warmtune.compile_report().rows] == ["its length varies, and cannot be a range"]


def test_training_on_a_varying_batch_leaves_only_the_gradient_of_the_weights():
    model = torch.nn.Linear(8, 6, bias=False)
    run = compiled(model, dynamic=True)
    for batch in (3, 7):
        x = torch.randn(batch, 5, 8)
        for got, wanted in zip(gradients(model, run, x), gradients(model, model, x), strict=True):
            assert_near(got, wanted)
    outcomes = [row.workload["m"] if row.swapped else row.reason for row in warmtune.compile_report().rows]
    assert outcomes == [{"min": 1, "max": 1024}, "its k varies, and cannot be a range", {"min": 1, "max": 1024}]


@pytest.mark.parametrize(
    ("after", "is_charged"),
    [
        (lambda y, other: y, True),
        (lambda y, other: functional.linear(y.view(2, 2, 6), other, other[:, 0]), True),
        (lambda y, other: y * other, False),
        (lambda y, other: y.mean(1), False),
    ],
)
def test_pytorch_is_charged_for_an_activation_only_if_inductor_cannot_fuse_it(after, is_charged, monkeypatch):
    layers, find = [], compiling.find_layers
    monkeypatch.setattr(compiling, "find_layers", lambda graph, **given: layers.extend(find(graph, **given)) or [])
    compiled(lambda a, b, other: after((a @ b).relu(), other))(*random((4, 8), (8, 6), (4, 6)))
    assert (layers[0].workload["epilogue"], layers[0].saves_a_pass) == (["relu"], is_charged)


@pytest.mark.parametrize(("make", "strides"), [(lambda x: x.mT.exp(), [6, 1]), (lambda x: x.mT, [1, 4])])
def test_a_residual_is_timed_with_a_copy_only_if_inductor_cannot_choose_its_layout(make, strides, monkeypatch):
    layouts = []
    monkeypatch.setattr(Race, "terms", property(lambda race: layouts.append(race._layout("residual")) or repr(layouts)))
    inputs = random((4, 8), (8, 6), (6, 4))

    def function(a, b, x):
        return a @ b + make(x)

    assert_near(compiled(function)(*inputs), function(*inputs))
    assert (swapped(), layouts) == ([("matmul", "residual")], [([4, 6], strides)])


def test_projections_in_another_order_are_not_taken_for_a_joint_one(monkeypatch):
    def function(x):
        q, v, k = x.view(2, 5, 3, 2, 8).permute(2, 0, 3, 1, 4)
        return attend(q, k, v)

    (row,) = found(function, random((2, 5, 48)), monkeypatch)
    assert (row.workload["layout"], row.workload.get("joint_qkv")) == ("BSHD", None)


def test_a_swap_that_gives_other_numbers_is_not_made(monkeypatch):
    monkeypatch.setitem(epilogues._NAMED, "relu(x)", "silu")
    a, b = random((4, 8), (8, 6))
    assert_near(compiled(lambda a, b: (a @ b).relu())(a, b), (a @ b).relu())
    assert not swapped()
    assert "its output differs from PyTorch's" in warmtune.compile_report().rows[0].reason


def test_a_fault_in_reading_a_graph_leaves_it_to_inductor(monkeypatch):
    monkeypatch.setattr(compiling, "find_layers", lambda graph, **_: {}["val"])
    a, b = random((4, 8), (8, 6))
    with pytest.warns(UserWarning, match=r"the graph could not be read: KeyError\('val'\)"):
        assert_near(compiled(torch.mm)(a, b), a @ b)
