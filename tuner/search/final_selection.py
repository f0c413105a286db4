"""The end of a job: the fastest candidates are compiled for the exact shape and timed in turns with the incumbent."""

import concurrent.futures
import itertools
import logging
import math
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from tuner.execution.compiling.messages import Build
from tuner.execution.executor import LiveExecutor
from tuner.execution.measuring.messages import Kernel, Measurement
from tuner.execution.pools import FINALISTS
from tuner.records import Config
from tuner.task import Winner

logger = logging.getLogger(__name__)

Leaders = Sequence[tuple[float, Config]]
Outcome = TypeVar("Outcome")

_CONTENDER = 1.1
"""How far behind the leader a candidate may be, and still overtake it as an exact build."""
_SEMIFINALISTS = 10
_SEMIFINAL_MARGIN = 1.4
_SEMIFINAL_TURN_US = 50e3
"""Fewer take part if one turn of all would last longer than this."""
_STILL_CLOSE = 1.03
_TIE = 1.01
_LEAST_GAIN = 0.02
_ROUNDS = 4
_POLL_S = 0.05
GRACE_S = 4.0
"""How long a selection may go on after a cancel. That is enough for one finalist of all but the slowest workloads."""


class AbandonedError(Exception):
    """The selection was cancelled, and did not finish within `GRACE_S`."""


class Verdict(NamedTuple):
    """How a final selection ended. The fields are those of `Result`."""

    winner: Winner | None = None
    improved: bool = False
    retimed_us: tuple[float | None, ...] = ()
    disturbed: bool = False


