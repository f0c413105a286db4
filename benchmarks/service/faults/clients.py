"""The clients of a fleet under faults. Each is careful: it tries the APIs in turn until one answers."""

import contextlib
import itertools
import random
import threading
import time
from typing import Any, Literal, NamedTuple

import httpx

from benchmarks.harness.processes import wait_for
from benchmarks.service.faults.fleet import Fleet

Kind = Literal["job", "range", "study", "cancelled job", "cancelled range"]

KEPT_TRIALS = 3
_MIX: tuple[Kind, ...] = ("job", "range", "study", "cancelled job", "job", "cancelled range")
_ROUND = 20
"""Of this many requests, the first are those of the mix, and the others are plain jobs."""
_STUDY_CONFIGS = 8
_PRUNING_PAUSE_S = 5.0


class Accepted(NamedTuple):
    kind: Kind
    id: str
    told: frozenset[int] = frozenset()
    """The configs of a study whose trials the service has acknowledged."""


def request(fleet: Fleet, number: int, trials: int) -> Accepted:
    """Make the run's request with this number. No two requests share a workload or a kernel."""
    kind = _MIX[place] if (place := number % _ROUND) < len(_MIX) else "job"
    if kind == "study":
        return _study(fleet, number)
    workload = {"op": "matmul", "m": "1..16" if kind.endswith("range") else 64, "n": 64, "k": 1 + number}
    job = _post(fleet, "/v1/jobs", {"workload": workload, "budget": {"max_trials": trials}}, f"job {number}")
    if kind.startswith("cancelled"):
        time.sleep(random.Random(number).uniform(0.0, 0.5))
        _post(fleet, f"/v1/jobs/{job['id']}/cancel", {}, may_be_gone=True)
    return Accepted(kind, job["id"])


def keep_pruning(fleet: Fleet, done: threading.Event) -> None:
    """Prune all that has ended, again and again, and go through the store a last time once `done` is set."""
    is_last = False
    while not is_last:
        is_last, body = done.wait(_PRUNING_PAUSE_S), {"older_than_days": 0, "keep_trials": KEPT_TRIALS}
        while cursor := _post(fleet, "/v1/prune", body)["next"]:
            body["cursor"] = cursor


def _study(fleet: Fleet, number: int) -> Accepted:
    question = {"kernel": f"kernel {number}", "version": "1", "device": "any", "shape": {"n": 1}}
    study = _post(fleet, "/v1/studies", question | {"space": {"tile": list(range(_STUDY_CONFIGS))}})
    told: set[int] = set()
    while configs := _post(fleet, f"/v1/studies/{study['id']}/ask", {"count": 3})["configs"]:
        outcomes = [{"config": config, "latency_us": 10 + config["tile"]} for config in configs]
        _post(fleet, f"/v1/studies/{study['id']}/tell", {"trials": outcomes})
        told |= {config["tile"] for config in configs}
    return Accepted("study", study["id"], frozenset(told))


def _post(fleet: Fleet, path: str, body: object, key: str | None = None, *, may_be_gone: bool = False) -> Any:
    """`may_be_gone` is for a cancel that is sent again, since its job may have been pruned by then."""
    ports = itertools.cycle(random.sample(fleet.ports, len(fleet.ports)))

    def attempt() -> Any:
        with contextlib.suppress(httpx.TransportError), httpx.Client(trust_env=False, verify=False) as client:
            headers = {"Idempotency-Key": key} if key else {}
            response = client.post(f"http://127.0.0.1:{next(ports)}{path}", json=body, headers=headers, timeout=60)
            if response.status_code == 404 and may_be_gone:
                return response.json()
            return None if response.status_code in (429, 503) else response.raise_for_status().json()
        return None

    return wait_for(attempt, 600, every_s=0.2)
