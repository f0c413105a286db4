"""The checks and the timer on a GPU. A generic binary goes wrong on demand when it is told the wrong sizes."""

import itertools
import shutil
import statistics
from pathlib import Path

import pytest

from tests.tuner.faults import local_gpu
from tuner.devices.roofline import floor_us
from tuner.execution.executor import LiveExecutor
from tuner.execution.measuring.messages import Case, Request
from tuner.kernels.nvrtc import compile_cubin
from tuner.kernels.space import KernelSpace
from tuner.ops import parse_workload
from tuner.records import Budget
from tuner.task import Task
from tuner.tune import Tuner

WORKLOAD = parse_workload({"op": "matmul", "m": 512, "n": 512, "k": 512, "transpose_b": True, "dtype": "float16"})


@pytest.fixture(scope="module")
def tuner(tmp_path_factory):
    with Tuner(local_gpu(), tmp_path_factory.mktemp("home")) as tuner:
        tuner.wait_ready()
        yield tuner


@pytest.fixture(scope="module")
def built(tuner):
    """A rig, a working generic kernel, and its sizes by name."""
    space = KernelSpace(WORKLOAD, tuner.local.device)
    config = next(c for c in space.sample() if c.family == "mma" and c.knobs["split_k"] == 1)
    with LiveExecutor(tuner.pools, space, None) as executor:
        assert executor.compile(config).result().status == "ok"
        yield executor, executor.kernel(config, generic=True), space.plan(config).runtime_params


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_120"])
def test_the_checking_kernels_compile(arch):
    pytest.importorskip("cuda.bindings")
    source = (Path(__file__).parents[2] / "tuner/execution/measuring/checks.cu").read_text()
    assert all(name in compile_cubin(source, arch)[0] for name in (b"gather", b"scan", b"flush"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("lie", "status", "cause"),
    [({"m": 511}, "wrong", "512 of 262,144 outputs"), ({"k": 496}, "wrong", "are off"), ({"m": 2**20}, "crash", "")],
)
def test_a_faulty_kernel_fails_alone(built, lie, status, cause):
    executor, kernel, sizes = built
    faulty = kernel._replace(sizes=tuple({**sizes, **lie}.values()))
    before, bad, after = (executor.compare([each]).result().measurements[0] for each in (kernel, faulty, kernel))
    assert (before.status, bad.status, after.status) == ("ok", status, "ok"), (before, bad, after)
    assert cause in bad.message


@pytest.mark.gpu
def test_identical_kernels_time_alike_and_above_the_roofline(built):
    executor, kernel, _ = built
    twin = kernel._replace(workspace_bytes=kernel.workspace_bytes + 64)
    first, second = (statistics.median(m.samples_us) for m in executor.compare([kernel, twin]).result().measurements)
    assert first == pytest.approx(second, rel=0.02)
    assert first > floor_us(executor.space.device, WORKLOAD)


@pytest.mark.gpu
def test_modules_and_inputs_do_not_pile_up_on_the_device(tuner, built, tmp_path):
    """A leak shows in every stretch. Memory that other processes free can hide it, so run this alone to be sure."""
    nvml, (_, kernel, _) = pytest.importorskip("pynvml"), built
    nvml.nvmlInit()
    gpus = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
    used_bytes = []
    for number in range(5001):
        copy = Path(shutil.copy(kernel.path, tmp_path / f"{number}.so"))
        asked = Request(Case(WORKLOAD, number // 20), (kernel._replace(path=copy),), 60.0, best_us=1e-3)
        assert tuner.pools.measurer.submit(asked).result().measurements[0].status == "ok"
        copy.unlink()
        if number % 500 == 0:
            used_bytes.append(sum(nvml.nvmlDeviceGetMemoryInfo(gpu).used for gpu in gpus))
    assert min(after - before for before, after in itertools.pairwise(used_bytes)) <= 0, used_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["xgboost", "genetic"])
def test_a_job_gives_a_winner_without_a_failure(tuner, strategy):
    trials = []
    workload = WORKLOAD.model_copy(update={"constant_weights": strategy == "genetic"})
    result = tuner.run(Task(workload, strategy, Budget(max_trials=24)), trials.extend)
    assert {trial.message for trial in trials} == {""}
    least = {"xgboost": 6, "genetic": 20}[strategy]  # the trials that each waits for if its seeds agree
    assert len(trials) == 24 or (result.stop_reason == "converged" and least < len(trials) < 24)
    assert "__global__" in result.winner.source
