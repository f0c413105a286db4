"""Turns runs into the figures that are published."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

NEAR = 1.05
"""A search has arrived when its best is within this factor of the reference latency."""


class Run(NamedTuple):
    steps: list[tuple[float, float]]
    """Each time that the search's best changed: the seconds, and that config's latency when timed apart."""
    seconds: float
    trials: int
    builds: int

    def arrival_s(self, reference_us: float) -> float | None:
        return next((seconds for seconds, latency_us in self.steps if latency_us <= NEAR * reference_us), None)


class Arrivals(NamedTuple):
    """Geometric means over the workloads, of a statistic over the seeds. A run that never arrived counts in full."""

    median_s: float
    low_s: float
    high_s: float
    """With `low_s`, the quartiles."""
    never: int
    runs: int

    def cells(self) -> str:
        return f"{self.median_s:.3f} | {self.low_s:.3f}–{self.high_s:.3f} | {self.never} of {self.runs}"


def arrivals(runs: Mapping[str, Sequence[Run]], references_us: Mapping[str, float]) -> Arrivals:
    """Sum up when the runs arrived. Both mappings have the workloads' labels as their keys."""
    quartiles, never = [], 0
    for name, seeded in runs.items():
        times = [run.arrival_s(references_us[name]) for run in seeded]
        never += times.count(None)
        seconds = [time_s or run.seconds for time_s, run in zip(times, seeded, strict=True)]
        quartiles.append(statistics.quantiles(seconds, method="inclusive") if len(seconds) > 1 else seconds * 3)
    low_s, median_s, high_s = map(statistics.geometric_mean, zip(*quartiles, strict=True))
    return Arrivals(median_s, low_s, high_s, never, sum(map(len, runs.values())))


class Endings(NamedTuple):
    """How jobs ended when they ran until they stopped by themselves, as geometric means of the workloads' medians."""

    slowdown: float
    """The final latency over the reference."""
    worst: float
    """The same, for the worst workload."""
    seconds: float
    trials: float
    builds: float

    def cells(self) -> str:
        return f"{self.slowdown:.3f} | {self.worst:.3f} | {self.seconds:.2f} | {self.trials:.0f} | {self.builds:.0f}"


def endings(runs: Mapping[str, Sequence[Run]], references_us: Mapping[str, float]) -> Endings:
    medians = []
    for name, seeded in runs.items():
        rows = [(run.steps[-1][1] / references_us[name], run.seconds, run.trials, max(run.builds, 1)) for run in seeded]
        medians.append([statistics.median(column) for column in zip(*rows, strict=True)])
    slowdown, *rest = map(statistics.geometric_mean, zip(*medians, strict=True))
    return Endings(slowdown, max(row[0] for row in medians), *rest)


def report(arms: Mapping[str, Mapping[str, Sequence[Run]]], references_us: Mapping[str, float]) -> str:
    """Markdown tables. An arm is named `group, side`, and is compared with its group's control on its own workloads."""
    times = [
        "| search | workloads | seconds to arrive | quartiles | never arrived | control over this |",
        "| --- " * 6 + "|",
    ]
    ends = ["| job | workloads | latency over best known | worst | seconds | trials | builds |", "| --- " * 7 + "|"]
    for arm, runs in arms.items():
        if arm.startswith("whole"):
            ends.append(f"| {arm} | {len(runs)} | {endings(runs, references_us).cells()} |")
            continue
        these, control = arrivals(runs, references_us), arms.get(f"{arm.split(',')[0]}, control", {})
        ratio = ""
        if runs.keys() <= control.keys():
            ratio = f"{arrivals({name: control[name] for name in runs}, references_us).median_s / these.median_s:.1f}×"
        times.append(f"| {arm} | {len(runs)} | {these.cells()} | {ratio} |")
    return "\n\n".join("\n".join(table) for table in (times, ends) if len(table) > 2)
