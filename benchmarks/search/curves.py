"""The picture of how the best latency falls as a search goes on."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.search.scoring import NEAR, Run

_LINES = {
    "xgboost, history": ("#1f5fbf", "-"),
    "xgboost, records only": ("#1f5fbf", "-."),
    "xgboost, control": ("#1f5fbf", ":"),
    "genetic, history": ("#c2571a", "-"),
    "genetic, control": ("#c2571a", ":"),
    "xgboost, replaced by random search": ("#777777", "--"),
}


def draw(
    arms: Mapping[str, Mapping[str, Sequence[Run]]], references_us: Mapping[str, float], title: str, path: Path
) -> None:
    """The share of the best known speed that has been reached: a mean over workloads of the median over seeds."""
    from matplotlib.figure import Figure

    def speed(run: Run, reference_us: float, seconds: float) -> float:
        return max((reference_us / latency_us for at_s, latency_us in run.steps if at_s <= seconds), default=0.0)

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes, times_s = figure.subplots(), np.geomspace(0.008, 8, 120)
    for name, (colour, style) in _LINES.items():
        shares = [
            statistics.mean(
                statistics.median(speed(run, references_us[label], seconds) for run in runs)
                for label, runs in arms[name].items()
            )
            for seconds in times_s
        ]
        axes.plot(times_s, shares, style, color=colour, label="random search" if "random" in name else name)
    axes.axhline(1 / NEAR, color="#bbbbbb", linewidth=0.8, zorder=0)
    axes.set(
        xscale="log", ylim=(0, 1.02), xlabel="seconds since the job started", ylabel="share of the best known speed"
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_title(title, fontsize=10)
    axes.legend(loc="lower right", fontsize=8, frameon=False)
    figure.savefig(path, dpi=100)
