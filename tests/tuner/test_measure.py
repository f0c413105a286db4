import itertools
import os
import re
import shutil
import signal
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.tuner.faults import CPU, SMALL, alive, eventually, faulty_library
from tuner.execution import locks
from tuner.execution.executor import LiveExecutor
from tuner.execution.measuring.cpu import Cpu
from tuner.execution.measuring.measurer import Measurer
from tuner.execution.measuring.messages import Case, Kernel, Request, Spoiled
from tuner.execution.measuring.pacing import Pacer, Pacers, paced_us
from tuner.execution.measuring.server import _KEPT_CASES, MeasureServer
from tuner.execution.measuring.timing import Canary, race, take_turns, watch
from tuner.kernels.space import KernelSpace
from tuner.ops.matmul import Matmul


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("measure")


@pytest.fixture(scope="module")
def measurer(folder):
    measurer = Measurer(CPU, folder)
    yield measurer
    measurer.close()


@pytest.fixture(scope="module")
def right(folder):
    return faulty_library(folder, "RIGHT")


def request(path, limit_s=60.0):
    return Request(Case(SMALL, 1), (Kernel(path, None, 64, 0),), limit_s)


def outcome(future):
    return future.result().measurements[0]


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ("SKIPS_LAST_OUTPUT", "wrong", "1 of 960 outputs are unwritten"),
        ("DROPS_A_TERM", "wrong", "checked are off"),
        ("READS_WORKSPACE", "wrong", "not finite"),
        ("OVERRUNS_OUT", "wrong", "past the end of out"),
        ("OVERRUNS_WORKSPACE", "wrong", "past the end of workspace"),
        ("SPOILS_INPUT", "wrong", "checked are off"),
        ("UNSTEADY", "wrong", "changed from one run to the next"),
        ("CRASH", "crash", "Segmentation fault"),
        ("HANG", "timeout", "ran for over 0.3 s"),
    ],
)
def test_a_faulty_kernel_fails_alone_with_its_cause(measurer, folder, right, fault, status, cause):
    faulty = request(faulty_library(folder, fault), 0.3 if fault == "HANG" else 60)
    before, bad, after = map(outcome, [measurer.submit(each) for each in (request(right), faulty, request(right))])
    assert (before.status, bad.status, after.status) == ("ok", status, "ok")
    assert cause in bad.message
    assert bad.latency_us is None and after.latency_us > 0


def test_a_process_that_is_killed_while_idle_costs_no_trial(measurer, right):
    outcome(measurer.submit(request(right)))
    os.kill(pid := measurer.pid, signal.SIGKILL)
    eventually(lambda: not alive(pid))
    assert outcome(measurer.submit(request(right))).status == "ok"


def test_a_stopped_process_is_replaced_and_one_that_waits_for_the_lock_is_not(measurer, folder, right, monkeypatch):
    monkeypatch.setattr("tuner.execution.child.STOPPED_S", 0.1)
    outcome(measurer.submit(request(right)))
    pid = measurer.pid
    with locks.holding(folder, locks.CPU):
        waiting = measurer.submit(request(right))
        with pytest.raises(TimeoutError):
            waiting.result(timeout=0.5)
    assert (outcome(waiting).status, measurer.pid) == ("ok", pid)

    os.kill(pid, signal.SIGSTOP)

    assert measurer.submit(request(right)).result(timeout=60).measurements[0].status == "ok"
    assert not alive(pid)


def test_a_spare_that_could_not_start_is_passed_over(measurer, folder, right):
    measurer._spare = measurer._spawn()
    measurer._spare.kill()
    crash, after = (measurer.submit(request(path)) for path in (faulty_library(folder, "CRASH"), right))
    assert (outcome(crash).status, outcome(after).status) == ("crash", "ok")


