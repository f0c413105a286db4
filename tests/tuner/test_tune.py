"""Whole jobs on the CPU, with the real compiler and real timings."""

import dataclasses
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.tuner.faults import CPU, SMALL, alive, descendants, eventually, faulty_library
from tuner.execution.compiling import cache
from tuner.execution.executor import LiveExecutor
from tuner.execution.measuring.messages import Measurement
from tuner.kernels.space import KernelSpace
from tuner.learning.starter import Starter
from tuner.ops import parse_workload
from tuner.ops.lib import reference
from tuner.records import Budget, Config, Trial
from tuner.search.final_selection import FinalSelection
from tuner.task import Neighbour, Task
from tuner.tune import KernelError, Tuner


@pytest.fixture(scope="module")
def tuner(tmp_path_factory):
    with Tuner(CPU, tmp_path_factory.mktemp("home"), starter=False) as tuner:
        yield tuner


def run(tuner, workload=SMALL, trials=3, seconds=120, cancelled=lambda trials: False, **fields):
    found, used = [], []
    task = Task(workload, budget=Budget(trials, seconds), **fields)
    return tuner.run(task, found.extend, lambda: cancelled(found), used.extend), found, used


def remembering(workload, *configs):
    trials = (Trial(config, 1, "model", "ok", 1.0 + place / 100, 0.0) for place, config in enumerate(configs))
    return (Neighbour(workload, CPU.device, 0.0, tuple(trials)),)


def entry(tuner, workload, config, *, generic=False):
    return tuner.pools.binaries / f"{KernelSpace(workload, CPU.device).kernel(config).binary_key(generic=generic)}.so"


@pytest.mark.parametrize("strategy", ["xgboost", "genetic"])
def test_the_winner_is_a_library_that_gives_right_answers(tuner, strategy, tmp_path):
    import tvm

    sizes = {"height": 9, "width": 9, "in_channels": 5, "out_channels": 7, "kernel": 3}
    workload = parse_workload({"op": "conv2d", **sizes, "epilogue": ["bias", "relu"], "constant_weights": True})
    result, trials, _ = run(tuner, workload, trials=4, strategy=strategy)
    assert (result.stop_reason, result.improved, len(trials)) == ("max_trials", True, 4)
    assert len({trial.config for trial in trials if trial.status == "ok"}) == 4
    assert trials[0].elapsed_s <= trials[-1].elapsed_s <= result.seconds
    assert result.phases_s.keys() == {"choosing", "compiling", "measuring", "finalists"}
    (tmp_path / "winner.so").write_bytes(result.winner.library)
    library = tvm.runtime.load_module(str(tmp_path / "winner.so"))
    inputs = reference.random_inputs(workload)
    data, weights, bias, out = map(tvm.runtime.tensor, (*inputs, np.zeros(workload.tensors[-1].shape, "float32")))
    packed, workspace = (
        tvm.runtime.empty((n,), "uint8") for n in (result.winner.packed_bytes, result.winner.workspace_bytes)
    )
    library["prepare"](weights, packed)
    library["main"](data, packed, bias, out, workspace)
    assert reference.mismatch(workload, inputs, out.numpy()) is None


def test_seeds_come_first_and_a_control_uses_neither_them_nor_the_cache(tuner):
    _, first, used = run(tuner)
    assert not used
    neighbours = remembering(SMALL, *(trial.config for trial in first))
    _, seeded, used = run(tuner, neighbours=neighbours, trials=2)
    assert [(trial.origin, trial.compile_s) for trial in seeded] == [("seed", 0)] * 2
    assert used == list(neighbours)
    cached = set(tuner.pools.binaries.iterdir())
    _, control, used = run(tuner, neighbours=neighbours, history=False, trials=2)
    assert not used and all(trial.origin != "seed" and trial.compile_s > 0 for trial in control)
    assert set(tuner.pools.binaries.iterdir()) == cached


