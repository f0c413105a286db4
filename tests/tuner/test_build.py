import fcntl
import os
import shutil
import signal
import subprocess
import sys

import pytest

from benchmarks.harness.processes import ROOT
from tests.tuner.faults import CPU, SMALL, alive, descendants, eventually
from tests.tuner.kernels.cuda_check import H100
from tuner.execution import locks
from tuner.execution.compiling import cache, server
from tuner.execution.compiling.messages import Order, Setup
from tuner.execution.compiling.pool import CompilePool
from tuner.execution.compiling.shares import Shares
from tuner.kernels import compiler
from tuner.kernels.space import KernelSpace
from tuner.records import Config


def store(path, library=b"library", source="source"):
    path.with_suffix(".draft").write_bytes(library)
    cache.publish(path.with_suffix(".draft"), source, path)
    return path


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"X" + b[1:], lambda b: b"", lambda b: bytes(len(b))])
def test_a_damaged_entry_reads_as_missing(tmp_path, damage):
    path = store(tmp_path / "a.so", source="µ")
    assert cache.read(path) == (b"library", "µ")
    path.write_bytes(damage(path.read_bytes()))
    assert cache.read(path) is None


def test_an_entry_is_always_whole_while_two_writers_race_and_after_they_are_killed(tmp_path):
    code = """
import sys, pathlib, tuner.execution.compiling.cache as cache
path, name = pathlib.Path(sys.argv[1]), sys.argv[2]
while True:
    path.with_name(name).write_bytes(name.encode() * 2**18)
    cache.publish(path.with_name(name), name, path)
"""
    path, seen = tmp_path / "entry.so", []
    writers = [subprocess.Popen([sys.executable, "-c", code, path, name], cwd=ROOT) for name in "ab"]
    whole = {(name.encode() * 2**18, name) for name in "ab"}
    try:
        eventually(path.exists)
        eventually(lambda: seen.extend(cache.read(path) for _ in range(20)) or whole <= set(seen))
    finally:
        for writer in writers:
            writer.kill()
            writer.wait()
    assert {*seen, cache.read(path)} == whole


def test_trimming_keeps_what_was_used_last(tmp_path):
    paths = [store(tmp_path / f"{name}.so") for name in "abc"]
    for age, path in enumerate(paths):
        os.utime(path, (age, age))
    cache.read(paths[0])
    cache.trim(tmp_path, 2 * paths[0].stat().st_size)
    assert [path.exists() for path in paths] == [True, False, True]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("build")


@pytest.fixture(scope="module")
def pool(folder):
    """Its linker hangs while the file `hang` exists, and leaves its process id in `linker`."""
    (folder / "scratch").mkdir()
    hang = f"[ -e {folder}/hang ] && echo $$ > {folder}/pid && mv {folder}/pid {folder}/linker && exec sleep 600"
    (folder / "cc").write_text(f'#!/bin/sh\n{hang}\nexec {shutil.which("cc")} "$@"\n')
    (folder / "cc").chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(folder), prepend=os.pathsep)
        pool = CompilePool(Setup(CPU.device, folder / "scratch", folder), 1)
    pool.wait_ready()
    yield pool
    pool.close()


def order(path):
    return Order(SMALL, KernelSpace(SMALL, CPU.device).sample()[0], False, path)


def test_equal_orders_share_one_compilation(pool, folder, tmp_path):
    with locks.holding(folder, locks.CPU):
        first, second = (pool.submit(order(tmp_path / "a.so")) for _ in range(2))
    pool.withdraw(second)
    assert first is second and first.result().status == "ok"
    assert cache.read(tmp_path / "a.so").library.startswith(b"\x7fELF")


def test_a_failure_gives_its_reason(pool, tmp_path):
    build = pool.submit(order(tmp_path / "a.so")._replace(config=Config.of("none", {}))).result()
    assert build.status == "compile_error" and "does not fit" in build.message


def test_a_gpu_order_without_cuda_fails_with_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler.tvm, "get_global_func", lambda name, allow_missing: None)
    gpu_order = Order(SMALL, KernelSpace(SMALL, H100).sample()[0], True, tmp_path / "a.so")
    build = server._compile(gpu_order, Setup(H100, tmp_path, tmp_path), tmp_path / "draft.so")
    assert build.status == "compile_error" and "`cuda` extra" in build.message and "\n" not in build.message


def test_a_host_without_a_c_compiler_is_told_so(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    build = server._compile(order(tmp_path / "a.so"), Setup(CPU.device, tmp_path, tmp_path), tmp_path / "draft.so")
    assert build.status == "compile_error" and "no C compiler" in build.message


def test_a_hanging_compiler_is_killed_and_the_next_order_is_met(pool, folder, tmp_path, monkeypatch):
    (folder / "hang").touch()
    try:
        hanging = pool.submit(order(tmp_path / "a.so"))
        eventually((folder / "linker").exists)
    finally:
        (folder / "hang").unlink()
    monkeypatch.setattr(pool, "limit_s", 0.0)
    assert hanging.result().status == "compile_timeout"
    eventually(lambda: not alive(int((folder / "linker").read_text())))
    monkeypatch.undo()
    assert pool.submit(order(tmp_path / "a.so")).result().status == "ok"


def test_a_stopped_compiler_and_its_stopped_server_are_replaced(pool, tmp_path, monkeypatch):
    monkeypatch.setattr("tuner.execution.child.STOPPED_S", 0.1)
    pool.submit(order(tmp_path / "a.so")).result()
    stopped = [pool._server.pid, *descendants(pool._server.pid)]
    for pid in stopped:
        os.kill(pid, signal.SIGSTOP)
    assert pool.submit(order(tmp_path / "b.so")).result(timeout=120).status == "ok"
    eventually(lambda: not any(map(alive, stopped)))


def test_nothing_compiles_during_a_cpu_timing(pool, folder, tmp_path):
    def a_compiler_waits():
        with (folder / f"{locks.CPU}.turnstile").open() as turnstile:
            try:
                fcntl.flock(turnstile, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    with locks.holding(folder, locks.CPU):
        future = pool.submit(order(tmp_path / "a.so"))
        eventually(lambda: future.done() or a_compiler_waits())
        assert not future.done() and not (tmp_path / "a.so").exists()
    assert future.result().status == "ok"


def test_a_job_keeps_the_fewest_cores_that_feed_the_device_and_lends_the_rest():
    shares, busy_s, widths = Shares(14), 0.0, []
    for second in range(30):
        widths.append(shares.width("heavy", second, busy_s))
        busy_s += min(widths[-1] / 3, 1)  # three compilers are enough
    assert widths[0] == 14 and set(widths[10:]) <= {2, 3, 4}
    assert shares.width("light", 29, busy_s) == 14 - widths[-1]
    shares.leave("heavy")
    assert shares.width("light", 29, busy_s) == 14