def test_a_withdrawn_request_does_not_keep_the_device(measurer, tmp_path, right):
    hanging = measurer.submit(request(faulty_library(tmp_path, "HANG"), limit_s=3600))
    assert hanging.cancel()
    assert measurer.submit(request(right)).result(timeout=60).measurements[0].status == "ok"


def test_modules_and_inputs_do_not_pile_up(measurer, right, tmp_path):
    def run(numbers):
        for number in numbers:
            copy = Path(shutil.copy(right, tmp_path / f"{number}.so"))
            asked = request(copy)._replace(case=Case(SMALL, number), best_us=1e-3)
            assert outcome(measurer.submit(asked)).status == "ok"
        process = Path(f"/proc/{measurer.pid}")
        resident_kib = int(re.search(r"VmRSS:\s*(\d+)", (process / "status").read_text())[1])
        return len((process / "maps").read_text().splitlines()), resident_kib

    first, second = run(range(300)), run(range(300, 700))
    assert second[0] <= first[0] + 20
    assert second[1] <= first[1] + 4096


def test_only_the_last_cases_keep_device_memory_and_forgetting_frees_it_all(right):
    hardware = Cpu(CPU.device)
    server, cases = MeasureServer(hardware), [Case(SMALL, seed) for seed in range(3 * _KEPT_CASES)]
    for case in cases:
        for workspace_bytes in (64, 4096, 65536):
            asked = Request(case, (Kernel(right, None, workspace_bytes, 0),), 60.0, final=True)
            assert server.answer(asked).measurements[0].status == "ok"
    assert len(hardware._mappings) == 2 * _KEPT_CASES  # each has its tensors and one workspace
    for case in cases:
        server.forget(case)
    assert not hardware._mappings


def test_two_processes_never_measure_at_once(measurer, folder, tmp_path):
    alone = request(faulty_library(tmp_path, f'ALONE="{tmp_path}/running"'))
    other = Measurer(CPU, folder)
    try:
        other.wait_ready()
        futures = [each.submit(alone) for _ in range(8) for each in (measurer, other)]
        assert {outcome(future).status for future in futures} == {"ok"}
    finally:
        other.close()


def test_a_clearly_slower_kernel_gets_fewer_samples():
    counts = [len(race(lambda count, us=us: [us] * count, best_us=10.0)) for us in (20.0, 12.0, 10.0)]
    assert counts == [1, 3, 7]


def scripted(*samples):
    """A sampler that gives these samples, and then the last for ever."""
    rest = itertools.chain(samples, itertools.repeat(samples[-1]))
    return lambda count: list(itertools.islice(rest, count))


@pytest.mark.parametrize(
    ("own", "paces", "latency_us"),
    [
        ([90.0], [100.0], 90.0),
        ([144.0], [160.0], 90.0),  # The host has slowed down.
        ([150.0, 90.0, 130.0], [100.0, 170.0], 90.0),
        ([90.0], [170.0, Spoiled(20.0), 100.0], 90.0),
        ([90.0], [Spoiled(120.0)], Spoiled(90.0)),
        ([90.0], [4000.0], Spoiled(90.0)),  # Linux does not count the time that a hypervisor takes.
        ([Spoiled(416.0)], [100.0], Spoiled(416.0)),
    ],
)
def test_a_paced_latency_depends_neither_on_drift_nor_on_interruptions(own, paces, latency_us, monkeypatch):
    monkeypatch.setattr("tuner.execution.measuring.pacing.time", SimpleNamespace(monotonic=float))
    found = paced_us(scripted(*own), 100.0, (Pacer(None, None, 100.0), scripted(*paces)))
    assert (found, type(found)) == (pytest.approx(latency_us), type(latency_us))


