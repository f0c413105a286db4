"""Replayed searches from a whole history, against the same from one that was pruned to a tenth of its trials.

    python -m benchmarks.search.pruned [TABLES ...] [--histories 3] [--seeds 2] [--share 0.1]

Each side trains its cost model on its own records, as a worker that has just started does. Both have the same cached
binaries, which pruning leaves alone. Choosing is not charged, so a run is exactly repeatable.
"""

import argparse
import dataclasses
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.search import inputs, scoring
from benchmarks.search.replayed import History, by_speed, gather, run_job
from history_db.jobs.trials import encode_config
from history_db.pruning.keeping import best_trials
from tuner.execution.replay import Conditions, TableSpace
from tuner.learning.tables import read_tables
from tuner.search.loop import Search
from tuner.task import Neighbour


def pruned(record: Neighbour, count: int) -> Neighbour:
    """Return the record with the trials that `warmtune prune --keep-trials COUNT` keeps."""
    rows: list[Any] = [
        SimpleNamespace(**vars(trial) | {"config": encode_config(trial.config)}, trial=trial) for trial in record.trials
    ]
    return dataclasses.replace(record, trials=by_speed([row.trial for row in best_trials(rows, count)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path, nargs="*", default=[inputs.TABLES])
    parser.add_argument("--histories", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=2, help="for each history")
    parser.add_argument("--share", type=float, default=0.1, help="of the trials that stay")
    options = parser.parse_args()
    spaces, held_out = [TableSpace(table) for table in read_tables(*options.tables)], inputs.every_held_out()
    tests = [space for space in spaces if space.workload in held_out]
    conditions = Conditions(charge_choosing=False)
    results: dict[str, dict[str, list[scoring.Run]]] = defaultdict(lambda: defaultdict(list))
    for number in range(options.histories):
        gathered = gather([space for space in spaces if space not in tests], conditions, number)
        whole = list(gathered.records.records)
        count = max(int(options.share * sum(len(record.trials) for record in whole) / len(whole)), 1)
        for name, records in (("whole", whole), ("pruned", [pruned(record, count) for record in whole])):
            print(f"history {number + 1}, {name}: {sum(len(record.trials) for record in records):,} trials", flush=True)
            history = History.of(records, gathered.binaries)
            for space in tests:
                for seed in range(number * options.seeds, (number + 1) * options.seeds):
                    run = run_job(space, history, "xgboost", seed, conditions, Search)
                    results[name][space.workload.label].append(run)

    references_us = {space.workload.label: space.table.best_us for space in tests}
    print(f"\n{len(tests)} held-out workloads\n")
    arrival, ending = "seconds to arrive | quartiles | never arrived", "latency over best known | worst | seconds"
    print(f"| history | {arrival} | {ending} | trials | builds |\n{'| --- ' * 9}|")
    for name, runs in results.items():
        arrivals, endings = scoring.arrivals(runs, references_us), scoring.endings(runs, references_us)
        print(f"| {name} | {arrivals.cells()} | {endings.cells()} |")


if __name__ == "__main__":
    main()
