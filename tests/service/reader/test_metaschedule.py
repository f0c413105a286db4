"""MetaSchedule logs: those that this TVM writes for its own operators, and real ones where they are at hand."""

import base64
import gzip
import json
from pathlib import Path

import pytest
import tvm
from tvm import te, topi

from history_db.search import outside
from service.reader import read_workloads
from service.reader.metaschedule import RECORDS, WORKLOADS, read_log
from service.reader.skipped import Skipped
from tests.fixtures import CPU, GPU, matmul
from tuner.kernels.space import KernelSpace
from tuner.ops import parse_workload
from tuner.search.seeds import choose_seeds

LOGS = Path(__file__).parents[4] / "shared/data"
IMAGE = {"op": "conv2d", "batch": 2, "height": 12, "width": 10, "in_channels": 4, "out_channels": 8}
NCHW, NHWC = (2, 4, 12, 10), (2, 12, 10, 4)


def gelu(x):
    return x * (0.5 + topi.erf(x * 0.5**0.5) * 0.5)


def silu(x):
    return x * topi.sigmoid(x)


def entry(compute, *shapes, dtype="float32"):
    inputs = [te.placeholder(shape, dtype, f"p{place}") for place, shape in enumerate(shapes)]
    out = compute(*inputs)
    function = te.create_prim_func([*inputs, out if out.dtype == dtype else topi.cast(out, dtype)])
    text = tvm.ir.save_json(tvm.IRModule({"main": function})).encode()
    return json.dumps(["0", base64.b64encode(len(text).to_bytes(8, "little") + text).decode()])


def log(folder, workloads, records=()):
    (folder / WORKLOADS).write_text("\n".join(workloads))
    (folder / RECORDS).write_text("\n".join(records))
    skipped = Skipped()
    return read_log(folder, skipped), "\n".join(skipped.sentences())


def record(index, seconds, rows=32):
    tiles = ((2, 2, 2, 4), (1, 2, 2, 16), (4, 16))
    trace = [
        ["GetSBlock", [], ["T_matmul_NN", "main"], ["b0"]],
        ["Annotate", ["b0", '"SSRSRS"'], ["meta_schedule.tiling_structure"], []],
        ["GetLoops", ["b0"], [], ["l0", "l1", "l2"]],
        *(["SamplePerfectTile", [f"l{axis}"], [len(tile), 64], []] for axis, tile in enumerate(tiles)),
    ]
    decisions = [[3 + axis, tile] for axis, tile in enumerate(tiles)]
    arguments = [["TENSOR", "float32", [size, 64]] for size in (rows, 64, rows)]
    return json.dumps([index, [[trace, decisions], seconds, {"kind": "llvm", "num-cores": 2}, arguments]])


def plain_matmul():
    return entry(topi.nn.matmul, (32, 64), (64, 64))


