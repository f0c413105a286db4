"""A range's library gives the right answer at every size, and refuses all others."""

import random

import numpy as np
import pytest

from tests.ranges.libraries import Library, random_covering
from tests.tuner.kernels.cuda_check import H100, local_gpu
from tuner.kernels.space import KernelSpace
from tuner.ops import OPERATORS, Ranged, parse_workload
from tuner.ops.lib import symbolic
from tuner.ranges import sizes as spacing
from tuner.ranges.covering import EXHAUSTIVE, Covering, RangeError, cover
from tuner.ranges.paths import _evaluate
from tuner.ranges.records import Piece
from tuner.records import Config
from warmtune._runtime.detect import local_devices
from warmtune._runtime.signature import RANGED_FIELDS
from warmtune._runtime.views import view

CPU = local_devices()[-1].device
needs_gpu = pytest.mark.skipif(local_gpu() is None, reason="there is no GPU")
RANGEABLE = [each for each in dict.fromkeys(OPERATORS.values()) if set(RANGED_FIELDS) & set(each.model_fields)]
LINEAR = {"op": "matmul", "m": "1..200", "n": 96, "k": 64, "transpose_b": True, "constant_weights": True}
DECODE = {"op": "attention", "batch": "1..3", "heads": 4, "kv_heads": 2, "q_len": 1, "kv_len": "1..150", "head_dim": 32}
DECODE |= {"page_size": 16, "kv_lengths": True, "dtype": "float16"}
PREFILL = {"op": "attention", "heads": 2, "q_len": "1..100", "head_dim": 32, "causal": True, "window": 40}
PREFILL |= {"mask": [1, 1, "1..100"], "dtype": "bfloat16"}


def random_range(operator, rng, most_flops=np.inf):
    names = [name for name in RANGED_FIELDS if name in operator.model_fields]
    while True:
        fields = dict(operator.random(rng))
        for name in rng.sample(names, min(len(names), rng.choice((1, 2)))):
            fields[name] = {"min": 1, "max": max(fields.get(name) or 1, 3)}
        try:
            ranged = parse_workload(fields)
        except ValueError:
            continue
        if max(ranged.flops, 10 * ranged.nbytes) < most_flops and not ranged.why_untestable:
            return ranged


def check_boundaries(fields, device, folder, family=None, *, gpu=False, seed=0):
    ranged, rng = fields if isinstance(fields, Ranged) else parse_workload(fields), random.Random(seed)
    covering = random_covering(ranged, device, rng, family)
    library, boundaries = Library(covering, folder, gpu=gpu), sorted(covering.boundaries())
    for sizes in {*rng.sample(boundaries, min(len(boundaries), 6)), *(spacing.ragged(ranged, rng) for _ in range(3))}:
        library.check(sizes)


def traced_plan(covering, sizes):
    """What the dispatcher would work out: the config and the runtime parameters of the first path that holds."""
    named = {name: np.array([size]) for name, size in covering.ranged.named(sizes).items()}
    for up_to, config, paths in covering.pieces:
        for path in paths if spacing.is_within(sizes, up_to) else ():
            values, holds = _evaluate(path.steps or {}, named)
            if holds[0] and (path.steps is not None or path.first == sizes):
                params = {name: int(values[v][0]) if isinstance(v, str) else v for name, v in path.params.items()}
                return config, path.kernel.plan.static_params, params
    raise AssertionError(f"no path takes {sizes}")


@pytest.mark.parametrize("device", [CPU, H100], ids=["cpu", "cuda"])
@pytest.mark.parametrize("operator", RANGEABLE, ids=lambda each: each.names()[0])
def test_the_traced_plans_equal_the_planners_own(operator, device):
    rng = random.Random(1)
    ranged = random_range(operator, rng)
    covering = random_covering(ranged, device, rng)
    for sizes in (spacing.ragged(ranged, rng) for _ in range(20)):
        config, static, params = traced_plan(covering, sizes)
        kernel = KernelSpace(ranged.at(sizes), device).kernel(config)
        assert (static, params) == (kernel.plan.static_params, kernel.runtime_params)
        assert kernel.plan.workspace_bytes <= covering.workspace_bytes


@pytest.mark.parametrize("device", [CPU, H100], ids=["cpu", "cuda"])
@pytest.mark.parametrize(
    "operator", [each for each in RANGEABLE if "m" in each.model_fields], ids=lambda e: e.names()[0]
)
def test_a_long_range_of_m_needs_few_paths(operator, device):
    """A planner that hashes m, or passes it to `math`, would need a path for each size."""
    ranged = parse_workload({**operator.examples[0], "m": "1..1000000"})
    space = KernelSpace(ranged.at((4096,)), device)
    for config in {config.family: config for config in space.sample()}.values():
        covering = Covering(ranged, device)
        assert covering.add((4096,), config) and len(covering.paths) < 60, config


