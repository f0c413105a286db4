"""The client of one service. What is slow to import is imported when it is first needed."""

import os
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self
from urllib.parse import quote

from warmtune._cache import Cache, default_folder
from warmtune._errors import JobError, NotTunedError, RefusedError, UnavailableError
from warmtune._kernel import Kernel
from warmtune._records import Job, Match, Schedule, job_from, schedule_from

if TYPE_CHECKING:
    from tuner.ops import Workload

_DEFAULT_SERVER = "http://127.0.0.1:8000"
_LONGEST_POLL_S = 0.5


class Client:
    """`server` and `token` default to WARMTUNE_SERVER and WARMTUNE_TOKEN. Threads may share a client.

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
        """Close its connections. Its kernels go on working."""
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
        """Ask for the workload to be tuned on one of the service's devices. However often it is sent, it is one job."""
        limits = {"max_trials": max_trials, "max_seconds": max_seconds}
        body = {
            "workload": _parse(workload).model_dump(mode="json", exclude_defaults=True),
            "device": device,
            "strategy": strategy,
            "budget": {name: limit for name, limit in limits.items() if limit is not None},
            "history": history,
            "force": force,
            "seed": seed,
        }
        headers = {"Idempotency-Key": secrets.token_hex(16)}
        return job_from(self._transport.send("POST", "/v1/jobs", json=body, headers=headers).json())

    def job(self, job: Job | str) -> Job:
        """The job, or the job with this id, as it is now."""
        return job_from(self._transport.send("GET", _path(job)).json())

    def wait(self, job: Job | str, *, timeout_s: float | None = None) -> Job:
        """The job once it has succeeded or been cancelled. After a `TimeoutError` it goes on."""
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
        """Ask the job to stop and keep its best so far. `wait` tells when it has."""
        return job_from(self._transport.send("POST", f"{_path(job)}/cancel").json())

    def lookup(self, workload: Mapping[str, Any], *, device: str = "auto") -> Match | None:
        """The winner on one of the service's devices, else the nearest, else None."""
        wanted = _parse(workload)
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
        """The winner for exactly this workload, loaded. Here `auto`, `cpu`, `cuda` and `cuda:N` mean this host's."""
        from warmtune import _host

        wanted, device = _parse(workload), _host.device_id(device)
        # Apart from the lookups' entries, since a lookup may learn of a winner whose library was never fetched.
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
        from warmtune._calls import Caller

        kernel = Kernel(schedule, library, Caller(schedule, library))
        self._cache.remember(question, schedule)
        return kernel

    def _ask(self, workload: "Workload", device: str, *, brief: bool) -> Match | None:
        body = {"workload": workload.model_dump(mode="json", exclude_defaults=True), "device": device}
        try:
            answer = self._transport.send("POST", "/v1/schedules/lookup", json=body, brief=brief).json()
        except RefusedError as refusal:
            if refusal.status != 404:
                raise
            return None
        schedule = schedule_from(answer["schedule"])
        exact = answer["match"] == "exact" and _parse(schedule.workload) == workload
        return Match(exact=exact, distance=answer["distance"], schedule=schedule, cached=False)

    def _winner(self, workload: "Workload", device: str, *, brief: bool) -> Schedule:
        missing = f"{workload.label} has not been tuned on {device}"
        try:
            match = self._ask(workload, device, brief=brief)
        except RefusedError as refusal:
            if refusal.status != 422:
                raise
            raise NotTunedError(f"{missing} ({refusal})") from None
        if match is None:
            raise NotTunedError(f"{missing}: submit it first")
        if not match.exact:
            near = f"{_parse(match.schedule.workload).label} on {match.schedule.device}, {match.schedule.toolchain}"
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


def _parse(workload: Mapping[str, Any]) -> "Workload":
    from pydantic import ValidationError

    from service.problems import invalid
    from tuner.ops import parse_workload

    try:
        return parse_workload(dict(workload) if isinstance(workload, Mapping) else workload)
    except ValidationError as error:
        raise RefusedError(f"workload: {invalid(error.errors()).detail}") from None


def _path(job: Job | str) -> str:
    job_id = job if isinstance(job, str) else job.id
    if not job_id.strip("."):
        raise ValueError(f"{job_id!r} is not a job's id")
    return f"/v1/jobs/{quote(job_id, safe='')}"
