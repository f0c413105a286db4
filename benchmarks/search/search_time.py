"""Search time with history against without, live: the seconds until a job's best is within 5% of the best known.

    python -m benchmarks.search.search_time [--device cpu] [--starter [--idle 60]] [--output FILE.json]

The history is gathered first, by ordinary jobs on the past workloads. The best known starts from the recorded tables on
a GPU, where there are any, and from a survey of every config on a CPU. Runs go in order of importance, and those that
the time limit leaves no room for are missing from the report.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.harness.suites import suite
from benchmarks.search import inputs
from tuner.learning.tables import read_tables
from tuner.records import Budget, StrategyName
from tuner.tune import Tuner

_STRATEGIES: tuple[StrategyName, ...] = ("xgboost", "genetic")
_FROM_TABLE = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto", choices=("auto", "cuda", "cpu"))
    parser.add_argument("--workloads", type=int, default=8, help="how many of the held-out ones")
    parser.add_argument("--suite", help="another list of held-out workloads, such as held-out-formulas")
    parser.add_argument("--past", type=int, help="how many of the past ones")
    parser.add_argument("--past-suite", help="another list of past workloads, such as formulas")
    parser.add_argument("--starter", action="store_true", help="gather nothing: the history is a new install's")
    parser.add_argument("--idle", type=float, default=0.0, help="seconds for which that install first compiles ahead")
    parser.add_argument("--binaries", type=Path, help="a binary cache that an idle worker has filled, in place of that")
    parser.add_argument("--strategies", nargs="+", choices=_STRATEGIES, default=_STRATEGIES)
    parser.add_argument("--main-only", action="store_true", help="only whole jobs, and history against its control")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--job-seconds", type=float, default=20.0, help="each job's budget")
    parser.add_argument("--max-seconds", type=float, default=float("inf"), help="start no run after this")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    start, local = time.monotonic(), inputs.find_device(options.device)
    kind, budget = local.device.kind, Budget(max_seconds=options.job_seconds)
    with tempfile.TemporaryDirectory() as home, Tuner(local, Path(home), starter=options.starter) as tuner:
        tuner.wait_ready()
        from benchmarks.search import live, replayed, scoring  # TVM loads while the tuner's processes start
        from tuner.search.loop import Search

        held_out = suite(options.suite) if options.suite else inputs.held_out(kind)
        spread = [held_out[place * len(held_out) // options.workloads] for place in range(options.workloads)]
        subjects = {workload.label: live.Subject(tuner, workload, budget) for workload in spread}
        nothing = replayed.History.of([])
        if options.starter:
            history = live.new_install(tuner, options.idle, options.binaries)
        else:
            past = suite(options.past_suite) if options.past_suite else inputs.past(kind)
            history = live.gather(tuner, past[: options.past], budget)
        trials = sum(len(record.trials) for record in history.records.records)
        cost = f"{len(history.records.records)} jobs, {trials} trials, {len(history.binaries)} binaries"
        print(
            f"{local.device.id}, {tuner.pools.cores} compilers. The history took {history.seconds:.1f} s: {cost}.",
            flush=True,
        )
        if kind == "cuda":
            tables = {table.workload.label: table for table in read_tables(inputs.TABLES)}
            for label in subjects.keys() & tables.keys():
                subjects[label].include([trial.config for trial in tables[label].as_neighbour().trials[:_FROM_TABLE]])
        else:
            for subject in subjects.values():
                subject.include_all()

        def arrivals(
            sides: Sequence[tuple[str, replayed.History]], seed: int
        ) -> Iterator[tuple[str, str, scoring.Run]]:
            for label, subject in subjects.items():
                for strategy in options.strategies:
                    for name, side in sides:
                        yield f"{strategy}, {name}", label, subject.search(side, strategy, seed)

        def runs() -> Iterator[tuple[str, str, scoring.Run]]:
            for label, subject in subjects.items():
                # With the starter history on, the tuner adds those records itself.
                own = history._replace(records=nothing.records) if options.starter else history
                yield "whole job, history", label, subject.whole_job(own)
            for seed in range(options.seeds):
                yield from arrivals([("control", nothing), ("history", history)], seed)
            if options.main_only:
                return
            halves = [
                ("records only", history._replace(binaries=frozenset())),
                ("cache only", nothing._replace(binaries=history.binaries)),
            ]
            if history.binaries:
                for seed in range(options.seeds):
                    yield from arrivals(halves, seed)
            for label, subject in subjects.items():
                best = min(subject.retimed_us, key=subject.retimed_us.__getitem__)
                wrong = replayed.misleading(history, subject.space, best)
                yield "whole search, misleading", label, subject.search(wrong, "xgboost", 0, Search)
                yield "whole search, control", label, subject.search(nothing, "xgboost", 0, Search)

        results: dict[str, dict[str, list[scoring.Run]]] = defaultdict(lambda: defaultdict(list))
        for arm, label, run in runs():
            results[arm][label].append(run)
            references_us = {label: subject.best_us for label, subject in subjects.items()}
            if options.output:
                saved = {"device": local.device.id, "history": cost, "history_s": history.seconds}
                options.output.write_text(json.dumps({**saved, "best_us": references_us, "runs": results}))
            if time.monotonic() - start > options.max_seconds:
                print("Out of time.")
                break
    print(scoring.report(results, references_us))
    print(f"\n{time.monotonic() - start:.0f} s in all.")


if __name__ == "__main__":
    main()