def test_two_long_ranges_are_covered_from_a_sample_of_their_sizes():
    fields = {"op": "attention", "heads": 8, "kv_heads": 2, "q_len": "1..128", "kv_len": "1..16384", "head_dim": 64}
    ranged, rng = parse_workload(fields | {"dtype": "float16", "causal": True}), random.Random(0)
    assert np.prod(ranged.most) > EXHAUSTIVE
    covering = random_covering(ranged, H100, rng, "attention_wgmma")
    for sizes in (spacing.ragged(ranged, rng) for _ in range(60)):
        config, _, params = traced_plan(covering, sizes)
        assert params == KernelSpace(ranged.at(sizes), H100).kernel(config).runtime_params


def test_a_trace_is_limited_by_whatever_reads_a_size():
    def sizes_served(code):
        with symbolic.tracing({"m": 6}) as (trace, sizes):
            code(sizes["m"])
        return (1 + np.flatnonzero(_evaluate(trace.steps, {"m": np.arange(1, 13)})[1])).tolist()

    assert sizes_served(lambda m: 2.0 * m / 3 + m // 4) == list(range(1, 13))
    assert sizes_served(lambda m: min(m, 4)) == list(range(5, 13))
    assert sizes_served(lambda m: symbolic.gcd(m, 4) == 2) == [2, 6, 10]
    assert sizes_served(lambda m: isinstance(m, int) and m == 1) == list(range(2, 13))
    assert sizes_served(lambda m: range(m // 4)) == [4, 5, 6, 7]
    for code in (lambda m: m in {1, 2}, float, str, lambda m: f"{m}"):
        assert sizes_served(code) == [6]


@pytest.mark.parametrize(
    "fields", [DECODE, PREFILL | {"q_len": "60..100", "mask": [1, 1, 100]}], ids=["decode", "prefill"]
)
def test_cpu_libraries(fields, tmp_path):
    check_boundaries(fields, CPU, tmp_path)


@pytest.mark.parametrize(("fields", "family"), [(LINEAR | {"dtype": "float16"}, "wgmma")], ids=["linear"])
def test_emulated_libraries(fields, family, tmp_path):
    check_boundaries(fields, H100, tmp_path, family)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("operator", RANGEABLE, ids=lambda each: each.names()[0])
def test_gpu_libraries_of_every_operator(operator, seed, tmp_path):
    rng = random.Random(seed)
    ranged = random_range(operator, rng, 3e8)
    family = rng.choice(list(KernelSpace(ranged.largest, local_gpu()).families))
    check_boundaries(ranged, local_gpu(), tmp_path, family, gpu=True, seed=seed)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("family", ["attention_wgmma", "attention_mma"])
@pytest.mark.parametrize("fields", [DECODE, PREFILL], ids=["decode", "prefill"])
def test_gpu_libraries_of_attention(fields, family, tmp_path):
    check_boundaries(fields, local_gpu(), tmp_path, family, gpu=True)


def test_the_library_itself_refuses_other_sizes_and_shapes(tmp_path):
    ranged = parse_workload({"op": "rms_norm", "rows": "4..50", "cols": 16})
    library = Library(random_covering(ranged, CPU, random.Random(0)), tmp_path)
    memory = np.zeros(2**16, np.float32)

    def call(x, gamma=(16,), out=None, dtype="float32"):
        shapes = ((x, dtype), (gamma, "float32"), (out or x, "float32"), (library.signature.workspace.shape, "uint8"))
        library.module["main"](*(view(memory.ctypes.data, *each, "cpu", 0) for each in shapes))

    call((4, 16)), call((50, 16))
    for given, message in [
        ({"x": (51, 16)}, r"rows is 51, outside the range 4\.\.50"),
        ({"x": (3, 16)}, r"rows is 3, outside the range 4\.\.50"),
        ({"x": (8, 17)}, "axis 1 of x must have the extent 16, not 17"),
        ({"x": (8, 16), "out": (7, 16)}, "axis 0 of out must have the extent 8, not 7"),
        ({"x": (128,)}, "x must have 2 axes, not 1"),
        ({"x": (8, 16), "dtype": "float16"}, "float32"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call(**given)
    with pytest.raises(TypeError, match="expected 4 tensors, not 1"):
        library.module["main"](1)


@pytest.mark.parametrize("config", [Config.of("gone", {}), Config.of("cpu_rowwise", {"threaded": 7})])
def test_stored_pieces_that_no_longer_fit_are_refused(config):
    with pytest.raises(RangeError, match="none of its configs fits softmax 1×8"):
        cover(parse_workload({"op": "softmax", "rows": "1..9", "cols": 8}), CPU, [Piece((("rows", 9),), config)])