class FinalSelection:
    """Picks a job's winner from its leaders, which are its working trials with their latencies, fastest first."""

    def __init__(
        self,
        executor: LiveExecutor,
        incumbent: Winner | None = None,
        cancelled: Callable[[], bool] = lambda: False,
        others: Sequence[Winner] = (),
    ) -> None:
        self._cancelled, self._deadline_s = cancelled, math.inf
        self._executor, self._stored = executor, [incumbent, *others] if incumbent else []
        self._builds: dict[Config, Future[Build]] = {}
        self.problem = "no candidate worked"
        """Why the last finalist that failed did."""

    def prepare(self, leaders: Leaders) -> None:
        """Build the likely finalists while the search goes on, and drop the builds of those that have fallen behind."""
        contenders = _contenders(leaders)
        close = {*contenders, *_within(leaders, _STILL_CLOSE)}
        for config in [config for config, build in self._builds.items() if not (build.done() or config in close)]:
            self._executor.withdraw(self._builds.pop(config))
        for config in contenders:
            has_room = sum(not build.done() for build in self._builds.values()) < FINALISTS
            if config not in self._builds and (has_room or not self._front_runner(leaders)):
                self._builds[config] = self._executor.compile(config, generic=False)

    def decide(self, leaders: Leaders, *, hurry: bool = False) -> Verdict:
        """The fastest finalist, and whether it should replace the incumbent. In a hurry, it tries one.

        It raises `AbandonedError` soon after a cancel. Leaving the executor's context then stops the work in progress.
        """
        if not (hurry or self._executor.overlaps):
            leaders = self._reranked(leaders)
        for _ in range(_ROUNDS):
            if not (configs := self._finalists(leaders[:1] if hurry else leaders)):
                break
            kernels = {
                config: self._executor.kernel(config, generic=False) for config in configs if self._built(config)
            }
            stored = list(map(self._stored_kernel, range(len(self._stored)))) if kernels else []
            results = self._compare([*kernels.values(), *stored])
            if working := {config: results[kernel] for config, kernel in kernels.items() if kernel in results}:
                best = min(working, key=lambda config: working[config].latency_us or math.inf)
                return self._verdict(
                    self._winner(best, kernels[best], working[best]),
                    working[best],
                    [results.get(kernel) for kernel in stored],
                )
            leaders = [leader for leader in leaders if leader[1] not in configs]
        return Verdict()

    def _reranked(self, leaders: Leaders) -> Leaders:
        """Time the first leaders again, in turns. A CPU's trials are too noisy to choose among close ones."""
        affordable = int(_SEMIFINAL_TURN_US / leaders[0][0]) if leaders and leaders[0][0] else 0
        configs = _within(leaders[: min(_SEMIFINALISTS, affordable)], _SEMIFINAL_MARGIN)
        if len(configs) < FINALISTS:
            return leaders
        kernels = {config: self._executor.kernel(config, generic=True) for config in configs}
        results = self._compare(list(dict.fromkeys(kernels.values())))
        timed = [(results[kernel].latency_us or 0, config) for config, kernel in kernels.items() if kernel in results]
        return [*sorted(timed), *((math.inf, config) for _, config in leaders[len(configs) :])]

    def _verdict(self, winner: Winner, own: Measurement, stored: Sequence[Measurement | None]) -> Verdict:
        improved = True
        if stored and (rival := stored[0]):
            incumbent = self._stored[0]
            improved = winner.library != incumbent.library and _beats(own, rival)
            if rival.disturbed:  # A busy host slows some kernels far more than others.
                improved &= winner.latency_us < (1 - _LEAST_GAIN) * incumbent.latency_us
        retimed_us = tuple(map(_corrected_us, self._stored, stored))
        return Verdict(winner, improved, retimed_us, own.disturbed)

    def _front_runner(self, leaders: Leaders) -> Config | None:
        """Of the leader and those that tie with it, the one whose build began first."""
        tied = _within(leaders, _TIE)
        return next((config for config in self._builds if config in tied), None)

    def _finalists(self, leaders: Leaders) -> list[Config]:
        """Start the finalists' builds. If a front runner's has begun, the job waits for no other."""
        if front_runner := self._front_runner(leaders):
            self._wait(self._builds[front_runner])
            others = (config for config in _within(leaders, _CONTENDER) if config != front_runner)
            ready = [config for config in others if config in self._builds and self._builds[config].done()]
            return [front_runner, *ready[: FINALISTS - 1]]
        contenders = _contenders(leaders)
        if not self._executor.overlaps:  # One more would wait for a compiler.
            contenders = contenders[: max(self._executor.width(), 2)]
        for config in contenders:
            if config not in self._builds:
                self._builds[config] = self._executor.compile(config, generic=False)
        return contenders

    def _wait(self, future: Future[Outcome]) -> Outcome:
        while not concurrent.futures.wait([future], _POLL_S).done:
            if self._deadline_s == math.inf and self._cancelled():
                self._deadline_s = time.monotonic() + GRACE_S
            if time.monotonic() >= self._deadline_s:
                raise AbandonedError("the kernel was no longer wanted")
        return future.result()

    def _built(self, config: Config) -> bool:
        if (build := self._wait(self._builds[config])).status != "ok":
            self._fail(build.status, build.message)
        return build.status == "ok"

    def _stored_kernel(self, place: int) -> Kernel:
        stored, path = self._stored[place], self._executor.scratch / f"stored-{place}.so"
        path.write_bytes(stored.library)
        return Kernel(path, None, stored.workspace_bytes, stored.packed_bytes)

    def _compare(self, kernels: Sequence[Kernel]) -> dict[Kernel, Measurement]:
        """The kernels that work. A crash takes all in a request with it, so then each is tried alone."""
        if not kernels:
            return {}
        found = self._wait(self._executor.compare(kernels)).measurements
        if len(kernels) > 1 and found[0].status in ("crash", "timeout"):
            alone = {kernel: result for each in kernels for kernel, result in self._compare([each]).items()}
            return self._compare(list(alone)) if 1 < len(alone) < len(kernels) else alone
        for measurement in found:
            if measurement.status != "ok":
                self._fail(measurement.status, measurement.message)
        return {kernel: result for kernel, result in zip(kernels, found, strict=True) if result.status == "ok"}

    def _winner(self, config: Config, kernel: Kernel, measurement: Measurement) -> Winner:
        if (entry := self._executor.entry(config, generic=False)) is None:
            raise RuntimeError(f"{kernel.path} vanished from the binary cache")
        version = self._executor.space.version(config.family)
        latency_us = measurement.latency_us
        assert latency_us is not None
        return Winner(
            config, version, latency_us, kernel.workspace_bytes, kernel.packed_bytes, entry.source, entry.library
        )

    def _fail(self, status: str, message: str) -> None:
        self.problem = f"{status}: {message}"
        if not self._cancelled():  # A shutdown withdraws the builds, which is no news.
            logger.warning("a finalist for %s failed: %s", self._executor.space.workload.label, self.problem)


def _within(leaders: Leaders, factor: float) -> list[Config]:
    return [config for _, config in itertools.takewhile(lambda each: each[0] <= factor * leaders[0][0], leaders)]


def _contenders(leaders: Leaders) -> list[Config]:
    return _within(leaders[:FINALISTS], _CONTENDER)


def _corrected_us(stored: Winner, found: Measurement | None) -> float | None:
    """A disturbed timing is too high, so it corrects only a latency that is far higher still."""
    if found is None or (found.disturbed and 2 * (found.latency_us or 0) > stored.latency_us):
        return None
    return found.latency_us


def _beats(challenger: Measurement, incumbent: Measurement) -> bool:
    """Whether the challenger is faster beyond the noise. The samples of one turn are compared as a pair."""
    gains = [math.log(old / new) for new, old in zip(challenger.samples_us, incumbent.samples_us, strict=False)]
    gain = statistics.median(gains)
    scatter = 1.5 * statistics.median(abs(each - gain) for each in gains)
    return gain > _LEAST_GAIN + 3 * scatter / math.sqrt(len(gains))
