"""Gets the kernels of a graph: from the cache, or else from a service, which tunes them in one batch."""

import functools
import os
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm.auto import tqdm

from warmtune import _host
from warmtune._client import Client
from warmtune._errors import JobError, NotTunedError, RefusedError, UnavailableError, WarmtuneError
from warmtune._kernel import Kernel, open_kernel
from warmtune._local import LocalClient
from warmtune._records import Job
from warmtune._workload import Workload

_PATIENCE_S = 5.0
_RANGE_FACTOR = 3
"""A range gets this many times a point's seconds, since it tunes several points."""
_DOWN_S = 60.0
"""After the service was found to be down, only the cache is asked for this long."""
_STALL_S = 120.0
"""Waiting ends when none of a graph's jobs has run for this long. They stay queued, for a later compile."""
_IDLE_S = 120.0
"""The local store's service is stopped after this long without a graph, since its worker holds memory on the device."""


def supply_for(device: str) -> "Supply":
    """Give the one supply that this process uses for a device, such as `cuda:0`, under the present settings."""
    return _supply(device, *map(os.environ.get, ("WARMTUNE_SERVER", "WARMTUNE_TOKEN", "WARMTUNE_HOME")))


@functools.cache
def _supply(device: str, server: str | None, token: str | None, home: str | None) -> "Supply":
    return Supply(Client(server, token=token, patience_s=_PATIENCE_S) if server else LocalClient([device]), device)


class Supply:
    """The kernels of one device."""

    def __init__(self, client: Client, device: str) -> None:
        self._client, self._device = client, _host.device_id(device)
        self._is_local = isinstance(client, LocalClient)
        self._outage, self._down_until = "", 0.0
        self._lock = threading.Lock()
        self._idle_timer: threading.Timer | None = None
        self.cache = client._cache

    def kernels(self, workloads: Sequence[Workload], budget: Mapping[str, Any]) -> dict[str, Kernel | str]:
        """Give a kernel for each workload's key, or the reason why there is none."""
        found: dict[str, Kernel | str] = {}
        if self._is_local or time.monotonic() < self._down_until:  # starting the local service would take seconds
            found |= {each.key: kernel for each in workloads if (kernel := self._cached(each)) is not None}
        missing = [each for each in workloads if each.key not in found]
        if missing and time.monotonic() >= self._down_until:
            with self._lock:
                try:
                    self._fetch_or_tune(missing, budget, found)
                except WarmtuneError as error:
                    self._outage, self._down_until = str(error), time.monotonic() + _DOWN_S
                finally:
                    self._stop_when_idle()
        return {each.key: found.get(each.key) or self._cached(each) or self._outage for each in workloads}

    def _fetch_or_tune(
        self, workloads: Sequence[Workload], budget: Mapping[str, Any], found: dict[str, Kernel | str]
    ) -> None:
        """Add to `found`, so that an error loses nothing that came before it."""
        untuned = []
        for workload in workloads:
            try:
                found[workload.key] = self._fetch(workload)
            except NotTunedError:
                untuned.append(workload)
            except RefusedError as refusal:
                if refusal.status != 422:
                    raise
                found[workload.key] = str(refusal)
        if not untuned:
            return
        self._require_worker()
        ranged = [each for each in untuned if any(isinstance(size, Mapping) for size in each.fields.values())]
        jobs = self._submit([each for each in untuned if each not in ranged], budget, found)
        jobs += self._submit(ranged, {**budget, "max_seconds": _RANGE_FACTOR * budget["max_seconds"]}, found)
        with tqdm(total=len(jobs), desc="warmtune: tuning", unit="workload") as progress:
            for workload, job in jobs:
                try:
                    self._wait(job, [other for _, other in jobs])
                    found[workload.key] = self._fetch(workload)
                except (JobError, NotTunedError) as error:
                    found[workload.key] = str(error)
                progress.update()

    def _submit(
        self, workloads: Sequence[Workload], budget: Mapping[str, Any], found: dict[str, Kernel | str]
    ) -> list[tuple[Workload, Job]]:
        """Submit the workloads together. If one of them is refused, so is the batch, and each is then sent alone."""
        try:
            jobs = self._client.submit_many([each.fields for each in workloads], device=self._device, **budget)
        except RefusedError as refusal:
            if refusal.status != 422:
                raise
            if len(workloads) > 1:
                return [pair for each in workloads for pair in self._submit([each], budget, found)]
            found[workloads[0].key] = str(refusal)
            return []
        return list(zip(workloads, jobs, strict=True))

    def _require_worker(self) -> None:
        if self._is_local:
            return
        try:
            workers = self._client._transport.send("GET", "/v1/workers", params={"device": self._device}).json()[
                "items"
            ]
        except RefusedError as refusal:
            if refusal.status != 422:
                raise
            workers = []
        if not any(worker["status"] in ("starting", "running") for worker in workers):
            raise NotTunedError(f"{self._client._transport.server} has no worker for {self._device}")

    def _wait(self, job: Job, batch: Sequence[Job]) -> None:
        progress = None
        while True:
            try:
                self._client.wait(job, timeout_s=_STALL_S)
                return
            except TimeoutError:
                earlier, progress = progress, [self._client.job(each).status for each in batch]
                if "running" not in progress and earlier in (None, progress):
                    raise UnavailableError(f"no worker has taken the jobs for {_STALL_S:.0f} s") from None

    def _fetch(self, workload: Workload) -> Kernel:
        kernel = self._client.kernel(workload.fields, device=self._device)
        if "batch" not in workload.fields and isinstance(kernel.schedule.workload.get("batch"), Mapping):
            raise NotTunedError("the range that covers it needs an axis for the batch")
        self.cache.remember(self._question(workload), kernel.schedule)
        return kernel

    def _cached(self, workload: Workload) -> Kernel | None:
        schedule = self.cache.schedule(self._question(workload))
        if schedule is None or (library := self.cache.library(schedule)) is None:
            return None
        try:
            return open_kernel(schedule, library)
        except WarmtuneError:  # It may be from before an upgrade of TVM.
            return None

    def _question(self, workload: Workload) -> str:
        return f"backend {self._device} {workload.key}"

    def _stop_when_idle(self) -> None:
        if not isinstance(client := self._client, LocalClient):
            return

        def stop() -> None:
            with self._lock:
                if self._idle_timer is threading.current_thread():
                    client.service.close()

        self._idle_timer = threading.Timer(_IDLE_S, stop)
        self._idle_timer.daemon = True
        self._idle_timer.start()