@pytest.mark.parametrize(
    ("compute", "shapes", "fields"),
    [
        (lambda a, b: topi.nn.matmul(a, b, transpose_a=True), [(6, 4), (6, 8)], matmul(4, 8, 6, transpose_a=True)),
        (topi.nn.batch_matmul, [(3, 4, 6), (3, 8, 6)], matmul(4, 8, 6, batch=3, transpose_b=True)),
        (
            lambda a, b, c: gelu(topi.nn.dense(a, b) + c),
            [(8, 6), (8, 6), (8,)],
            matmul(8, 8, 6, transpose_b=True, epilogue=["bias", "gelu"]),
        ),
        (
            lambda x, w, r: topi.nn.relu(topi.nn.conv2d_nchw(x, w, (2, 1), (1, 0, 2, 1), (1, 2))) + r,
            [NCHW, (8, 4, 3, 2), (2, 8, 7, 9)],
            IMAGE
            | {"kernel": [3, 2], "stride": [2, 1], "padding": [1, 0, 2, 1], "dilation": [1, 2]}
            | {"epilogue": ["relu", "residual"]},
        ),
        (
            lambda x, w, c: silu(topi.nn.conv2d_nhwc(x, w, 2, 0, 1) + c),
            [NHWC, (1, 1, 4, 8), (8,)],
            IMAGE | {"kernel": 1, "stride": 2, "layout": "NHWC", "epilogue": ["bias", "silu"]},
        ),
        (
            lambda x, w: topi.nn.group_conv2d_nchw(x, w, 1, 1, 1, 2),
            [NCHW, (8, 2, 3, 3)],
            IMAGE | {"kernel": 3, "padding": 1, "groups": 2},
        ),
        (
            lambda x, w: topi.clip(topi.nn.depthwise_conv2d_nchw(x, w, 1, 1, 1), 0, 6),
            [NCHW, (4, 2, 3, 3)],
            IMAGE | {"kernel": 3, "padding": 1, "groups": 4, "epilogue": ["relu6"]},
        ),
        (
            lambda x, w: topi.nn.conv2d_winograd_nhwc(x, w, 1, 1, 1, str(x.dtype)),
            [NHWC, (3, 3, 4, 8)],
            IMAGE | {"kernel": 3, "padding": 1, "layout": "NHWC"},
        ),
        (
            lambda x, w: topi.nn.conv2d_winograd_nchw(x, w, 1, 0, 1, str(x.dtype), pre_computed=True),
            [NCHW, (6, 6, 4, 8)],
            IMAGE | {"kernel": 3, "constant_weights": True},
        ),
        (topi.nn.softmax, [(2, 5, 7)], {"op": "softmax", "rows": 10, "cols": 7}),
        (
            lambda x, g, b: topi.nn.layer_norm(x, g, b, [-1], 1e-12),
            [(5, 7), (7,), (7,)],
            {"op": "layer_norm", "rows": 5, "cols": 7, "eps": 1e-12},
        ),
        (
            lambda x, g: topi.nn.rms_norm(x, g, [-1], 1e-6),
            [(5, 7), (7,)],
            {"op": "rms_norm", "rows": 5, "cols": 7, "eps": 1e-6},
        ),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_workload_is_recovered_from_the_function(tmp_path, compute, shapes, fields, dtype):
    logged, skipped = log(tmp_path, [entry(compute, *shapes, dtype=dtype)])
    assert ([each.workload for each in logged], skipped) == ([parse_workload(fields | {"dtype": dtype})], "")


@pytest.mark.parametrize(
    ("compute", "shapes", "reason"),
    [
        (lambda a, b: topi.tanh(topi.nn.dense(a, b)), [(4, 6), (8, 6)], "is no epilogue"),
        (lambda a, b, c: topi.nn.dense(a, b) + c, [(8, 6), (8, 6), (8, 1)], "is no epilogue"),
        (lambda a, b: topi.transpose(topi.nn.dense(a, b)), [(8, 6), (8, 6)], "is no epilogue"),
        (lambda a, b: topi.nn.dense(topi.exp(a), b), [(4, 6), (8, 6)], "comes before its matmul"),
        (lambda x, w: topi.nn.conv2d_transpose_nchw(x, w, (2, 2), 0, "float32", (0, 0)), [NCHW, (4, 8, 2, 2)], "plain"),
        (lambda x: topi.nn.softmax(x, 0), [(7, 7)], "not along the last axis"),
        (lambda x: topi.nn.softmax(x * 0.125), [(7, 7)], "fused with other operators"),
        (lambda x, g: topi.nn.rms_norm(topi.exp(x), g, [-1]), [(5, 7), (7,)], "fused with other operators"),
        (topi.exp, [(4,)], "not one matmul"),
    ],
)
def test_what_only_resembles_a_workload_is_skipped_with_the_reason(tmp_path, compute, shapes, reason):
    logged, skipped = log(tmp_path, [entry(compute, *shapes)])
    assert logged == [] and reason in skipped


def test_damaged_lines_cost_only_themselves(tmp_path):
    records = [record(1, [3e-6, 5e-6]), record(1, [1e10]), record(0, [1e-6]), record(-1, [1e-6]), record(1, [1])[:50]]
    records.append(record(1, [1e-6], rows=7))
    (logged,), skipped = log(tmp_path, [plain_matmul()[:900], "a stray line", plain_matmul()], records)
    assert (logged.device, logged.latency_us) == ("llvm 2 cores", pytest.approx(4.0))
    assert logged.configs[0][1].knobs == {"tile_m": 16, "tile_n": 64, "tile_k": 16, "register_m": 4, "register_n": 2}
    for part in ("line 1 of database_workload", "line 2 of database_tuning", "lines 3, 4 of", "line 5 of", "belong"):
        assert part in skipped
    (tmp_path / RECORDS).unlink()
    (tmp_path / f"{RECORDS}.gz").write_bytes(gzip.compress("\n".join(records).encode())[:-20])
    assert read_log(tmp_path, Skipped()) == [logged]


def test_a_logged_result_seeds_a_search_and_is_never_an_answer(tmp_path, store):
    (logged,), _ = log(tmp_path, [plain_matmul()], [record(0, [4e-6])])
    with store.database.write() as connection:
        assert [outside.add(connection, logged) for _ in range(2)] == [True, False]
        assert outside.neighbours(connection, logged.workload, GPU) == ()
        near = outside.neighbours(connection, logged.workload, CPU)
    (seed,) = choose_seeds(KernelSpace(logged.workload, CPU), near, None)
    assert (seed.family, seed.knobs["register_n"]) == ("cpu_gemm", 2)
    assert store.lookup(matmul(32)).status_code == 404
    assert [used["device"] for used in store.tune(matmul(32))["seeds"]] == ["cpu-metaschedule-log-avx2-x2"]
    found = store.lookup(matmul(32)).json()
    assert (found["schedule"]["latency_us"], found["outside"][0]["latency_us"]) == (10.0, 4.0)


@pytest.mark.skipif(not LOGS.is_dir(), reason="the logs of other people are not part of the project")
def test_real_logs_of_an_old_and_the_current_tvm():
    (current,) = read_log(LOGS / "metaschedule-0.27-cpu", Skipped())
    assert current.workload.label == "conv2d 1×28×28 128→128 3×3 NCHW float32" and current.workload.padding == (1,) * 4
    assert len(current.configs) == outside.MAX_CONFIGS
    labels = [workload.label for workload in read_workloads(str(LOGS / "metaschedule-a100"))]
    assert len(labels) == 17
    assert {
        "conv2d 1×224×224 3→64 7×7/2 NCHW float32 bias relu",
        "conv2d 1×7×7 512→512 3×3 NCHW float32 constant bias residual relu",
        "matmul 1×1000×512 NT float32 bias",
        "softmax 1×1000 float32",
    } <= set(labels)