@pytest.mark.parametrize(("fault", "status"), [("DROPS_A_TERM", "wrong"), ("CRASH", "crash")])
def test_a_faulty_candidate_costs_one_trial_and_is_never_the_winner(tmp_path, fault, status):
    config, *_, other = KernelSpace(SMALL, CPU.device).sample()
    # The shared tuner may have loaded the true binary already, since other shapes use it too.
    with Tuner(CPU, tmp_path / "home", starter=False) as tuner:
        run(tuner, neighbours=remembering(SMALL, other), trials=1)
        for generic in (False, True):
            cache.publish(faulty_library(tmp_path, fault), "", entry(tuner, SMALL, config, generic=generic))
        result, trials, _ = run(tuner, neighbours=remembering(SMALL, config, other), trials=2)
        assert [(trial.config, trial.status) for trial in trials] == [(config, status), (other, "ok")]
        assert result.winner.config == other
        with pytest.raises(KernelError, match=status):
            tuner.rebuild(SMALL, config)


def test_a_damaged_binary_is_rebuilt(tuner):
    config = KernelSpace(SMALL, CPU.device).sample()[-1]
    library = tuner.rebuild(SMALL, config).library
    entry(tuner, SMALL, config).write_bytes(library[:1000])
    assert len(tuner.rebuild(SMALL, config).library) == len(library)


def test_an_idle_tuner_compiles_the_starters_best_binaries_and_gives_way_at_once(tuner, monkeypatch):
    past = SMALL.model_copy(update={"epilogue": ("relu", "bias")})
    space = KernelSpace(past, CPU.device)
    configs = list({space.build(config): config for config in space.sample()}.values())[:3]
    tuner.wait_ready()
    monkeypatch.setattr(tuner, "_starter", Starter(remembering(past, *configs)))
    monkeypatch.setattr("tuner.execution.precompiling.BINARIES_A_RECORD", {"cpu": 2})

    assert not tuner.precompile(lambda: False)
    assert tuner.precompile()

    assert [entry(tuner, past, config, generic=True).exists() for config in configs] == [True, True, False]
    _, trials, _ = run(tuner, past.model_copy(update={"m": 48}), trials=2)
    assert [(trial.origin, trial.compile_s) for trial in trials] == [("seed", 0)] * 2


def test_the_caches_may_be_cleared_between_jobs(tuner):
    run(tuner, trials=1, history=False)
    for folder in list(tuner.pools.binaries.parent.iterdir()):
        shutil.rmtree(folder)
    result, trials, _ = run(tuner, trials=2)
    assert result.winner and [trial.status for trial in trials] == ["ok", "ok"]


def test_the_incumbent_stays_against_its_twin_and_yields_when_slow_or_broken(tuner, tmp_path):
    winner = run(tuner, trials=1)[0].winner
    again = {"neighbours": remembering(SMALL, winner.config), "trials": 1}
    assert not run(tuner, incumbent=winner, **again)[0].improved
    for fault in ("SLOW", "CRASH", "DROPS_A_TERM"):
        library = faulty_library(tmp_path, fault).read_bytes()
        incumbent = dataclasses.replace(winner, library=library, workspace_bytes=64, latency_us=1e6)
        assert run(tuner, incumbent=incumbent, **again)[0].improved


def test_a_lucky_trial_does_not_keep_a_faster_config_out_of_the_final(tuner, monkeypatch):
    space = KernelSpace(SMALL, CPU.device)
    configs = list({space.build(config): config for config in space.sample()}.values())[:4]
    with LiveExecutor(tuner.pools, space, tuner.pools.binaries) as executor:
        truth = {executor.kernel(config, generic=each): 9.0 for config in configs for each in (False, True)}
        truth |= {executor.kernel(configs[-1], generic=each): 5.0 for each in (False, True)}
        selection = FinalSelection(executor)
        monkeypatch.setattr(selection, "_compare", lambda kernels: {k: Measurement("ok", (truth[k],)) for k in kernels})
        winner = selection.decide(list(zip((4.0, 4.1, 4.2, 5.0), configs, strict=True))).winner
    assert winner.latency_us == 5.0


def test_a_resumed_job_repeats_nothing_and_counts_what_was_done(tuner):
    _, done, _ = run(tuner, trials=2)
    done = tuple(dataclasses.replace(trial, elapsed_s=50.0) for trial in done)
    result, more, _ = run(tuner, trials=3, done=done)
    assert len(more) == 1 and more[0].config not in {trial.config for trial in done}
    assert 50 < more[0].elapsed_s <= result.seconds


