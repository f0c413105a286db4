"""Turns a strategy's proposals into trials, keeping the compilers and the device busy at once.

A new binary costs hundreds of times what a timing does, so the two are handed out apart: a free compiler takes the
best proposal that lacks a binary, and the device takes the best that have one.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable
from concurrent.futures import Future
from typing import Any, Protocol

from tuner.execution.compiling.messages import Build
from tuner.execution.measuring.messages import Reply
from tuner.records import Config, Origin, Status, Trial
from tuner.search.progress import Candidate, Progress
from tuner.search.space import SearchSpace

WINDOW = 32
"""A proposal further down the list than this does not get a trial merely because its binary exists."""
_HORIZON = 384
_QUEUED_S = 0.03
_MOST_QUEUED = 8
_FAULTS_PER_BINARY = 2
_ROUND = 3
"""On a CPU, the trials of one round."""
_NEAR_TOP = 8
"""On a CPU, compiling stops all timing. So it waits for this many trials, if as many best proposals offer one."""


class Executor(Protocol):
    """The compilers and the device, real or replayed, that one job uses."""

    overlaps: bool
    """Whether compiling may go on during a timing. It may not where the device is the CPU."""

    def clock_s(self) -> float: ...

    def width(self) -> int:
        """How many compilations the job may run now."""

    def binary(self, config: Config) -> str:
        """A key that is equal for the configs that share a binary."""

    def has(self, config: Config) -> bool: ...
    def compile(self, config: Config) -> Future[Build]: ...
    def measure(self, config: Config, best_us: float | None) -> Future[Reply]: ...

    def wait(self, futures: Collection[Future[Any]]) -> None:
        """Wait until one of the futures is done, or for a moment at most."""


class TrialScheduler:
    """Decides which proposals are compiled and which are timed next, and collects their trials."""

    def __init__(self, executor: Executor, space: SearchSpace, progress: Progress, started_s: float) -> None:
        self._executor, self._space, self._progress = executor, space, progress
        self._started_s = started_s - max((trial.elapsed_s for trial in progress.trials), default=0.0)
        self._present: dict[str, bool] = {}
        self._faults: Counter[str] = Counter()
        self._compiling: dict[str, tuple[Candidate, Future[Build]]] = {}
        self._built: list[tuple[Candidate, float]] = []
        self._measuring: dict[Future[Reply], tuple[Candidate, float]] = {}
        self._failed: list[Trial] = []
        self._typical_s = 0.0
        self._since_build = 0

    @property
    def elapsed_s(self) -> float:
        return self._executor.clock_s() - self._started_s

    @property
    def pending(self) -> int:
        return len(self._compiling) + self.timing + len(self._failed)

    @property
    def receptive(self) -> bool:
        """Whether it takes proposals now. On a CPU, work goes in rounds, and nothing is chosen during one."""
        return self._executor.overlaps or not self.pending

    @property
    def timing(self) -> int:
        """How many trials have a binary, and are not finished."""
        return len(self._built) + len(self._measuring)

    def has_binary(self, config: Config) -> bool:
        if (binary := self._executor.binary(config)) not in self._present:
            self._present[binary] = self._executor.has(config)
        return self._present[binary]

    def offer(
        self, proposals: Iterable[Candidate], trials_left: int, *, most_builds: int = _HORIZON, eager: bool = False
    ) -> None:
        """Start as many proposals as there is room for, best first. On a GPU, `eager` queues all that have a binary."""
        compilers = min(self._executor.width() - len(self._compiling), most_builds)
        best: Iterable[Candidate] = itertools.islice(filter(self._is_open, proposals), _HORIZON)
        if self._executor.overlaps:
            depth = min(max(int(_QUEUED_S / self._typical_s), 2), _MOST_QUEUED) if self._typical_s else _MOST_QUEUED
            timings = (WINDOW if eager else depth) - self.timing
        else:
            timings, top = _ROUND if self._progress.leaders else 1, list(itertools.islice(best, _NEAR_TOP))
            if any(self.has_binary(candidate.config) for candidate in top):
                best, compilers = top, compilers if self._since_build >= _NEAR_TOP else 0
            else:
                best = itertools.chain(top, best)
        for place, candidate in enumerate(filter(self._is_open, best)):
            if self.pending >= trials_left or (compilers <= 0 and (timings <= 0 or place >= WINDOW)):
                break
            if self.has_binary(candidate.config):
                if timings > 0 and place < WINDOW:
                    self._progress.take(candidate)
                    self._built.append((candidate, 0.0))
                    timings -= 1
                    self._since_build += 1
            elif compilers > 0 and (binary := self._executor.binary(candidate.config)) not in self._compiling:
                self._progress.take(candidate)
                self._compiling[binary] = (candidate, self._executor.compile(candidate.config))
                compilers -= 1
                self._since_build = 0
        if self._executor.overlaps:
            self._start_timings()

    def collect(self) -> list[Trial]:
        """Wait a moment at most, and give the trials that have finished."""
        self._finish_builds()
        waited_for: list[Future[Any]] = [*self._measuring, *(future for _, future in self._compiling.values())]
        if waited_for:
            self._executor.wait([future for future in waited_for if self._executor.overlaps or not future.done()])
            self._finish_builds()
        if not self._executor.overlaps and not all(future.done() for future in self._measuring):
            return []
        return self.finished()

    def finished(self) -> list[Trial]:
        trials, self._failed = self._failed, []
        for future in [future for future in self._measuring if future.done()]:
            (candidate, compile_s), reply = self._measuring.pop(future), future.result()
            (found,) = reply.measurements
            self._typical_s += (reply.seconds - self._typical_s) / 4
            self._faults[self._executor.binary(candidate.config)] += reply.fatal
            trials.append(
                Trial(
                    *self._identify(candidate),
                    found.status,
                    found.latency_us,
                    reply.finished_s - self._started_s,
                    compile_s,
                    reply.seconds,
                    found.message,
                    found.disturbed,
                )
            )
        return sorted(trials, key=lambda trial: trial.elapsed_s)

    def _is_open(self, candidate: Candidate) -> bool:
        """Whether it is yet to be tried. One whose binary keeps failing is ruled out here."""
        config, taken = candidate.config, self._progress.taken
        if config not in taken and self._faults[self._executor.binary(config)] >= _FAULTS_PER_BINARY:
            taken.add(config)
        return config not in taken

    def _finish_builds(self) -> None:
        for binary, (candidate, future) in list(self._compiling.items()):
            if future.done():
                del self._compiling[binary]
                if (build := future.result()).status == "ok":
                    self._present[binary] = True
                    self._built.append((candidate, build.seconds))
                else:
                    self._faults[binary] = _FAULTS_PER_BINARY
                    status: Status = build.status
                    self._failed.append(
                        Trial(*self._identify(candidate), status, None, self.elapsed_s, build.seconds, 0, build.message)
                    )
        if self._executor.overlaps or not self._compiling:
            self._start_timings()

    def _start_timings(self) -> None:
        for built in self._built:
            self._measuring[self._executor.measure(built[0].config, self._progress.best_us)] = built
        self._built.clear()

    def _identify(self, candidate: Candidate) -> tuple[Config, int, Origin]:
        return candidate.config, self._space.version(candidate.config.family), candidate.origin