def test_a_sample_is_taken_again_while_a_thread_waits_for_a_core(monkeypatch):
    waited_us, busy_launches = 0.0, 0

    def launch():
        nonlocal waited_us, busy_launches
        time.sleep(0.001)
        waited_us += 1e6 * (busy_launches > 0)
        busy_launches -= 1

    monkeypatch.setattr("tuner.execution.measuring.cpu._waited_us", lambda _: waited_us)
    monkeypatch.setattr("tuner.execution.measuring.cpu._LONG_US", 1e9)
    with Cpu(CPU.device).sampler([launch]) as sample:
        sample(1)
        busy_launches = 5
        assert list(map(type, sample(3))) == [Spoiled, float, float]


def test_a_pacer_yields_only_to_a_much_faster_kernel_and_is_dropped_when_idle(monkeypatch):
    pacers, kept = Pacers(), []
    for latency_us in (1e6, 100.0, 90.0, 200.0, 70.0):
        pacers.offer(SMALL, Pacer(None, None, latency_us))
        kept.append(getattr(pacers.of(SMALL), "latency_us", None))
    assert kept == [None, 100.0, 100.0, 100.0, 70.0]
    assert pacers.of(SMALL.model_copy(update={"m": 1})) is None
    monkeypatch.setattr("tuner.execution.measuring.pacing._IDLE_S", 0)
    assert pacers.of(SMALL) is None


def test_a_cpu_candidate_is_scaled_to_the_first_timing_and_a_finalist_is_not(right):
    hardware, slowdown = Cpu(CPU.device), 1.0
    hardware.sampler = lambda launches: nullcontext(lambda count: [10.0 * slowdown] * count)
    server = MeasureServer(hardware)
    first = server.answer(request(right))
    slowdown = 1.5
    replies = (first, server.answer(request(right)), server.answer(request(right)._replace(final=True)))
    assert [reply.measurements[0].latency_us for reply in replies] == pytest.approx([10.0, 10.0, 15.0])


def test_finalists_take_turns_at_going_first():
    order = []
    take_turns([lambda count, name=name: order.append(name) or [1.0] for name in "ab"])
    assert "".join(order).startswith("abbaab")


@pytest.mark.parametrize(
    ("attempts", "contended", "latency_us", "disturbed"),
    [
        ([[5.0, Spoiled(900.0), 5.0]], [False], 5.0, False),
        ([[9.0], [5.0]], [True, False], 5.0, False),
        ([[9.0], [8.0]], [True, True], 8.0, True),
        ([[5.0, 9.0, 9.0], [5.0, 5.0, 9.0]], [False, False], 5.0, False),
        ([[Spoiled(700.0), Spoiled(416.0)], [Spoiled(500.0)]], [False, False], 416.0, True),
        ([[0.03, 0.06, 5.0], [5.0]], [False, False], 5.0, False),
        ([[0.03], [0.06, 0.06, 5.0]], [False, False], 2.0, True),
    ],
)
def test_a_disturbed_or_impossible_timing_is_taken_again_and_then_marked(attempts, contended, latency_us, disturbed):
    timings = iter(attempts)
    (found,) = watch(lambda: [next(timings)], [2.0], iter(contended).__next__, 1.2)
    assert (found.latency_us, found.disturbed, list(timings)) == (latency_us, disturbed, [])


def test_the_canary_notices_work_that_has_become_slow():
    assert list(map(Canary().is_slow, (50, 60, 90, 50))) == [False, False, True, False]


def test_the_time_limit_follows_the_size_of_the_workload(tmp_path):
    def limit_s(m):
        workload = Matmul(op="matmul", m=m, n=4096, k=25088, epilogue=("bias", "relu"))
        sent = []
        pools = SimpleNamespace(scratch=tmp_path, measurer=SimpleNamespace(submit=sent.append))
        LiveExecutor(pools, KernelSpace(workload, CPU.device), None).compare([Kernel(tmp_path, None, 64, 0)])
        assert sent[0].limit_s > workload.flops / 1e9  # enough for a kernel of 1 GFLOP/s
        return sent[0].limit_s

    assert limit_s(1) < limit_s(64) < limit_s(4096)
