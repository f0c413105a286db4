"""`warmtune model`, from an ONNX file to a folder that runs, with real tuning on the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from service.cli.model_report import summary
from service.cli.model_schedules import recorded_schedules
from service.problems import ProblemError
from tests.fixtures import GPU
from tests.tuner.models.small_models import cnn, transformer
from tuner.ops import parse_workload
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


def test_a_transformer_block_is_tuned_compiled_and_checked(tmp_path):
    options = ("--shape", "tokens=2,9", "--device", "cpu", "--max-trials", 8, "--json", "-o", tmp_path / "out")
    done = warmtune(tmp_path, transformer(tmp_path / "block.onnx"), *options)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert sum(layer["count"] for layer in report["layers"] if layer["tuned"]) == 8
    assert len(report["errors"]) == 2
    assert max(report["errors"].values()) < 1e-5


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
        (("--shape", "image=1,3,20,20", "--shape", "image=2,3,20,20"), "image is given both"),
        (("--shape", "image=1,3,20,20", "--inputs", path), "is not an .npz file"),
    ]:
        done = warmtune(tmp_path, path, "-o", tmp_path / "out", *options)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)
        assert cause in done.stderr
    assert not (tmp_path / "out").exists()
