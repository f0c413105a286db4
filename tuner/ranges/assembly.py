"""The last part of a range's job: it surveys the range, builds its library, and checks that at every boundary."""

import concurrent.futures
import itertools
import logging
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Self, TypeVar

import xgboost

from tuner.execution.compiling import cache
from tuner.execution.compiling.messages import Build
from tuner.execution.executor import LiveExecutor
from tuner.execution.measuring.messages import Kernel, Measurement
from tuner.execution.pools import DevicePools
from tuner.kernels.space import KernelSpace
from tuner.ops.lib.ranged import Ranged, Sizes
from tuner.ranges import dispatcher, linking
from tuner.ranges import sizes as spacing
from tuner.ranges.covering import Covering, RangeError, cover
from tuner.ranges.records import FAMILY, Piece, RangeConfig, Timing
from tuner.ranges.selection import choose_pieces
from tuner.ranges.survey import Survey
from tuner.records import Config, StopReason
from tuner.search.final_selection import AbandonedError
from tuner.task import Result, Task, Winner
from warmtune._runtime.device import Device

logger = logging.getLogger(__name__)

SURVEY_SHARE = 0.25
"""The share of a range's seconds that its survey may take."""
RAGGED_CHECKS = 8
_ATTEMPTS = 4
_CLEAR_LOSS = 1.02
_POLL_S = 0.05

Outcome = TypeVar("Outcome")


