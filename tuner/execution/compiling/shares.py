"""Divides the compile cores among the jobs on one device, giving each the fewest that keep the device fed."""

import math
import threading
from dataclasses import dataclass

_REVIEW_S = 0.5
"""How often a job's share is reviewed. It is about one compilation, so that a change has shown its effect."""
_FED = 0.9


@dataclass
class _Claim:
    cores: int
    reviewed_s: float
    busy_s: float


class Shares:
    def __init__(self, cores: int, *, adaptive: bool = True) -> None:
        self._cores, self._adaptive = cores, adaptive
        self._claims: dict[object, _Claim] = {}
        self._lock = threading.Lock()

    def width(self, job: object, now_s: float, busy_s: float) -> int:
        """How many compilations the job may run, given the clock and the device's total busy time."""
        with self._lock:
            claim = self._claims.setdefault(job, _Claim(self._cores, now_s, busy_s))
            if self._adaptive and now_s - claim.reviewed_s >= _REVIEW_S:
                fed = (busy_s - claim.busy_s) / (now_s - claim.reviewed_s)
                wanted = int(claim.cores * 0.75) if fed >= _FED else math.ceil(claim.cores / max(fed, 0.5))
                claim.cores, claim.reviewed_s, claim.busy_s = min(max(wanted, 1), self._cores), now_s, busy_s
            # Modest claims are met in full, and what they leave is split evenly among the rest.
            left, grants = self._cores, {}
            for place, (owner, other) in enumerate(sorted(self._claims.items(), key=lambda item: item[1].cores)):
                grants[owner] = min(other.cores, left // (len(self._claims) - place))
                left -= grants[owner]
            return max(grants[job], 1)

    def leave(self, job: object) -> None:
        with self._lock:
            self._claims.pop(job, None)
