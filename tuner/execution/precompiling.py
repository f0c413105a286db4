"""Compiles the binaries that did best in past searches, before any job asks for them."""

import concurrent.futures
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path

from tuner.execution.compiling.messages import Build, Order
from tuner.execution.pools import DevicePools
from tuner.kernels.space import KernelSpace
from tuner.task import Neighbour
from warmtune._runtime.device import Device

BINARIES_A_RECORD = {"cuda": 16, "cpu": 4}
_POLL_S = 0.01


def precompile(pools: DevicePools, device: Device, records: Sequence[Neighbour], idle: Callable[[], bool]) -> bool:
    """Fill the binary cache for as long as `idle()` holds, and return whether it finished.

    Every record's best binary comes before any record's second best. On a CPU, half the cores stay free.
    """
    width = pools.cores if device.kind == "cuda" else max(pools.cores // 2, 1)
    ranks = itertools.zip_longest(*(_best_orders(record, device, pools.binaries) for record in records))
    running: list[Future[Build]] = []

    def wait_for_fewer_than(count: int) -> bool:
        while (still_idle := idle()) and len(unfinished := [build for build in running if not build.done()]) >= count:
            concurrent.futures.wait(unfinished, _POLL_S, concurrent.futures.FIRST_COMPLETED)
        return still_idle

    try:
        for order in filter(None, itertools.chain.from_iterable(ranks)):
            if not wait_for_fewer_than(width):
                return False
            if not order.path.exists():
                running.append(pools.compile(order, urgent=False))
        return wait_for_fewer_than(1)
    finally:
        for build in running:
            pools.pool.withdraw(build)


def _best_orders(record: Neighbour, device: Device, folder: Path) -> Iterator[Order]:
    """The distinct generic binaries of the record's fastest configs that fit this device."""
    space, seen = KernelSpace(record.workload, device), set[Path]()
    for config in (trial.config for trial in record.trials if trial.latency_us):
        if len(seen) == BINARIES_A_RECORD[device.kind]:
            return
        if config in space and space.families[config.family].generic:
            path = folder / f"{space.kernel(config).binary_key(generic=True)}.so"
            if path not in seen:
                seen.add(path)
                yield Order(record.workload, config, True, path)
