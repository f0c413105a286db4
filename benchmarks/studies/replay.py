"""Replays studies on a recorded table of a Triton matmul, leaving each shape out in turn.

python -m benchmarks.studies.replay [--count 8] [--strategy xgboost]
"""

import argparse
import gzip
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tuner.records import Config, StrategyName, Trial
from tuner.studies.knobs import Knobs
from tuner.studies.search import StudySearch, new_cost_model, opening, recall, timed
from tuner.studies.space import KnobSpace, Subject

TABLE = Path(__file__).parents[1] / "results" / "triton-matmul-h100.json.gz"


class Shape(NamedTuple):
    space: KnobSpace
    latencies_us: dict[Config, float]


class Run(NamedTuple):
    shape: Shape
    trials: list[Trial]

    @property
    def slowdown(self) -> float:
        latencies_us = self.shape.latencies_us
        return min(latencies_us[trial.config] for trial in self.trials) / min(latencies_us.values())


class Score(NamedTuple):
    mean_slowdown: float
    worst_slowdown: float
    mean_trials: float


def load() -> list[Shape]:
    table = json.loads(gzip.decompress(TABLE.read_bytes()))
    listed = [dict(zip(table["knobs"], values, strict=True)) for values in table["configs"]]
    knobs = Knobs.of_configs(listed)
    configs = [knobs.closest(settings)[0] for settings in listed]
    return [
        Shape(KnobSpace(knobs, Subject("1", "H100", shape)), dict(zip(configs, latencies_us, strict=True)))
        for shape, latencies_us in zip(table["shapes"], table["us"], strict=True)
    ]


def study(shape: Shape, history: Sequence[Run], count: int = 8, strategy: StrategyName = "xgboost") -> Run:
    """Run a study until it stops by itself, asking for `count` configs at a time."""
    space, pasts = shape.space, []
    for number, run in enumerate(history):
        timings = [(space.knobs.settings(trial.config), trial.latency_us) for trial in run.trials]
        pasts.append(recall(space, str(number), run.shape.space.subject, timings))
    prior = new_cost_model().informed_by(pasts)
    seeds = list(opening(space, pasts, prior, strategy))
    trials: list[Trial] = []
    while batch := StudySearch(space, strategy, space.knobs.size, seeds, prior, trials).propose(count):
        trials += [timed(config, shape.latencies_us[config], origin) for config, origin in batch]
    return Run(shape, trials)


def leave_each_out(history: Sequence[Run], count: int = 8, strategy: StrategyName = "xgboost") -> list[Run]:
    return [study(run.shape, [other for other in history if other is not run], count, strategy) for run in history]


def score(runs: Sequence[Run]) -> Score:
    slowdowns = [run.slowdown for run in runs]
    return Score(statistics.geometric_mean(slowdowns), max(slowdowns), statistics.mean(len(run.trials) for run in runs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=8, help="how many configs are asked for at a time")
    parser.add_argument("--strategy", choices=["xgboost", "genetic"], default="xgboost")
    options = vars(parser.parse_args())

    def report(history: str, runs: Sequence[Run]) -> None:
        mean, worst, trials = score(runs)
        print(f"| {history} | {mean - 1:.1%} | {worst - 1:.1%} | {trials:.1f} |", flush=True)

    shapes = load()
    print("| history | slower than the best | at worst | trials |\n| --- | --- | --- | --- |")
    report("None", cold := [study(shape, [], **options) for shape in shapes])
    report("A study without history of each other shape", leave_each_out(cold, **options))
    whole = [Run(shape, [timed(*timing) for timing in shape.latencies_us.items()]) for shape in shapes]
    report("Every config of each other shape", leave_each_out(whole, **options))
    growing: list[Run] = []
    for shape in shapes:
        growing.append(study(shape, growing, **options))
    report("The studies before it, from an empty store", growing)


if __name__ == "__main__":
    main()
