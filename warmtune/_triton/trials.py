"""Tries the configs that a study offers: it compiles them, checks their outputs, and races those that are right."""

import math
import statistics
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources, PTXASError

from warmtune._studies.question import Outcome, Settings
from warmtune._triton.calls import Call, synchronize
from warmtune._triton.checking import Check, Checker
from warmtune._triton.configs import Candidates

HEATS = ((math.inf, 3), (1.3, 6), (1.08, 16))
"""In each heat, the configs within that multiple of the best latency get that many more samples."""
_ENOUGH_US = 30_000
"""A config enters no further heat once it has run for this long."""
_LEAST_US = 1e-3
_LONGEST_MESSAGE = 500


class Trials:
    """The trials of one call. Nothing is run until the first batch, and closing puts the call's tensors back."""

    def __init__(self, call: Call, candidates: Candidates, check: Check) -> None:
        self._call, self._candidates, self._check = call, candidates, check
        self._checker: Checker | None = None
        self._best_us = math.inf
        self._wrong: list[Outcome] = []

    def measure(self, batch: Sequence[Settings]) -> Iterator[Outcome]:
        began = time.perf_counter()
        configs = list(map(self._candidates.config, batch))
        references = self._check.reference_configs(self._candidates.listed)
        self._call.compile(configs if self._checker else [*references[:1], *configs])
        if self._checker is None:
            self._checker = Checker(self._call, self._check)
            self._checker.learn(references)
        share_s = (time.perf_counter() - began) / len(batch)
        right = []
        for settings, config in zip(batch, configs, strict=True):
            if fault := self._fault(self._checker, config):
                yield (outcome := Outcome(settings, share_s, None, fault[0], fault[1][-_LONGEST_MESSAGE:]))
                self._wrong += [outcome] if outcome.status == "wrong" else []
                # A bad access spoils the device for this process. The study has been told, so the next run avoids it.
                synchronize()
            else:
                right.append((settings, config))
        self._checker.rewind()
        latencies_us = self._race([config for _, config in right])
        failures_s = share_s * (len(batch) - len(right))
        share_s = (time.perf_counter() - began - failures_s) / max(len(right), 1)
        for (settings, _), latency_us in zip(right, latencies_us, strict=True):
            if math.isfinite(latency_us):
                yield Outcome(settings, share_s, max(latency_us, _LEAST_US))
            else:
                yield Outcome(settings, share_s, None, "timeout", f"do_bench gave {latency_us}")

    def close(self) -> None:
        if self._checker is not None:
            self._checker.restore()

    def warn_of_wrong_configs(self, kernel: str) -> None:
        if self._wrong:
            first = self._wrong[0]
            message = f"warmtune rejected {len(self._wrong)} of {kernel}'s configs as wrong, such as {first.config}"
            warnings.warn(f"{message}: {first.message}", stacklevel=2)

    def _fault(self, checker: Checker, config: Any) -> tuple[str, str] | None:
        """Give the status and the message of a config that does not work."""
        try:
            difference = checker.difference(config)
        except torch.OutOfMemoryError:
            raise
        except (CompilationError, OutOfResources, PTXASError) as error:
            return "compile_error", str(error)
        except Exception as error:
            return "crash", f"{type(error).__name__}: {error}"
        return ("wrong", difference) if difference else None

    def _race(self, configs: Sequence[Any]) -> list[float]:
        """Give each config's latency. They take turns, and only those near the best are timed further."""
        if self._call.tuner._do_bench is not None:
            return list(map(self._call.bench_us, configs))
        samples: list[list[float]] = [[] for _ in configs]
        medians = [0.0] * len(configs)
        for margin, count in HEATS if configs else ():
            limit_us = margin * min(self._best_us, *medians) if any(samples) else math.inf
            running = [i for i, median in enumerate(medians) if median <= limit_us and sum(samples[i]) < _ENOUGH_US]
            turns = running * count
            for i, sample_us in zip(turns, self._call.time_us([configs[i] for i in turns]), strict=True):
                samples[i].append(sample_us)
            medians = list(map(statistics.median, samples))
        self._best_us = min([self._best_us, *medians])
        return medians
