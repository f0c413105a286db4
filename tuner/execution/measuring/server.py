"""The measuring process. It loads TVM's runtime but not its compiler."""

import contextlib
import functools
import os
import secrets
import shutil
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuner.execution import locks
from tuner.execution.child import connect_to_parent, end_with_parent
from tuner.execution.measuring.messages import Case, Kernel, Measurement, Reply, Request, Sampler
from tuner.execution.measuring.pacing import Pacer, Pacers, paced_us
from tuner.execution.measuring.timing import race, take_turns, watch
from warmtune._runtime.detect import LocalDevice
from warmtune._runtime.libraries import load_tvm_runtime

if TYPE_CHECKING:
    from tuner.execution.measuring.buffers import DeviceBuffers, Hardware

_KEPT_MODULES = 256
_KEPT_CASES = 8


class MeasureServer:
    """Answers requests on one device, where it keeps the inputs of the jobs that are using it."""

    def __init__(self, hardware: "Hardware") -> None:
        self._hardware = hardware
        self._buffers_by_case: dict[Case, DeviceBuffers] = {}
        self._pacers = Pacers()

    def answer(self, request: Request) -> Reply:
        start, fatal = time.monotonic(), False
        try:
            measurements = self._measure(request)
        except Exception as error:
            measurements = [Measurement("crash", (), f"{type(error).__name__}: {error}"[:2000])] * len(request.kernels)
            fatal = not self._hardware.healthy()
        if not fatal and any(measurement.status != "ok" for measurement in measurements):
            self.forget(request.case)  # a stray write may have changed the inputs
        now = time.monotonic()
        return Reply(tuple(measurements), now - start, now, fatal)

    def forget(self, case: Case) -> None:
        if buffers := self._buffers_by_case.pop(case, None):
            buffers.close()

    def _measure(self, request: Request) -> list[Measurement]:
        with contextlib.suppress(MemoryError):
            return self._check_and_time(request)
        for case in list(self._buffers_by_case):
            self.forget(case)
        return self._check_and_time(request)

    def _check_and_time(self, request: Request) -> list[Measurement]:
        buffers, workload = self._buffers(request.case), request.case.workload
        if not request.kernels:
            return []
        pacing = self._hardware.device.kind == "cpu" and not request.final
        pacer = self._pacers.of(workload) if pacing else None
        buffers.reserve([*request.kernels, pacer.kernel] if pacer else request.kernels)
        bound = {kernel: buffers.bind(_load(kernel.path), kernel) for kernel in request.kernels}
        results: dict[Kernel, Measurement] = {}
        with contextlib.ExitStack() as stack:
            samplers: dict[Kernel, Sampler] = {}
            for kernel, candidate in bound.items():
                if problem := candidate.check():
                    results[kernel] = Measurement("wrong", (), problem)
                    buffers.fill()
                else:
                    samplers[kernel] = stack.enter_context(self._hardware.sampler(candidate.launches()))
            timers, pace = list(samplers.values()), None
            if pacer and not (pacing_kernel := buffers.bind(pacer.module, pacer.kernel)).check():
                pace = pacer, stack.enter_context(self._hardware.sampler(pacing_kernel.launches()))

            def timing() -> list[list[float]]:
                if request.final:
                    return take_turns(timers)
                best_us = request.best_us
                return [[paced_us(timer, best_us, pace)] if pacing else race(timer, best_us) for timer in timers]

            timed = watch(
                timing, [kernel.least_us for kernel in samplers], self._hardware.contended, self._hardware.scatter
            )
            for kernel, found in zip(samplers, timed, strict=True):
                problem = bound[kernel].check_again(rerun=len(bound) > 1 or pacer is not None)
                results[kernel] = found._replace(status="wrong", message=problem) if problem else found
                if pacing and not found.disturbed and (latency_us := results[kernel].latency_us):
                    self._pacers.offer(workload, Pacer(_load(kernel.path), kernel, latency_us))
        return [results[kernel] for kernel in request.kernels]

    def _buffers(self, case: Case) -> "DeviceBuffers":
        from tuner.execution.measuring.buffers import DeviceBuffers

        buffers = (
            self._buffers_by_case.pop(case) if case in self._buffers_by_case else DeviceBuffers(self._hardware, case)
        )
        self._buffers_by_case[case] = buffers  # The dict stays in order of use.
        if len(self._buffers_by_case) > _KEPT_CASES:
            self.forget(next(iter(self._buffers_by_case)))
        return buffers


@functools.lru_cache(_KEPT_MODULES)
def _load(path: Path) -> Any:
    """Load a library through a copy that is deleted once mapped, so that later damage to the file does no harm."""
    import tvm_ffi

    copy = path.with_suffix(f".{secrets.token_hex(8)}.so")
    try:
        shutil.copyfile(path, copy)
        return tvm_ffi.load_module(copy, keep_module_alive=False)
    finally:
        copy.unlink(missing_ok=True)


def open_hardware(local: LocalDevice) -> "Hardware":
    load_tvm_runtime(local.device.kind)
    if local.device.kind == "cpu":
        from tuner.execution.measuring.cpu import Cpu

        return Cpu(local.device)
    from tuner.execution.measuring.gpu import Gpu

    return Gpu(local)


def serve(parent: Connection) -> None:
    local, lock_folder = parent.recv()
    try:
        hardware = open_hardware(local)
        with locks.holding(lock_folder, hardware.lock_name, shared=local.device.kind == "cpu"):
            hardware.warm_up()
        server = MeasureServer(hardware)
    except Exception as error:
        parent.send(f"{type(error).__name__}: {error}")
        return
    parent.send(None)
    while True:
        if isinstance(message := parent.recv(), Case):
            server.forget(message)
            continue
        with locks.holding(lock_folder, hardware.lock_name):
            parent.send("started")
            reply = server.answer(message)
        parent.send(reply)
        if reply.fatal:
            return


if __name__ == "__main__":
    connection = connect_to_parent()
    end_with_parent()
    with contextlib.suppress(EOFError, ConnectionError):
        serve(connection)
    os._exit(0)  # after a fault, CUDA's and TVM's destructors fail noisily
