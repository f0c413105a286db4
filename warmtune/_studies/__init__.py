"""Tunes anything that has knobs and a timer. The service says what to try, and the caller's process runs it."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from warmtune._client import Client
from warmtune._studies.driver import run_study
from warmtune._studies.question import Best, Outcome, Question, Settings

__all__ = ["Best", "tune"]


def tune(
    timer: Callable[[dict[str, Any]], float | None],
    *,
    kernel: str,
    version: str,
    device: str,
    shape: Mapping[str, Any],
    configs: Sequence[Mapping[str, Any]] | None = None,
    space: Mapping[str, Sequence[Any]] | None = None,
    strategy: Literal["xgboost", "genetic"] = "xgboost",
    history: bool = True,
    max_trials: int = 512,
    client: Client | None = None,
) -> Best:
    """Find the fastest of some `configs`, or of all the combinations of the values in `space`.

    `timer` takes a config, and gives its latency in microseconds, or None if the config does not work. If it raises an
    error, a later call goes on from there. Without a `client`, WARMTUNE_SERVER is used, or else the local store.
    """

    def measure(batch: Sequence[Settings]) -> Iterator[Outcome]:
        for config in batch:
            began = time.perf_counter()
            latency_us = timer(dict(config))
            seconds = time.perf_counter() - began
            if latency_us is None:
                yield Outcome(config, seconds, status="failed", message="the timer gave None")
            elif 0 < float(latency_us) < float("inf"):
                yield Outcome(config, seconds, float(latency_us))
            else:
                raise ValueError(f"the timer gave {latency_us} for {config}; it should be a positive number, or None")

    question = Question(kernel, version, device, shape, configs, space, strategy, history, max_trials)
    return run_study(question, measure, client, count=1)
