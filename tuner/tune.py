"""A device's tuner: it keeps the processes warm, and takes each task from its seeds to its winner."""

import dataclasses
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from tuner.devices.limits import refusal
from tuner.execution.executor import LiveExecutor
from tuner.execution.pools import DevicePools
from tuner.execution.precompiling import precompile
from tuner.kernels import families
from tuner.kernels.space import KernelSpace
from tuner.learning.starter import Starter
from tuner.ops import Ranged, Workload
from tuner.ranges.records import RangeConfig
from tuner.records import Config, Trial
from tuner.search.final_selection import AbandonedError, FinalSelection, Verdict
from tuner.task import Neighbour, Result, Task, Winner
from warmtune._runtime.detect import LocalDevice

if TYPE_CHECKING:
    from tuner.learning.cost_model import CostModel
    from tuner.ranges.assembly import Assembly

_REPORT_EVERY_S = 0.1
"""The least time between calls to a job's callbacks. They go to a database, which is slower than a trial."""


class KernelError(Exception):
    """No working kernel can be had for a workload or a config. The message gives the cause."""


class Tuner:
    """Tunes workloads on one device. Threads may run tasks at once, sharing the compilers and the device.

    XGBoost is imported only after the child processes have been started, so that all warm up side by side.
    """

    def __init__(self, local: LocalDevice, home: Path, *, starter: bool = True, compilers: int | None = None) -> None:
        """`compilers` fixes the size of the pool, which is otherwise sized to the host and shared out by feedback."""
        self.local, self._home, self._use_starter, self._compilers = local, home, starter, compilers
        self._warming = threading.Lock()
        self._cost_model: CostModel[Neighbour] | None = None
        self._starter = Starter([])

    def __enter__(self) -> Self:
        self.pools = DevicePools(self.local, self._home, self._compilers)
        self._warmer = threading.Thread(target=self._warm_up)
        self._warmer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.pools.close()
        self._warmer.join()

    @property
    def busy_s(self) -> float:
        """The seconds that the device has spent checking and timing."""
        return self.pools.measurer.busy_s

    def wait_ready(self) -> None:
        self._warm_up()
        try:
            self.pools.wait_ready()
        except RuntimeError as error:
            raise KernelError(str(error)) from error

    def run(
        self,
        task: Task,
        on_trials: Callable[[Sequence[Trial]], None] = lambda trials: None,
        cancelled: Callable[[], bool] = lambda: False,
        on_neighbours: Callable[[Sequence[Neighbour]], None] = lambda neighbours: None,
    ) -> Result:
        """Search, and select a winner. The clock starts once the tuner is warm. A callback that raises ends the run."""
        if isinstance(task.workload, Ranged):
            with self._assembly(task.workload, cancelled) as assembly:
                return assembly.tune(task, self._warm_up().informed_by(task.neighbours))
        space = self._space(task.workload)
        from tuner.search.loop import Search

        with LiveExecutor(self.pools, space, self.pools.binaries if task.history else None) as executor:
            start, reporter = time.monotonic(), _Reporter(on_trials, cancelled)
            executor.stage()
            search = Search(self._with_starter(task), space, executor, self._warm_up(), start)
            selection = FinalSelection(executor, task.incumbent, reporter.cancelled, task.others)
            for turn, trials in enumerate(search.run(reporter.cancelled)):
                if turn == 0:
                    on_neighbours(search.neighbours_used())
                if any(trial.status != "ok" for trial in trials) and (lack := self.pools.lack_of_room()):
                    # On a full disk every candidate fails, and the history must not hold that against the configs.
                    reporter.add([trial for trial in trials if trial.status == "ok"])
                    reporter.flush()
                    raise KernelError(lack)
                if executor.overlaps:
                    selection.prepare(search.progress.leaders)
                reporter.add(trials)
            executor.end_search()
            searched = time.monotonic()
            if executor.overlaps and search.progress.leaders:
                executor.stage(final=True)
            reporter.flush()
            stop_reason = search.stop_reason
            try:
                verdict = selection.decide(search.progress.leaders, hurry=stop_reason == "cancelled")
            except AbandonedError:
                verdict, stop_reason = Verdict(), "cancelled"
            if verdict.winner is None and (lack := self.pools.lack_of_room()):
                raise KernelError(lack)
            choosing_s = searched - start - sum(executor.waited_s.values())
            phases_s = {"choosing": choosing_s, **executor.waited_s, "finalists": time.monotonic() - searched}
            seconds = search.scheduler.elapsed_s
            return Result(stop_reason=stop_reason, seconds=seconds, phases_s=phases_s, **verdict._asdict())

    def rebuild(self, workload: Workload, config: Config, cancelled: Callable[[], bool] = lambda: False) -> Winner:
        """Compile one config for exactly this workload, check it and time it. A cancel may raise `AbandonedError`."""
        if isinstance(workload, Ranged):
            with self._assembly(workload, cancelled) as assembly:
                return assembly.build(config.pieces if isinstance(config, RangeConfig) else ())[0]
        space = self._space(workload)
        if config not in space:
            raise KernelError(f"{config.to_json()} does not fit {workload.label} on {self.local.device.id}")
        with LiveExecutor(self.pools, space, self.pools.binaries) as executor:
            selection = FinalSelection(executor, cancelled=cancelled)
            if (winner := selection.decide([(0.0, config)]).winner) is None:
                raise KernelError(self.pools.lack_of_room() or selection.problem)
            return winner

    def _assembly(self, ranged: Ranged, cancelled: Callable[[], bool]) -> "Assembly":
        self._space(ranged.largest)
        from tuner.ranges.assembly import Assembly

        return Assembly(ranged, self.local.device, self.pools, cancelled)

    def precompile(self, idle: Callable[[], bool] = lambda: True) -> bool:
        """Compile the starter history's best binaries for as long as `idle()` holds, and say whether it finished."""
        self.wait_ready()
        device, records = self.local.device, self._starter.records
        alike = [record for record in records if record.device.arch == device.arch]
        return precompile(self.pools, device, alike or records, idle)

    def _warm_up(self) -> "CostModel[Neighbour]":
        with self._warming:
            if self._cost_model is None:
                import tuner.search.loop  # noqa: F401
                from tuner.learning.cost_model import CostModel

                families(self.local.device.kind)
                # On a CPU it must not learn in the background, where it would disturb a timing.
                self._cost_model = CostModel(KernelSpace.of, in_background=self.local.device.kind == "cuda")
                if self._use_starter:
                    self._starter = Starter.packaged(self.local.device.kind)
                    self._cost_model.informed_by(self._starter.records)
            return self._cost_model

    def _space(self, workload: Workload) -> KernelSpace:
        if reason := refusal(self.local.device, workload):
            raise KernelError(f"{workload.label} does not fit: {reason}")
        if reason := workload.why_untestable:
            raise KernelError(f"{workload.label} cannot be checked: {reason}")
        self.wait_ready()
        if not (space := KernelSpace(workload, self.local.device)).families:
            raise KernelError(f"no kernel family serves {workload.label} on {self.local.device.id}")
        return space

    def _with_starter(self, task: Task) -> Task:
        neighbours = (*task.neighbours, *self._starter.nearest(task.workload, self.local.device))
        return dataclasses.replace(task, neighbours=tuple(sorted(neighbours, key=lambda neighbour: neighbour.distance)))


class _Reporter:
    """Spaces out the calls to a job's callbacks."""

    def __init__(self, on_trials: Callable[[Sequence[Trial]], None], cancelled: Callable[[], bool]) -> None:
        self._on_trials, self._cancelled = on_trials, cancelled
        self._held: list[Trial] = []
        self._reported_s = self._asked_s = -_REPORT_EVERY_S

    def add(self, trials: Sequence[Trial]) -> None:
        self._held += trials
        if time.monotonic() - self._reported_s >= _REPORT_EVERY_S:
            self.flush()

    def flush(self) -> None:
        if self._held:
            trials, self._held = self._held, []
            self._on_trials(trials)
            self._reported_s = time.monotonic()

    def cancelled(self) -> bool:
        if time.monotonic() - self._asked_s < _REPORT_EVERY_S:
            return False
        self._asked_s = time.monotonic()
        return self._cancelled()
