"""Replayed searches from a whole history, against the same from one that was pruned.

    python -m benchmarks.search.pruned [TABLES ...] [--histories 10] [--seeds 2] [--shares 0.34 0.1]

Each side trains its cost model on its own records, as a worker that has just started does. All have the same cached
binaries, which pruning leaves alone. Choosing is not charged, so a run is exactly repeatable.

With the starter history on, half of the past workloads are in the store and the others in the starter history. The
packaged one would hide any loss, since it holds every past workload.
"""

import argparse
import dataclasses
import itertools
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.search import inputs, scoring
from benchmarks.search.replayed import History, by_speed, gather, run_job
from history_db.jobs.trials import encode_config
from history_db.pruning.keeping import best_trials
from tuner.execution.replay import Conditions, TableSpace
from tuner.learning.starter import digest
from tuner.learning.tables import read_tables
from tuner.search.loop import Search
from tuner.task import Neighbour


def pruned(record: Neighbour, count: int) -> Neighbour:
    """Return the record with the trials that `warmtune prune --keep-trials COUNT` keeps."""
    rows: list[Any] = [
        SimpleNamespace(**vars(trial) | {"config": encode_config(trial.config)}, trial=trial) for trial in record.trials
    ]
    return dataclasses.replace(record, trials=by_speed([row.trial for row in best_trials(rows, count)]))


def sides(history: History, starter: Sequence[Neighbour], shares: Sequence[float]) -> Iterator[tuple[str, History]]:
    """Yield the history whole, and then pruned to each share. Pruning leaves the starter's records alone."""
    whole = history.records.records
    mean = statistics.fmean(len(record.trials) for record in whole)
    yield "whole", History.of([*starter, *whole], history.binaries)
    for share in shares:
        kept = [pruned(record, max(int(share * mean), 1)) for record in whole]
        yield f"{share:.0%}", History.of([*starter, *kept], history.binaries)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path, nargs="*", default=[inputs.TABLES])
    parser.add_argument("--histories", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=2, help="for each history")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.34, 0.1], help="of the trials that stay")
    options = parser.parse_args()
    spaces, held_out = [TableSpace(table) for table in read_tables(*options.tables)], inputs.every_held_out()
    tests = [space for space in spaces if space.workload in held_out]
    past = [space for space in spaces if space not in tests]
    conditions = Conditions(charge_choosing=False)
    results: dict[str, dict[str, list[scoring.Run]]] = defaultdict(lambda: defaultdict(list))
    for number in range(options.histories):
        shuffled = random.Random(number).sample(past, len(past))
        starter_records = [digest(space.table).as_neighbour() for space in shuffled[1::2]]
        stores = {
            "on": (gather(shuffled[::2], conditions, number), starter_records),
            "off": (gather(past, conditions, number), ()),
        }
        seeds = range(number * options.seeds, (number + 1) * options.seeds)
        for setting, (store, starter) in stores.items():
            for kept, history in sides(store, starter, options.shares):
                for space, seed in itertools.product(tests, seeds):
                    run = run_job(space, history, "xgboost", seed, conditions, Search)
                    results[f"{setting} | {kept}"][space.workload.label].append(run)

    references_us = {space.workload.label: space.table.best_us for space in tests}
    print(f"{len(tests)} held-out workloads\n")
    arrival, ending = "seconds to arrive | quartiles | never arrived", "latency over best known | worst | seconds"
    print(f"| starter history | trials kept | {arrival} | {ending} | trials | builds |\n{'| --- ' * 10}|")
    for name, runs in results.items():
        arrivals, endings = scoring.arrivals(runs, references_us), scoring.endings(runs, references_us)
        print(f"| {name} | {arrivals.cells()} | {endings.cells()} |")


if __name__ == "__main__":
    main()
