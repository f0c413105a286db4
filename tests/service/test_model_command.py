"""`warmtune model`, from an ONNX file to a folder that runs, with real tuning on the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from service.cli.model_report import summary
from service.cli.model_schedules import recorded_schedules
from service.problems import ProblemError
from tests.fixtures import GPU
from tests.tuner.models.small_models import cnn, transformer
from tuner.ops import parse_workload
from warmtune import Model
from warmtune._runtime.bundle import read_manifest


def warmtune(home, *arguments):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("WARMTUNE_")}
    return subprocess.run(
        [sys.executable, "-m", "service", "model", *map(str, arguments)],
        env=environment | {"WARMTUNE_HOME": str(home / "home")},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )


def test_a_cnn_is_tuned_compiled_and_checked_and_a_second_run_searches_nothing(tmp_path):
    arguments = (cnn(tmp_path / "cnn.onnx"), "--device", "cpu", "--max-trials", 8, "-o", tmp_path / "out")
    first = warmtune(tmp_path, *arguments)
    assert first.returncode == 0, first.stderr
    rows = {line.split("  ")[0]: line.split()[-1] for line in first.stdout.splitlines() if line}
    assert rows["conv2d 2×5×5 16→16 1×1 NHWC float32 constant bias residual relu"] == "yes"
    assert [tuned for label, tuned in rows.items() if "max(" in label] == ["yes"]
    assert rows["mean 2×1×1×16"] == "no"
    assert "against ONNX Runtime" in first.stdout
    assert "of the model's time is in tuned kernels" in first.stdout.splitlines()[0]

    report = json.loads(warmtune(tmp_path, *arguments, "--json").stdout)
    assert (report["trials"], report["tuned_flops_share"], report["error"]) == (0, 1.0, None)
    assert max(report["errors"].values()) < 1e-5
    assert report["tuned_time_share"] == pytest.approx(sum(row["share"] for row in report["layers"] if row["tuned"]))
    assert "is slower: it takes 2.00× as long" in summary(report | {"latency_us": 2 * report["onnx_runtime_us"]})[2]

    earlier = read_manifest(tmp_path / "out")
    (tmp_path / "out" / earlier.schedules[0].library).write_bytes(b"damaged")  # This one must come from the store.
    again = warmtune(tmp_path, *arguments, "--schedules", tmp_path / "out", "--json")
    assert (again.returncode, json.loads(again.stdout)["id"]) == (0, None), again.stderr
    assert read_manifest(tmp_path / "out").schedules == earlier.schedules
    other = parse_workload({"op": "matmul", "m": 1, "n": 2, "k": 3})
    with pytest.raises(ProblemError, match="records no schedule for matmul 1×2×3"):
        recorded_schedules(tmp_path / "out", [other], earlier.device)
    with pytest.raises(ProblemError, match="was built for"):
        recorded_schedules(tmp_path / "out", [], GPU)


def test_a_transformer_block_is_compiled_for_two_shapes_that_share_their_weights(tmp_path):
    tokens = np.arange(18).reshape(2, 9)
    np.savez(tmp_path / "samples.npz", tokens=tokens, mask=np.ones_like(tokens))
    shapes = ("--shape", "tokens=1,5", "--shape", "tokens=2,9", "--shape", "tokens=1,5")
    options = ("--device", "cpu", "--max-trials", 8, "--json", "--inputs", tmp_path / "samples.npz")
    done = warmtune(tmp_path, transformer(tmp_path / "block.onnx"), *shapes, *options, "-o", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    short = json.loads(done.stdout)
    (long,) = short["other_shapes"]
    assert (short["shapes"]["mask"], long["shapes"]["mask"]) == ([1, 5], [2, 9])
    assert sum(layer["count"] for layer in long["layers"] if layer["tuned"]) == 8
    assert len(long["errors"]) == 2
    assert max(*short["errors"].values(), *long["errors"].values()) < 1e-5
    stored = [tensor.shape for tensor in read_manifest(tmp_path / "out").weights]
    assert sorted(stored) == [(32, 32), (32, 64), (50, 32), (64, 32), (96, 32)]

    model = Model(tmp_path / "out")
    assert model.shapes == [{"tokens": shape, "mask": shape} for shape in ((1, 5), (2, 9))]
    mask = (np.arange(9) < 5) * np.ones_like(tokens)
    padded, cut = (model(tokens=tokens[rows], mask=mask[rows]) for rows in (np.s_[:], np.s_[:1, :5]))
    for name in cut:
        np.testing.assert_allclose(padded[name][:1, :5], cut[name], atol=1e-4)
        np.testing.assert_array_equal(np.from_dlpack(model.for_shapes(tokens=(2, 9)).outputs[name]), padded[name])
    with pytest.raises(ValueError, match=r"not compiled for tokens \[1, 9\].*but for tokens \[1, 5\] and mask"):
        model(tokens=tokens[:1], mask=mask[:1])


def test_a_dry_run_prints_workloads_and_touches_no_store(tmp_path):
    done = warmtune(tmp_path, cnn(tmp_path / "cnn.onnx"), "--dry-run", "--dtype", "float16")
    assert [parse_workload(json.loads(line)).dtype for line in done.stdout.splitlines()] == ["float16"] * 6
    assert "not tuned: 1 × mean" in done.stderr
    assert not (tmp_path / "home").exists()


def test_bad_input_is_one_line_and_exit_status_2(tmp_path):
    path = cnn(tmp_path / "cnn.onnx", batch="N")
    for options, cause in [
        ((), "--shape image=1,3,20,20"),
        (("--shape", "image=0"), "positive sizes"),
        ([f"--shape={name}=1" for name in "aabbb"], "a is given 2 shapes and another input 3"),
        ([f"--shape=image={size + 1},3,20,20" for size in range(17)], "a folder holds up to 16"),
        (("--shape", "image=1,3,20,20", "--inputs", path), "is not an .npz file"),
    ]:
        done = warmtune(tmp_path, path, "-o", tmp_path / "out", *options)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)
        assert cause in done.stderr
    assert not (tmp_path / "out").exists()
