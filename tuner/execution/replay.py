"""Runs the real search loop on a recorded table, with a simulated clock, to compare strategies without a device."""

import heapq
import itertools
import random
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from tuner.execution.compiling.messages import Build
from tuner.execution.measuring.messages import Measurement, Reply
from tuner.kernels.space import KernelSpace
from tuner.learning.cost_model import CostModel
from tuner.learning.tables import Table
from tuner.records import Config
from tuner.search.loop import Search
from tuner.task import Neighbour, Task

_SETUP_S = 0.01
"""The time that a job takes to make its inputs and reference answers."""


class Conditions(NamedTuple):
    """The host that a replay simulates."""

    compilers: int = 14
    cached: Collection[str] = frozenset()
    """The binaries that need no compiling."""
    noise: float = 0.01
    """The relative spread that is added to each timing."""
    charge_choosing: bool = True
    """Whether this thread's processor time counts, as it would live. Without it a run is exactly repeatable."""


class TableSpace(KernelSpace):
    """The part of the space that a table covers."""

    def __init__(self, table: Table) -> None:
        super().__init__(table.workload, table.device)
        self.table = table
        start = time.thread_time()
        self._recorded = tuple(config for config in super().sample() if config in table.rows)
        self._listing_s = time.thread_time() - start
        self.on_listing: Callable[[float], None] | None = None

    def __contains__(self, config: Config) -> bool:
        return config in self.table.rows and super().__contains__(config)

    def sample(self, seed: int = 0) -> Sequence[Config]:
        """The space is listed once for all runs, though each is charged for the time that it took."""
        if listener := self.on_listing:
            self.on_listing = None
            listener(self._listing_s)
        return self._recorded


class ReplayExecutor:
    """Stands in for the compilers and the device, with the table's times on a simulated clock."""

    def __init__(self, space: TableSpace, conditions: Conditions, seed: int) -> None:
        self._rows, self._conditions, self._rng = space.table.rows, conditions, random.Random(seed)
        self.overlaps = space.device.kind == "cuda"
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()
        self._skipped_s = -time.thread_time() * conditions.charge_choosing
        self._device_free_s, self._setup_s = 0.0, _SETUP_S
        space.on_listing = self._skip if conditions.charge_choosing else None

    def clock_s(self) -> float:
        now_s = self._skipped_s + time.thread_time() * self._conditions.charge_choosing
        while self._events and self._events[0][0] <= now_s + 1e-9:
            heapq.heappop(self._events)[2]()
        return now_s

    def width(self) -> int:
        return self._conditions.compilers

    def binary(self, config: Config) -> str:
        return self._rows[config].binary

    def has(self, config: Config) -> bool:
        return self.binary(config) in self._conditions.cached

    def compile(self, config: Config) -> Future[Build]:
        row = self._rows[config]
        status: Any = row.status if row.status.startswith("compile") else "ok"
        return self._at(self.clock_s() + row.compile_s, Build(status, row.compile_s))

    def measure(self, config: Config, best_us: float | None) -> Future[Reply]:
        row = self._rows[config]
        seconds, self._setup_s = row.measure_s + self._setup_s, 0.0
        self._device_free_s = max(self._device_free_s, self.clock_s()) + seconds
        samples = (row.latency_us * self._rng.lognormvariate(0, self._conditions.noise),) if row.latency_us else ()
        status: Any = row.status
        reply = Reply((Measurement(status, samples),), seconds, self._device_free_s, status in ("crash", "timeout"))
        return self._at(self._device_free_s, reply)

    def wait(self, futures: Collection[Future[Any]]) -> None:
        now_s = self.clock_s()
        if self._events and not any(future.done() for future in futures):
            self._skip(self._events[0][0] - now_s)

    def _skip(self, seconds: float) -> None:
        self._skipped_s += seconds
        self.clock_s()

    def _at(self, time_s: float, result: Any) -> Future[Any]:
        future: Future[Any] = Future()
        heapq.heappush(self._events, (time_s, next(self._numbers), lambda: future.set_result(result)))
        return future


def replay(
    task: Task, space: TableSpace, cost_model: CostModel[Neighbour], conditions: Conditions, kind: type[Search] = Search
) -> Search:
    """A search that is ready to run. `kind` lets a benchmark swap a part of it."""
    return kind(task, space, ReplayExecutor(space, conditions, task.seed), cost_model, 0.0)
