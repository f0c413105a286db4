"""Search time with history against without, replayed on recorded timings, with an ablation. It needs no GPU.

    python -m benchmarks.replay [TABLES ...] [--seeds 20] [--picture FILE.png]

The history comes from replayed jobs on the past workloads, and the figures from the held-out ones. Compiling and timing
cost what the tables recorded; choosing costs the processor time that it takes here.
"""

import argparse
import contextlib
import dataclasses
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.search import inputs, scoring
from benchmarks.search.curves import draw
from benchmarks.search.replayed import History, gather, misleading, run_job, starter_history
from benchmarks.search.variants import Blind, Persistent
from tuner.records import StrategyName
from tuner.replay import Conditions, TableSpace
from tuner.search import guided, loop
from tuner.search.loop import Search
from tuner.starter import Starter
from tuner.tables import read_tables


@dataclasses.dataclass(frozen=True)
class Arm:
    name: str
    history: History
    kind: type[Search] = Persistent
    patch: Any = dataclasses.field(default_factory=contextlib.nullcontext)


class _AnyWorkloads(Starter):
    """Ignores the distance: the neighbours are drawn at random."""

    def nearest(self, *arguments: Any, **options: Any) -> Any:
        drawn = random.sample(list(self.records), len(self.records))
        return [
            dataclasses.replace(record, distance=near.distance)
            for record, near in zip(drawn, super().nearest(*arguments, **options), strict=False)
        ]


def arms(history: History, starter: History) -> Iterator[Arm]:
    nothing, records = History.of([]), history._replace(binaries=frozenset())
    for strategy in ("xgboost", "genetic"):
        yield Arm(f"{strategy}, control", nothing)
        yield Arm(f"{strategy}, history", history)
        yield Arm(f"{strategy}, records only", records)
        yield Arm(f"{strategy}, cache only", nothing._replace(binaries=history.binaries))
    yield Arm("xgboost, starter history", starter)
    yield Arm("xgboost, replaced by random search", nothing, Blind)
    yield Arm("xgboost, history without seeds", history, patch=mock.patch.object(loop, "choose_seeds", lambda *_: {}))
    yield Arm("xgboost, history without the ranker", history._replace(ranker=mock.Mock(informed_by=lambda _: None)))
    yield Arm("xgboost, history without the distance", history._replace(records=_AnyWorkloads(history.records.records)))
    yield Arm("xgboost, history without descent", history, patch=mock.patch.object(guided, "DESCENT", 0))
    yield Arm("whole search, xgboost, control", nothing, Search)
    yield Arm(
        "whole search, xgboost, control without descent", nothing, Search, mock.patch.object(guided, "DESCENT", 0)
    )
    yield Arm("whole search, xgboost, history", history, Search)
    yield Arm("whole search, xgboost, starter history", starter, Search)
    yield Arm("whole search, xgboost, misleading", history, Search)
    yield Arm("whole search, genetic, control", nothing, Search)
    yield Arm("whole search, genetic, history", history, Search)
    yield Arm("whole search, genetic, misleading", history, Search)
    endless = mock.patch.object(guided.Guided, "converged", lambda _: False)
    yield Arm("whole search, xgboost, history without stopping", history, Search, endless)


def run_arm(arm: Arm, spaces: Sequence[TableSpace], seeds: int, conditions: Conditions) -> dict[str, list[scoring.Run]]:
    strategy: StrategyName = "genetic" if "genetic" in arm.name else "xgboost"
    runs = {}
    for space in spaces:
        history = arm.history
        if "misleading" in arm.name:
            history = misleading(history, space, space.table.as_neighbour().trials[0].config)
        with arm.patch:
            runs[space.workload.label] = [
                run_job(space, history, strategy, seed, conditions, arm.kind) for seed in range(seeds)
            ]
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path, nargs="*", default=[inputs.TABLES])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--whole-seeds", type=int, default=5, help="for searches that run to their end")
    parser.add_argument("--compilers", type=int, default=14)
    parser.add_argument("--only", default="", help="the arms whose names hold this text")
    parser.add_argument("--picture", type=Path, help="draw the curves; needs matplotlib")
    options = parser.parse_args()
    random.seed(0)
    spaces = [TableSpace(table) for table in read_tables(*options.tables)]
    device, conditions = spaces[0].device, Conditions(options.compilers)
    tests = [space for space in spaces if space.workload in inputs.held_out(device.kind)]
    past = [space for space in spaces if space not in tests]
    history = gather(past, conditions)
    trials = sum(len(record.trials) for record in history.records.records)
    print(f"{device.model}: {sum(len(space.configs) for space in spaces):,} configs of {len(spaces)} workloads.")
    cost = f"{len(past)} jobs, {trials} trials, {len(history.binaries)} binaries"
    print(f"The history took {history.seconds:.0f} s: {cost}.\n")
    chosen = (arm for arm in arms(history, starter_history(past)) if options.only in arm.name)
    results = {
        arm.name: run_arm(arm, tests, options.whole_seeds if arm.kind is Search else options.seeds, conditions)
        for arm in chosen
    }
    references_us = {space.workload.label: space.table.best_us for space in tests}
    print(scoring.report(results, references_us))
    if options.picture:
        draw(results, references_us, f"{device.model}, {len(tests)} held-out workloads, replayed", options.picture)


if __name__ == "__main__":
    main()