def test_a_cancel_ends_a_final_selection_that_hangs_and_frees_the_device(tuner, tmp_path, monkeypatch):
    monkeypatch.setattr("tuner.search.final_selection.GRACE_S", 0.2)
    monkeypatch.setattr("tuner.execution.executor._GRACE_S", {"cpu": 3600})
    hanging = dataclasses.replace(run(tuner, trials=1)[0].winner, library=faulty_library(tmp_path, "HANG").read_bytes())
    result, _, _ = run(tuner, trials=1, cancelled=bool, incumbent=hanging)
    assert (result.stop_reason, result.winner) == ("cancelled", None)
    assert run(tuner, trials=1)[0].winner is not None


def test_a_cancelled_job_keeps_its_best(tuner, monkeypatch):
    monkeypatch.setattr("tuner.search.final_selection.GRACE_S", 600)  # The host may be busy.
    result, trials, _ = run(tuner, trials=500, cancelled=bool)
    assert result.stop_reason == "cancelled"
    assert result.winner.config in {trial.config for trial in trials}


def test_a_job_with_no_time_still_gives_a_kernel(tuner):
    result, _, _ = run(tuner, trials=500, seconds=1e-6)
    assert result.stop_reason == "max_seconds" and result.winner


def test_a_space_smaller_than_the_budget_ends_the_job(tuner):
    workload = parse_workload({"op": "matmul", "m": 1, "n": 1, "k": 1})
    result, trials, _ = run(tuner, workload, trials=500)
    assert result.stop_reason == "exhausted"
    assert sorted(trial.config for trial in trials) == sorted(KernelSpace(workload, CPU.device).sample())


def test_jobs_share_a_tuner_and_one_that_raises_harms_no_other(tuner):
    def refuse(trials):
        raise LookupError("the job has moved on")

    with ThreadPoolExecutor() as threads:
        failing = threads.submit(tuner.run, Task(SMALL), refuse)
        others = [threads.submit(run, tuner, seed=seed, trials=2) for seed in (1, 2)]
        assert all(other.result()[0].winner for other in others)
        assert isinstance(failing.exception(), LookupError)
    assert tuner.busy_s > 0


def test_what_cannot_be_tuned_is_refused_with_the_cause(tuner):
    with pytest.raises(KernelError, match="12,000,000,000,000 bytes"):
        run(tuner, parse_workload({"op": "matmul", "m": 10**6, "n": 10**6, "k": 10**6}))
    with pytest.raises(KernelError, match="does not fit"):
        tuner.rebuild(SMALL, Config.of("none", {}))


def test_a_disk_that_fills_fails_the_job_with_that_cause_and_blames_no_config(tuner, monkeypatch):
    found, compile_ = [], tuner.pools.compile

    def compile_until_full(order, *, urgent):
        """Once there is a trial, what a compiler writes is lost."""
        return compile_(order._replace(path=order.path / "lost") if found else order, urgent=urgent)

    monkeypatch.setattr(tuner.pools, "compile", compile_until_full)
    monkeypatch.setattr("tuner.execution.pools.tempfile.TemporaryFile", lambda **_: Path("/dev/full").open("wb"))  # noqa: SIM115
    with pytest.raises(KernelError, match=r"no room to compile kernels in .*: No space left"):
        tuner.run(Task(SMALL.model_copy(update={"m": 200, "n": 200}), history=False), found.extend)
    assert {trial.status for trial in found} == {"ok"}


def test_children_end_and_tidy_up_when_their_parent_is_killed(tmp_path):
    script = f"""
from pathlib import Path
from warmtune._runtime.detect import local_devices
from tuner.task import Task
from tuner.tune import Tuner
from tuner.ops.matmul import Matmul
with Tuner(local_devices()[-1], Path({str(tmp_path)!r})) as tuner:
    tuner.run(Task(Matmul(op="matmul", m=99, n=99, k=99)), lambda trials: print(flush=True))
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        children = descendants(parent.pid)
        parent.send_signal(signal.SIGKILL)
    assert len(children) >= 3
    eventually(lambda: not any(map(alive, children)))
    assert not list((tmp_path / "scratch").iterdir())


def test_a_measuring_process_that_cannot_start_fails_one_job_and_not_the_next(tuner, monkeypatch):
    tuner.wait_ready()
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONHOME", "/nonexistent")
        os.kill(tuner.pools.measurer.pid, signal.SIGKILL)
        with pytest.raises(RuntimeError, match="did not start"):
            run(tuner, trials=1)
    assert run(tuner, trials=1)[0].winner