class Assembly:
    """Makes one range's library. Soon after a cancel it raises `AbandonedError`, and leaving it withdraws its work."""

    def __init__(self, ranged: Ranged, device: Device, pools: DevicePools, cancelled: Callable[[], bool]) -> None:
        self._ranged, self._device, self._pools, self._cancelled = ranged, device, pools, cancelled
        self._folder = Path(tempfile.mkdtemp(dir=pools.scratch))
        self._builds: list[Future[Build]] = []
        self.phases_s = dict.fromkeys(("surveying", "compiling", "checking"), 0.0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for build in self._builds:
            self._pools.pool.withdraw(build)
        shutil.rmtree(self._folder, ignore_errors=True)

    def tune(self, task: Task, prior: xgboost.Booster | None) -> Result:
        """The task's neighbours are the range's points, with their trials."""
        start = time.monotonic()
        deadline = start + SURVEY_SHARE * task.budget.max_seconds
        try:
            survey = Survey(self._ranged, self._device, task.neighbours, prior)
            survey.run(self._pools, self._wait, lambda: time.monotonic() < deadline)
            self.phases_s["surveying"] = time.monotonic() - start
            winner, incumbent_us = self._first_working(survey, task.incumbent)
        except AbandonedError:
            return Result(None, False, "cancelled", time.monotonic() - start, self.phases_s)
        reason: StopReason = "converged" if start + self.phases_s["surveying"] < deadline else "max_seconds"
        improved = incumbent_us is None or incumbent_us > _CLEAR_LOSS * winner.latency_us
        return Result(winner, improved, reason, time.monotonic() - start, self.phases_s, retimed_us=(incumbent_us,))

    def build(self, pieces: Sequence[Piece], incumbent: Winner | None = None) -> tuple[Winner, float | None]:
        """Give the checked library that has these pieces, and the incumbent's latency beside it, if that works."""
        start = time.monotonic()
        covering = cover(self._ranged, self._device, pieces)
        library, entry = self.compile(covering)
        compiled = time.monotonic()
        self.phases_s["compiling"] += compiled - start
        latencies, ratios = self._check(covering, library, incumbent)
        self.phases_s["checking"] += time.monotonic() - compiled
        timings = (Timing(tuple(self._ranged.named(sizes).items()), round(us, 3)) for sizes, us in latencies.items())
        config = RangeConfig(FAMILY, (), tuple(pieces), tuple(timings))
        typical_us = statistics.geometric_mean(latencies[sizes] for sizes in spacing.points(self._ranged))
        code = entry.source, entry.library
        winner = Winner(config, 1, typical_us, library.workspace_bytes, library.packed_bytes, *code)
        return winner, typical_us * statistics.geometric_mean(ratios) if ratios else None

    def _first_working(self, survey: Survey, incumbent: Winner | None) -> tuple[Winner, float | None]:
        """Build a library. If one of its kernels fails, build another without that kernel's config."""
        excluded: set[Config] = set()
        for attempt in itertools.count(1):
            try:
                pieces = choose_pieces(self._ranged, self._device, survey.latencies, survey.best_guesses, excluded)
                return self.build(pieces, incumbent)
            except RangeError as error:
                if attempt == _ATTEMPTS or not error.culprits:
                    raise
                logger.warning("a library for %s failed: %s", self._ranged.label, error)
                excluded |= error.culprits
        raise AssertionError("the loop ends by returning or raising")

    def compile(self, covering: Covering) -> tuple[Kernel, cache.Entry]:
        """Give the library, not yet checked, and its bytes and source."""
        orders = linking.binary_orders(covering, self._folder)
        started = [(order, self._order(order)) for order in orders.values() if not order.path.exists()]
        if failed := {order.config: build for order, future in started if (build := self._wait(future)).status != "ok"}:
            raise RangeError(f"a kernel did not compile: {next(iter(failed.values())).message}", failed)
        binaries, packed_bytes = linking.lay_out(covering, orders)
        signature = self._ranged.signature(covering.workspace_bytes, packed_bytes)
        path = self._folder / f"library-{len(self._builds)}.so"
        link = linking.LinkOrder(dispatcher.write(covering, signature, binaries), list(orders.values()), path)
        build = self._wait(self._order(link))
        if (entry := cache.read(path)) is None:
            raise RangeError(f"the library did not link: {build.message}")
        return Kernel(path, None, covering.workspace_bytes, packed_bytes), entry

    def _order(self, order: linking.BinaryOrder | linking.LinkOrder) -> Future[Build]:
        self._builds.append(self._pools.compile(order, urgent=True))
        return self._builds[-1]

    def _check(
        self, covering: Covering, library: Kernel, incumbent: Winner | None
    ) -> tuple[dict[Sizes, float], list[float]]:
        """Give the library's latency at each size that was checked, and the incumbent's over each of those."""
        rng, boundaries = random.Random(), covering.boundaries()
        ragged = (spacing.ragged(self._ranged, rng) for _ in range(RAGGED_CHECKS))
        kernels = [library]
        if incumbent:
            (path := self._folder / "incumbent.so").write_bytes(incumbent.library)
            kernels.append(Kernel(path, None, incumbent.workspace_bytes, incumbent.packed_bytes))
        latencies, ratios = {}, []
        for sizes in sorted({*boundaries, *spacing.points(self._ranged), *ragged}):
            own, *rivals = self._measure(sizes, kernels)
            if any(rival.status != "ok" for rival in rivals):  # A crash takes both with it.
                kernels, (own, *rivals) = [library], self._measure(sizes, [library])
            if (latency_us := own.latency_us) is None:
                message = f"at {self._ranged.at(sizes).label} its check gave {own.status}: {own.message}"
                raise RangeError(message, filter(None, [covering.config_at(sizes)]))
            latencies[sizes] = latency_us
            ratios += [rival.latency_us / latency_us for rival in rivals if rival.latency_us]
        return latencies, ratios if len(kernels) > 1 else []

    def _measure(self, sizes: Sizes, kernels: Sequence[Kernel]) -> Sequence[Measurement]:
        point = self._ranged.at(sizes)
        shaped = self._ranged.signature(1, 1).at(sizes)
        # A batch of 1 has an axis here that the point's tensors lack.
        shapes = tuple(shaped[each.name] for each in point.tensors if len(shaped[each.name].shape) > len(each.shape))
        with LiveExecutor(self._pools, KernelSpace(point, self._device), None) as executor:
            return self._wait(executor.compare([kernel._replace(reshaped=shapes) for kernel in kernels])).measurements

    def _wait(self, future: Future[Outcome]) -> Outcome:
        while not self._cancelled():
            if concurrent.futures.wait([future], _POLL_S).done:
                return future.result()
        raise AbandonedError("the range was no longer wanted")
