"""One job's use of the compile pool, the binary cache and the measuring process."""

import concurrent.futures
import secrets
import shutil
import tempfile
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

from tuner.devices.roofline import least_possible_us
from tuner.execution.compiling import cache
from tuner.execution.compiling.messages import Build, Order
from tuner.execution.measuring.messages import Case, Kernel, Reply, Request
from tuner.execution.pools import DevicePools
from tuner.kernels.space import KernelSpace
from tuner.records import Config

_MOMENT_S = 0.05
_GRACE_S = {"cuda": 5.0, "cpu": 15.0}
_SLOWEST_FLOPS = {"cuda": 100e9, "cpu": 0.2e9}
_SLOWEST_BYTES_PER_S = {"cuda": 2e9, "cpu": 50e6}


class LiveExecutor:
    """Compiles and times one job's candidates. Leaving its context withdraws whatever is still waiting or running."""

    def __init__(self, pools: DevicePools, space: KernelSpace, binaries: Path | None) -> None:
        """With no folder of `binaries`, the job keeps its own, which are deleted when it ends."""
        self._pools, self.space = pools, space
        self.overlaps = space.device.kind == "cuda"
        self.scratch = Path(tempfile.mkdtemp(dir=pools.scratch))
        self._folder = binaries or self.scratch
        self._cases = [Case(space.workload, secrets.randbits(63), thorough) for thorough in (False, True)]
        self._keys: dict[object, str] = {}
        self._builds: dict[Future[Build], bool] = {}
        self._replies: list[Future[Reply]] = []
        self.waited_s = {"compiling": 0.0, "measuring": 0.0}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end_search()
        for build in self._builds:
            self._pools.pool.withdraw(build)
        self._pools.measurer.forget(self._cases[1])
        shutil.rmtree(self.scratch, ignore_errors=True)

    def end_search(self) -> None:
        """Withdraw all that the search still has pending, except the exact builds."""
        for reply in self._replies:
            reply.cancel()
        for build in [build for build, generic in self._builds.items() if generic]:
            self.withdraw(build)
        self._pools.shares.leave(self)
        self._pools.measurer.forget(self._cases[0])

    def clock_s(self) -> float:
        return time.monotonic()

    def width(self) -> int:
        return self._pools.shares.width(self, self.clock_s(), self._pools.measurer.busy_s)

    def binary(self, config: Config, *, generic: bool = True) -> str:
        shared: object = config
        if generic := self._is_generic(config, generic):
            plan = self.space.plan(config)
            shared = (config.family, plan.static_params, *plan.runtime_params, bool(plan.packed_bytes))
        if (key := self._keys.get(shared)) is None:
            key = self._keys[shared] = self.space.kernel(config).binary_key(generic=generic)
        return key

    def entry(self, config: Config, *, generic: bool) -> cache.Entry | None:
        return cache.read(self._path(config, generic))

    def has(self, config: Config) -> bool:
        return self.entry(config, generic=True) is not None

    def compile(self, config: Config, *, generic: bool = True) -> Future[Build]:
        future: Future[Build] = Future()
        if self.entry(config, generic=generic):
            future.set_result(Build("ok", 0.0))
            return future
        order = Order(self.space.workload, config, self._is_generic(config, generic), self._path(config, generic))
        future = self._pools.compile(order, urgent=not generic)
        if future in self._builds:  # This job has ordered the same binary already.
            self._pools.pool.withdraw(future)
        self._builds[future] = generic and self._builds.get(future, True)
        return future

    def withdraw(self, build: Future[Build]) -> None:
        if self._builds.pop(build, None) is not None:
            self._pools.pool.withdraw(build)

    def kernel(self, config: Config, *, generic: bool) -> Kernel:
        planned = self.space.kernel(config)
        sizes = tuple(planned.runtime_params.values()) if self._is_generic(config, generic) else None
        least_us = least_possible_us(planned.device, planned.workload, planned.plan.footprint.flops)
        return Kernel(self._path(config, generic), sizes, planned.plan.workspace_bytes, planned.packed_bytes, least_us)

    def stage(self, *, final: bool = False) -> None:
        """Have the inputs and answers of the trials, or of the finalists, made while this job chooses or compiles."""
        self._submit(Request(self._cases[final], (), self._limit_s(None)))

    def measure(self, config: Config, best_us: float | None) -> Future[Reply]:
        return self._submit(
            Request(self._cases[0], (self.kernel(config, generic=True),), self._limit_s(best_us), best_us)
        )

    def compare(self, kernels: Sequence[Kernel]) -> Future[Reply]:
        """Check the kernels on new inputs, with more samples, and time them in turns."""
        return self._submit(Request(self._cases[1], tuple(kernels), len(kernels) * self._limit_s(None), final=True))

    def wait(self, futures: Collection[Future[Any]]) -> None:
        start = time.monotonic()
        phase = "compiling" if all(reply.done() for reply in self._replies) else "measuring"
        concurrent.futures.wait(futures, _MOMENT_S, concurrent.futures.FIRST_COMPLETED)
        self.waited_s[phase] += time.monotonic() - start

    def _submit(self, request: Request) -> Future[Reply]:
        self._replies = [
            *(reply for reply in self._replies if not reply.done()),
            self._pools.measurer.submit(request),
        ]
        return self._replies[-1]

    def _limit_s(self, best_us: float | None) -> float:
        """A time limit that fits the plainest kernel at this size, or for one 500 times slower than the best."""
        workload, kind = self.space.workload, self.space.device.kind
        plainest_s = workload.flops / _SLOWEST_FLOPS[kind] + workload.nbytes / _SLOWEST_BYTES_PER_S[kind]
        return _GRACE_S[kind] + workload.reference_s + min(plainest_s, 500e-6 * best_us if best_us else plainest_s)

    def _is_generic(self, config: Config, generic: bool) -> bool:
        return generic and self.space.families[config.family].generic

    def _path(self, config: Config, generic: bool) -> Path:
        return self._folder / f"{self.binary(config, generic=generic)}.so"
