"""The client of one service. It imports slow modules only when it first needs them."""

import os
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self
from urllib.parse import quote

from warmtune._cache import Cache, default_folder
from warmtune._errors import JobError, NotTunedError, RefusedError, UnavailableError
from warmtune._kernel import Kernel, open_kernel
from warmtune._records import Job, Match, Schedule, job_from, schedule_from

if TYPE_CHECKING:
    from warmtune._workload import Workload

_DEFAULT_SERVER = "http://127.0.0.1:8000"
_LONGEST_POLL_S = 0.5


class Client:
    """Submits workloads to one service, and fetches their winners. Threads may share a client.

    `server` and `token` default to WARMTUNE_SERVER and WARMTUNE_TOKEN. `cache` is the folder for answers and libraries.
    While the service is down or its queue is full, a request is sent again for up to `patience_s` seconds.
    """

    def __init__(
        self,
        server: str | None = None,
        *,
        token: str | None = None,
        cache: str | os.PathLike[str] | None = None,
        patience_s: float = 30.0,
    ) -> None:
        from warmtune._transport import Transport

        server = server or os.environ.get("WARMTUNE_SERVER") or _DEFAULT_SERVER
        self._transport = Transport(server, token or os.environ.get("WARMTUNE_TOKEN"), patience_s)
        self._cache = Cache(default_folder() if cache is None else Path(cache), self._transport.server)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the client's connections. The kernels that it gave go on working."""
        self._transport.close()

    def submit(
        self,
        workload: Mapping[str, Any],
        *,
        device: str = "auto",
        strategy: Literal["xgboost", "genetic"] = "xgboost",
        max_trials: int | None = None,
        max_seconds: float | None = None,
        history: bool = True,
        force: bool = False,
        seed: int = 0,
    ) -> Job:
        """Ask for the workload to be tuned on one of the service's devices. A retried request still makes one job."""
        wanted = _workload(workload)
        limits = {"max_trials": max_trials, "max_seconds": max_seconds}
        body = {
            "workload": wanted.fields,
            "device": device,
            "strategy": strategy,
            "budget": {name: limit for name, limit in limits.items() if limit is not None},
            "history": history,
            "force": force,
            "seed": seed,
        }
        headers = {"Idempotency-Key": secrets.token_hex(16)}
        return job_from(self._post("/v1/jobs", wanted, json=body, headers=headers))

    def job(self, job: Job | str) -> Job:
        """Fetch the current state of a job, given as a `Job` or by its id."""
        return job_from(self._transport.send("GET", _path(job)).json())

    def wait(self, job: Job | str, *, timeout_s: float | None = None) -> Job:
        """Wait until the job has succeeded or been cancelled, and give it. After a `TimeoutError` the job goes on."""
        began, pause_s = time.monotonic(), 0.02
        while (job := self.job(job)).status in ("queued", "running"):
            left_s = pause_s if timeout_s is None else began + timeout_s - time.monotonic()
            if left_s <= 0:
                raise TimeoutError(f"job {job.id} is still {job.status} after {timeout_s} s")
            time.sleep(min(pause_s, left_s))
            pause_s = min(1.2 * pause_s, _LONGEST_POLL_S)
        if job.status == "failed":
            raise JobError(f"job {job.id} failed: {job.error}")
        return job

    def cancel(self, job: Job | str) -> Job:
        """Ask the job to stop and keep its best so far. Use `wait` to learn when it has stopped."""
        return job_from(self._transport.send("POST", f"{_path(job)}/cancel").json())

    def lookup(self, workload: Mapping[str, Any], *, device: str = "auto") -> Match | None:
        """Find the workload's winner on one of the service's devices, or else the nearest winner, or else None."""
        wanted = _workload(workload)
        question = f"lookup {device} {wanted.key}"
        known = self._cache.schedule(question)
        try:
            match = self._ask(wanted, device, brief=known is not None)
        except UnavailableError:
            if known is None:
                raise
            return Match(exact=True, distance=0.0, schedule=known, cached=True)
        self._cache.remember(question, match.schedule if match and match.exact else None)
        return match

    def kernel(self, workload: Mapping[str, Any], *, device: str = "auto") -> Kernel:
        """Load the winner for exactly this workload. Here `auto`, `cpu`, `cuda` and `cuda:N` mean local devices."""
        from warmtune import _host

        wanted = _workload(workload)
        try:
            device = _host.device_id(device)
        except NotTunedError:
            wanted.refuse_if_invalid()
            raise
        # Lookups have entries of their own, since a lookup may learn of a winner whose library was never fetched.
        question = f"kernel {device} {wanted.key}"
        known = self._cache.schedule(question)
        kept = self._cache.library(known) if known else None
        try:
            schedule = self._winner(wanted, device, brief=kept is not None)
            _host.able_to_run(schedule)
            library = self._cache.library(schedule) or self._download(schedule)
        except UnavailableError:
            if known is None or kept is None:
                raise
            schedule, library = known, kept
        kernel = open_kernel(schedule, library)
        self._cache.remember(question, schedule)
        return kernel

    def _post(self, path: str, workload: "Workload", *, brief: bool = False, **options: Any) -> Any:
        """Send a request about a workload. If the service is down, one that seems invalid is refused at once."""
        try:
            return self._transport.send("POST", path, brief=brief, once=workload.fault is not None, **options).json()
        except UnavailableError:
            if not brief:  # a brief request has a cached answer, so the service has accepted this workload before
                workload.refuse_if_invalid()
            raise

    def _ask(self, workload: "Workload", device: str, *, brief: bool) -> Match | None:
        body = {"workload": workload.fields, "device": device}
        try:
            answer = self._post("/v1/schedules/lookup", workload, json=body, brief=brief)
        except RefusedError as refusal:
            if refusal.status != 404:
                raise
            return None
        schedule = schedule_from(answer["schedule"])
        exact = answer["match"] == "exact" and workload.released in (None, _workload(schedule.workload).released)
        return Match(exact=exact, distance=answer["distance"], schedule=schedule, cached=False)

    def _winner(self, workload: "Workload", device: str, *, brief: bool) -> Schedule:
        missing = f"{workload.label} has not been tuned on {device}"
        try:
            match = self._ask(workload, device, brief=brief)
        except RefusedError as refusal:
            # A device that the service does not know has no winners, which is no fault of the workload.
            if refusal.status != 422 or any(field.startswith("workload") for field in refusal._fields):
                raise
            raise NotTunedError(f"{missing} ({refusal})") from None
        if match is None:
            raise NotTunedError(f"{missing}: submit it first")
        if not match.exact:
            near = f"{_workload(match.schedule.workload).label} on {match.schedule.device}, {match.schedule.toolchain}"
            raise NotTunedError(f"{missing}: submit it first (the nearest is {near})")
        return match.schedule

    def _download(self, schedule: Schedule) -> Path:
        try:
            response = self._transport.send("GET", f"/v1/schedules/{quote(schedule.id, safe='')}/library")
        except RefusedError as refusal:
            if refusal.status != 409:
                raise
            raise NotTunedError(str(refusal)) from None
        return self._cache.add_library(schedule, response.content)


def _workload(fields: Mapping[str, Any]) -> "Workload":
    from warmtune._workload import Workload

    return Workload(fields)


def _path(job: Job | str) -> str:
    job_id = job if isinstance(job, str) else job.id
    if not job_id.strip("."):
        raise ValueError(f"{job_id!r} is not a job's id")
    return f"/v1/jobs/{quote(job_id, safe='')}"
