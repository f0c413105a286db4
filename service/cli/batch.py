"""Tunes a list of workloads, with a limited number submitted at a time, and reports each in order as it ends."""

import json
import math
import secrets
import sys
import time
from collections import deque
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from pydantic import ValidationError
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from service.cli.connection import Connection
from service.jobs.requests import JobRequest
from service.problems import ProblemError, invalid
from tuner.ops import Workload

WINDOW = 64
"""The limit on open jobs. It is enough to keep a small fleet busy, and few enough to cancel at once."""
POLL_S = 0.1
INTERRUPTED = 130

Job = dict[str, Any]


class Batch:
    def __init__(
        self, connection: Connection, options: dict[str, Any], *, as_json: bool, began: float | None = None
    ) -> None:
        """With the Unix time at which the command `began`, the first search also reports the start-up before it."""
        self._began = began
        self._connection = connection
        self._options = options
        self._as_json = as_json
        self._open: deque[Job] = deque()
        self._status = 0
        console = Console(stderr=True)
        self._progress = Progress(
            MofNCompleteColumn(),
            BarColumn(bar_width=16),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            refresh_per_second=4,
            disable=as_json or not console.is_terminal,
        )
        self._bar = self._progress.add_task("starting")

    def run(self, workloads: Sequence[Workload]) -> int:
        """Tune the workloads and return the exit status. Ctrl-C cancels the open jobs, which keep their best so far."""
        try:
            if workloads:
                JobRequest(workload=workloads[0], **self._options)
        except ValidationError as error:
            raise invalid(error.errors()) from None
        self._progress.update(self._bar, total=len(workloads) + len(self._open))
        with self._progress:
            try:
                waiting = deque(workloads)
                while waiting or self._open:
                    while waiting and len(self._open) < WINDOW and self._submit(waiting[0]):
                        waiting.popleft()
                    self._report_first()
            except KeyboardInterrupt:
                self._cancel()
                return INTERRUPTED
        return self._status

    def follow(self, jobs: Sequence[Job]) -> int:
        """Report jobs that the service has queued already, as `run` does, and return the exit status."""
        self._open += jobs
        return self.run([])

    def _submit(self, workload: Workload) -> bool:
        """Submit one workload. Return False if the queue or the token's quota has no room for it yet."""
        body = {"workload": workload.model_dump(mode="json"), **self._options}
        try:
            headers = {"Idempotency-Key": secrets.token_hex(16)}
            self._open.append(self._connection.call("POST", "/v1/jobs", json=body, headers=headers))
        except ProblemError as problem:
            if problem.status == 429:
                self._progress.update(self._bar, description=problem.detail)
                self._connection.need_worker()
                time.sleep(0 if self._open else 1)
                return False
            if [field for field, _ in problem.errors] != ["workload"]:
                raise
            # One workload that is too large for the device does not stop the rest.
            refusal = {"status": "failed", "workload": body["workload"], "error": problem.errors[0][1], "best": None}
            self._open.append(refusal | {"label": workload.label, "refused": True})
        return True

    def _report_first(self) -> None:
        if not self._open:
            return
        job = self._wait(self._open[0])
        if job.get("control_id"):
            self._wait(self._get(job["control_id"]))
            job = self._get(job["id"])
        self._open.popleft()
        self._progress.advance(self._bar)
        self._print(job)
        self._status = max(self._status, 2 if "refused" in job else int(job["status"] != "succeeded"))

    def _wait(self, job: Job) -> Job:
        pause_s, ask_at = 0.0, time.monotonic() + 5
        while _is_open(job):
            self._connection.need_worker()
            if job["status"] == "queued" and time.monotonic() > ask_at:
                ask_at = math.inf
                if not any(d["workers"] for d in self._connection.items("/v1/devices") if d["id"] == job["device"]):
                    print(f"warmtune: waiting, as no worker has {job['device']} at present", file=sys.stderr)
            self._progress.update(self._bar, description=_so_far(job))
            time.sleep(pause_s)
            job, pause_s = self._get(job["id"]), POLL_S
        return job

    def _get(self, job_id: str) -> Job:
        job: Job = self._connection.call("GET", f"/v1/jobs/{job_id}")
        return job

    def _cancel(self) -> None:
        print("warmtune: interrupted; cancelling, and keeping the best so far", file=sys.stderr)
        latest = []
        # Cancel the last job first, so that a worker does not start the next job as each one ends.
        for job in reversed([job for job in self._open if "id" in job]):
            try:
                if job["control_id"]:
                    self._connection.call("POST", f"/v1/jobs/{job['control_id']}/cancel")
                latest.append(self._connection.call("POST", f"/v1/jobs/{job['id']}/cancel"))
            except ProblemError as problem:
                if problem.status != 403:  # An older service lets only the first submitter cancel a shared job.
                    raise
        for job in map(self._wait, reversed(latest)):
            if job["best"]:
                self._print(job)

    def _print(self, job: Job) -> None:
        start_up_s = None
        if self._began and job.get("started_at") and job.get("trials"):
            start_up_s = datetime.fromisoformat(job["finished_at"]).timestamp() - job["seconds"] - self._began
            self._began = None
        print(json.dumps(job) if self._as_json else _outcome(job, start_up_s), flush=True)


def _is_open(job: Job) -> bool:
    return job["status"] in ("queued", "running")


def _so_far(job: Job) -> str:
    best = f", best {job['fastest_us']:,.2f} µs" if job["fastest_us"] else ""
    state = f"{job['trials']} trials{best}" if job["status"] == "running" else "queued"
    return f"{state}: {job['label']}" + ("" if job["history"] else " (no history)")


def _outcome(job: Job, start_up_s: float | None) -> str:
    if job["best"] is None:
        return f"{job['label']}: {job['status']}" + (f": {job['error']}" if job["error"] else "")
    after = "" if start_up_s is None else f" after {start_up_s:.1f} s of start-up"
    how = f"{job['trials']} trial{'s' * (job['trials'] != 1)} in {job['seconds']:.1f} s{after}, {job['stop_reason']}"
    if job["repeat_of"]:
        how = "from the store"
    elif (saving := job["saving"]) and saving["kind"] == "measured":
        how += f", {saving['saved_s']:.1f} s saved by history"
        if control_s := saving.get("basis_search_s"):  # An older service does not give it.
            how += f"; the control searched for {control_s:.1f} s"
    return f"{job['label']}: {job['best']['latency_us']:,.2f} µs ({how}), schedule {job['best']['schedule_id']}"
