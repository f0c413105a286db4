"""The fork server. It imports TVM and compiles once, so that each compiler forked from it starts warm."""

import contextlib
import gc
import os
import shutil
import signal
import tempfile
import time
import warnings
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from tuner.execution import locks
from tuner.execution.child import connect_to_parent, kill_group
from tuner.execution.compiling import cache
from tuner.execution.compiling.messages import Build, Order, OwnOrder, Setup
from tuner.kernels.compiler import build_module, compile_kernel, write_program
from tuner.kernels.space import KernelSpace
from tuner.ops.matmul import Matmul


def serve(parent: Connection) -> None:
    """Fork and end compilers.

    The parent sends None and a socket for a new one, or a compiler's pid to have it ended.
    """
    setup: Setup = parent.recv()
    compilers: set[int] = set()
    try:
        _warm_up(setup)
        parent.send("ready")
        while True:
            if (pid := parent.recv()) is not None:
                compilers.remove(pid)
                _end(pid, setup)
                continue
            with Connection(reduction.recv_handle(parent)) as pool:
                if (pid := os.fork()) == 0:
                    parent.close()
                    _compile_orders(pool, setup)
            os.setpgid(pid, pid)
            compilers.add(pid)
            parent.send(pid)
    except (EOFError, ConnectionError):
        shutil.rmtree(setup.scratch, ignore_errors=True)
    finally:
        for pid in compilers:
            _end(pid, setup)


def _end(pid: int, setup: Setup) -> None:
    kill_group(pid)
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    shutil.rmtree(setup.scratch / str(pid), ignore_errors=True)


def _warm_up(setup: Setup) -> None:
    space = KernelSpace(Matmul(op="matmul", m=16, n=16, k=16), setup.device)
    # Only the caches that this fills matter. Whatever fails here fails a trial too, with its reason.
    with contextlib.suppress(Exception), locks.holding(setup.locks, locks.CPU, shared=True):
        build_module(write_program(space.kernel(space.sample()[0]), generic=True), setup.device)
    # Freeing that module woke the CUDA driver, which found no device and left an idle thread. The forks never need it.
    warnings.filterwarnings("ignore", ".*multi-threaded, use of fork", DeprecationWarning)
    gc.freeze()  # Otherwise the collector would touch, and so copy, every page that the forks share.


def _compile_orders(pool: Connection, setup: Setup) -> NoReturn:
    try:
        folder = setup.scratch / str(os.getpid())
        tempfile.tempdir = os.environ["TMPDIR"] = str(folder)
        if setup.device.kind == "cuda":
            os.nice(5)  # the measuring process comes first
        while True:
            order = pool.recv()
            folder.mkdir(exist_ok=True)  # The caches may have been cleared since the last order.
            with locks.holding(setup.locks, locks.CPU, shared=True):
                pool.send("started")
                build = _compile(order, setup, folder / "draft.so")
            pool.send(build)
    finally:
        os._exit(0)


def _compile(order: Order | OwnOrder, setup: Setup, draft: Path) -> Build:
    start = time.monotonic()
    try:
        if isinstance(order, Order):
            kernel = KernelSpace(order.workload, setup.device).kernel(order.config)
            source = compile_kernel(kernel, generic=order.generic, path=draft)
        else:
            source = order.write(setup.device, draft)
        cache.publish(draft, source, order.path)
    except Exception as error:
        return Build("compile_error", time.monotonic() - start, f"{type(error).__name__}: {error}"[:2000])
    return Build("ok", time.monotonic() - start)


if __name__ == "__main__":
    serve(connect_to_parent())
    os._exit(0)  # unloading TVM takes longer than all else here
