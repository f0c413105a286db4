"""A worker whose tuner compiles nothing, for trying the service under faults at a rate that a compiler would not allow.

    python -m benchmarks.harness.stand_in serve|worker ...      the `warmtune` command, with this tuner in its workers

Like the real tuner it measures in a child process, and loses one trial if that dies. A job measures the candidates
0, 1, 2 and so on, once each, so a trial that was lost or doubled shows in the store.
"""

import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from tuner.ops import Ranged, Workload
from tuner.records import Config, Origin, StopReason, Trial
from tuner.task import Neighbour, Result, Task, Winner

TRIAL_S = 0.02
FATAL_SEED = 666
"""A job with this seed kills its worker."""
HOLD = "hold"
"""While the home has a file of this name, each job waits after its first trial, so that a test can catch it running."""
_MEASURE = f"import sys, time\nfor line in sys.stdin: time.sleep({TRIAL_S}); print(line, end='', flush=True)"


class StandIn:
    def __init__(self, home: Path) -> None:
        self.busy_s = 0.0
        self._hold = home / HOLD
        self._device = threading.Lock()
        self._child = self._spawn()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.kill()

    def wait_ready(self) -> None:
        pass

    def run(
        self,
        task: Task,
        on_trials: Callable[[Sequence[Trial]], None],
        cancelled: Callable[[], bool],
        on_neighbours: Callable[[Sequence[Neighbour]], None],
    ) -> Result:
        if task.seed == FATAL_SEED:
            self._wait_while_held()
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        if isinstance(task.workload, Ranged):
            return self._assemble(task, cancelled)
        on_neighbours(task.neighbours[:3])
        trials = list(task.done)
        began = time.monotonic() - (trials[-1].elapsed_s if trials else 0.0)
        reason: StopReason = "max_trials"
        for number in range(len(trials), task.budget.max_trials):
            if number:
                self._wait_while_held()
            if cancelled():
                reason = "cancelled"
                break
            # With neighbours the good candidates come sooner.
            latency_us = 10 + 90 / (1 + number * (30 if task.neighbours else 1)) if self._measure() else None
            config, elapsed_s = Config.of("stand_in", {"number": number}), time.monotonic() - began
            origin: Origin = "seed" if number < len(task.neighbours) else "random"
            trials.append(Trial(config, 1, origin, "ok" if latency_us else "crash", latency_us, elapsed_s))
            on_trials(trials[-1:])
        best = min(((t.latency_us, t.config) for t in trials if t.latency_us), default=None)
        winner = best and _winner(best[1], best[0])
        improved = bool(winner and (not task.incumbent or winner.latency_us < 0.98 * task.incumbent.latency_us))
        seconds = time.monotonic() - began
        return Result(winner, improved, reason, seconds, {"measuring": seconds})

    def rebuild(self, workload: Workload, config: Config, cancelled: Callable[[], bool]) -> Winner:
        return _winner(config, 10.0)

    def precompile(self, idle: Callable[[], bool]) -> bool:
        return True

    def _assemble(self, task: Task, cancelled: Callable[[], bool]) -> Result:
        """A range's own job stores no trials. It times each point's best config once more."""
        began = time.monotonic()
        bests = [point.trials[0] for point in task.neighbours]
        for _ in bests:
            self._measure()
        if cancelled():
            return Result(None, False, "cancelled", time.monotonic() - began)
        winner = _winner(bests[0].config, statistics.geometric_mean(best.latency_us or 1.0 for best in bests))
        return Result(winner, task.incumbent is None, "converged", time.monotonic() - began)

    def _wait_while_held(self) -> None:
        while self._hold.exists():
            time.sleep(TRIAL_S)

    def _measure(self) -> bool:
        with self._device:
            assert self._child.stdin and self._child.stdout
            try:
                self._child.stdin.write(b"measure\n")
                survived = bool(self._child.stdout.readline())
            except BrokenPipeError:
                survived = False
            if not survived:
                self._child.wait()
                self._child = self._spawn()
            self.busy_s += TRIAL_S
            return survived

    def _spawn(self) -> subprocess.Popen[bytes]:
        pipe, command = subprocess.PIPE, [sys.executable, "-S", "-c", _MEASURE]
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, bufsize=0)


def _winner(config: Config, latency_us: float) -> Winner:
    return Winner(config, 1, latency_us, 64, 0, f"// {config.knobs}", b"not a library")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        from service import cli
        from service.worker import launch

        launch.MODULE = "benchmarks.harness.stand_in"
        cli.main()
    else:
        from service.worker import start

        start.main(lambda local, settings: StandIn(settings.home))
