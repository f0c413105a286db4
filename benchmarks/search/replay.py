"""Search time with history against without, replayed on recorded timings, with an ablation. It needs no GPU.

    python -m benchmarks.search.replay [TABLES ...] [--histories 5] [--seeds 4] [--picture FILE.png]

The history comes from replayed jobs on the past workloads, and the figures from the held-out ones. Compiling and timing
cost what the tables recorded; choosing costs the processor time that it takes here. Several histories are gathered,
since the gain depends on which binaries one happens to leave in the cache.
"""

import argparse
import random
import re
from collections import defaultdict
from pathlib import Path

from benchmarks.search import inputs, scoring
from benchmarks.search.ablation import arms
from benchmarks.search.curves import draw
from benchmarks.search.replayed import gather, starter_history
from tuner.execution.replay import Conditions, TableSpace
from tuner.learning.tables import read_tables
from tuner.search.loop import Search


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path, nargs="*", default=[inputs.TABLES])
    parser.add_argument("--histories", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=4, help="for each history")
    parser.add_argument("--whole-seeds", type=int, default=1, help="for searches that run to their end")
    parser.add_argument("--compilers", type=int, default=14)
    parser.add_argument("--only", default="", help="the arms whose names match this regular expression")
    parser.add_argument("--picture", type=Path, help="draw the curves; needs matplotlib")
    options = parser.parse_args()
    random.seed(0)
    spaces = [TableSpace(table) for table in read_tables(*options.tables)]
    device, conditions = spaces[0].device, Conditions(options.compilers)
    held_out = inputs.every_held_out()
    tests = [space for space in spaces if space.workload in held_out]
    past = [space for space in spaces if space not in tests]
    print(f"{device.model}: {sum(len(space.sample()) for space in spaces):,} configs of {len(spaces)} workloads.")
    references_us, starter = {space.workload.label: space.table.best_us for space in tests}, starter_history(past)
    results: dict[str, dict[str, list[scoring.Run]]] = defaultdict(lambda: defaultdict(list))
    for number in range(options.histories):
        history = gather(past, conditions, number)
        trials = sum(len(record.trials) for record in history.records.records)
        print(f"History {number + 1} took {history.seconds:.0f} s: {trials} trials, {len(history.binaries)} binaries.")
        for arm in (arm for arm in arms(history, starter) if re.search(options.only, arm.name)):
            count = options.whole_seeds if arm.kind is Search else options.seeds
            runs = arm.run(tests, range(number * count, (number + 1) * count), conditions)
            for label, found in runs.items():
                results[arm.name][label] += found
            if arm.name in ("xgboost, history", "genetic, history"):
                print(f"    {arm.name}: {scoring.arrivals(runs, references_us).median_s:.3f} s", flush=True)
    print()
    print(scoring.report(results, references_us))
    if options.picture:
        draw(results, references_us, f"{device.model}, {len(tests)} held-out workloads, replayed", options.picture)


if __name__ == "__main__":
    main()
