"""warmtune against stock MetaSchedule: the seconds to come within 5% of stock's final best, and the final kernels.

    python -m benchmarks.search.against_stock [--device cpu] [--trials 64] [--max-seconds S] [--output FILE.jsonl]

warmtune runs as a new install does, with the starter history and no cached binary. Both clocks start after start-up.
On an H100 with 16 cores, stock takes 5 to 25 s for a round of 32 trials. By default it makes twelve runs of two rounds.
"""

import argparse
import contextlib
import json
import logging
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.suites import suite
from benchmarks.search import inputs
from benchmarks.search.scoring import NEAR
from tuner.execution.measuring.messages import Kernel
from tuner.ops import Workload
from tuner.ops.conv2d import Conv2d
from tuner.ops.matmul import Matmul
from tuner.records import Budget, Trial
from tuner.task import Task
from tuner.tune import Tuner
from warmtune._runtime.libraries import load_runtime


class Ours(NamedTuple):
    kernel: Kernel
    latency_us: float
    steps: list[tuple[float, float]]
    """Each trial's seconds, and its latency over the winner's."""


def tune_ours(tuner: Tuner, workload: Workload, budget: Budget, folder: Path) -> Ours:
    trials: list[Trial] = []
    tuner.pools.binaries = Path(tempfile.mkdtemp(dir=folder))
    winner = tuner.run(Task(workload, budget=budget), trials.extend).winner
    assert winner is not None
    (path := tuner.pools.binaries / "winner.so").write_bytes(winner.library)
    # A CPU's trials are on their pacer's scale, which the winner's own trial shares.
    as_trial_us = next(trial.latency_us for trial in trials if trial.config == winner.config and trial.latency_us)
    scale_us = as_trial_us if tuner.local.device.kind == "cpu" else winner.latency_us
    steps = [(trial.elapsed_s, trial.latency_us / scale_us) for trial in trials if trial.latency_us]
    return Ours(Kernel(path, None, winner.workspace_bytes, winner.packed_bytes), winner.latency_us, steps)


def compare(stock_steps: list[tuple[float, float]], ours: Ours) -> dict[str, Any]:
    final = min(ratio for _, ratio in stock_steps)
    stock_s, ours_s = (
        min((seconds for seconds, ratio in steps if ratio <= NEAR * final), default=None)
        for steps in (stock_steps, ours.steps)
    )
    return {"stock_us": final * ours.latency_us, "stock_s": stock_s, "ours_us": ours.latency_us, "ours_s": ours_s}


def summary(model: str, rows: list[dict[str, Any]]) -> str:
    arrived = [row["stock_s"] / row["ours_s"] for row in rows if row["ours_s"]]
    less_time = (
        f"{statistics.geometric_mean(arrived):.1f}× less time on the {len(arrived)} reached"
        if arrived
        else "none reached"
    )
    faster = statistics.geometric_mean(row["stock_us"] / row["ours_us"] for row in rows)
    return f"against {model}, {len(rows)} workloads: {less_time}; final kernels {faster:.2f}× faster"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto", choices=("auto", "cuda", "cpu"))
    parser.add_argument("--workloads", type=int, default=6, help="how many of the held-out ones")
    parser.add_argument("--suite", help="a list to take in their place, such as held-out-cpu-formulas")
    parser.add_argument("--models", nargs="+", default=["xgb", "random"], choices=("xgb", "random"))
    parser.add_argument("--trials", type=int, default=64, help="for stock")
    parser.add_argument(
        "--stock-seconds", type=float, default=float("inf"), help="each of stock's runs starts no round after this"
    )
    parser.add_argument("--per-round", type=int, default=32)
    parser.add_argument("--population", type=int, default=64, help="stock's own 512 takes many times as long a round")
    parser.add_argument("--job-seconds", type=float, default=20.0, help="warmtune's budget")
    parser.add_argument(
        "--max-seconds", type=float, default=float("inf"), help="after start-up; the last run is cut short"
    )
    parser.add_argument("--after", type=Path, help="start up at once, but begin only when this file exists")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    local = inputs.find_device(options.device)
    os.environ["TVM_NUM_THREADS"] = str(local.device.cores if local.device.kind == "cpu" else 1)
    if shutil.which("nvcc"):  # it is the quicker of stock's two compilers
        os.environ.setdefault("TVM_CUDA_COMPILE_MODE", "nvcc")
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    load_runtime()
    from benchmarks.search.stock import Effort, Stock

    effort = Effort(options.trials, options.per_round, options.population, options.stock_seconds)

    # Stock has no tensor-core rule for bfloat16.
    held_out = inputs.held_out(local.device.kind)
    workloads: list[Workload] = [w for w in held_out if isinstance(w, Matmul | Conv2d) and w.dtype != "bfloat16"]
    workloads = suite(options.suite) if options.suite else workloads[-options.workloads :]
    rows: dict[str, list[dict[str, Any]]] = {model: [] for model in options.models}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        tuner = stack.enter_context(Tuner(local, folder))
        stock = stack.enter_context(contextlib.closing(Stock(local, folder)))
        stock.warm_up()
        tuner.wait_ready()
        logging.disable(logging.INFO)
        while options.after and not options.after.exists():
            time.sleep(0.1)
        start, ours = time.monotonic(), {}
        print(f"{local.device.model}; stock has {effort}\n", flush=True)
        print(
            "| workload | stock's model | timed, failed | stock µs | stock s | whole s | ours µs | ours s |\n"
            + "| --- " * 8
            + "|"
        )
        for model, workload in ((model, workload) for model in options.models for workload in workloads):
            if time.monotonic() - start > options.max_seconds:
                break
            if workload not in ours:
                ours[workload] = tune_ours(tuner, workload, Budget(max_seconds=options.job_seconds), folder)
            with contextlib.redirect_stdout(sys.stderr):
                theirs = stock.tune(workload, model, effort, start + options.max_seconds, ours[workload].kernel)
            row = {"workload": workload.label, "model": model, "device": local.device.id, **theirs}
            if theirs["steps"]:
                rows[model].append(row := row | compare(theirs["steps"], ours[workload]))
                figures = (row[name] for name in ("stock_us", "stock_s", "seconds", "ours_us", "ours_s"))
                cells = " | ".join(f"{figure:.2f}" if figure else "never" for figure in figures)
                print(f"| {workload.label} | {model} | {row['timed']}, {row['failed']} | {cells} |", flush=True)
            else:
                print(f"| {workload.label} | {model} | all, as: {theirs['error']!r} |", flush=True)
            if options.output:
                with options.output.open("a") as file:
                    print(json.dumps(row), file=file)
    print("", *(summary(model, found) for model, found in rows.items() if found), sep="\n")


if __name__ == "__main__":
    main()
