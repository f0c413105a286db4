"""Record the replay tables: check and time every config of each workload, or a seeded sub-grid.

    python -m benchmarks.search.tables OUT.jsonl.xz [--workloads SUITE ...] [--share 0.5] [--max-seconds 300]

Each table is appended as it is finished, and workloads that OUT already has for this device are skipped.
"""

import argparse
import concurrent.futures
import contextlib
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import Future
from pathlib import Path

from benchmarks.harness.suites import suite
from benchmarks.search import inputs
from tuner.execution.compiling.messages import Build
from tuner.execution.executor import LiveExecutor
from tuner.execution.measuring.messages import Reply
from tuner.execution.pools import DevicePools
from tuner.kernels.space import KernelSpace
from tuner.learning.tables import Row, Table, read_tables, write_tables
from tuner.records import Config

_FEW_BINARIES = 64
_QUEUED = 16
_RETIMED = 32
_FAULTS_PER_FAMILY = 4
"""Each costs a new process or a whole time limit, so a family that keeps faulting on a workload is left out of it."""


def choose_grid(executor: LiveExecutor, share: float, at_least: int, seed: int) -> dict[str, list[Config]]:
    """The configs of a random share of the binaries. The draw goes by knobs, so workloads keep the same ones.

    A family with few binaries is kept whole.
    """
    groups: dict[str, list[Config]] = {}
    for config in executor.space.sample():
        groups.setdefault(executor.binary(config), []).append(config)
    draws = {binary: random.Random(f"{seed}{min(configs)}").random() for binary, configs in groups.items()}
    per_family = Counter(configs[0].family for configs in groups.values())
    grid, count = {}, 0
    for binary in sorted(groups, key=draws.__getitem__):
        if draws[binary] < share or count < at_least or per_family[groups[binary][0].family] <= _FEW_BINARIES:
            grid[binary] = groups[binary]
            count += len(groups[binary])
    return grid


class Recorder:
    """Fills one workload's table as its binaries arrive."""

    def __init__(self, executor: LiveExecutor, deadline_s: float) -> None:
        self._executor, self._deadline_s = executor, deadline_s
        self.rows: dict[Config, Row] = {}
        self.problems: dict[tuple[str, str], str] = {}
        self.disturbed = 0
        self._queued: dict[Future[Reply], tuple[Config, str, Build]] = {}
        self._faults: Counter[str] = Counter()
        self._best_us: float | None = None

    def record(self, grid: dict[str, list[Config]], builds: dict[str, Future[Build]]) -> None:
        """Raises TimeoutError at the deadline."""
        for binary, configs in grid.items():
            build = builds[binary].result(self._deadline_s - time.monotonic())
            for config in configs:
                if build.status != "ok":
                    self.rows[config] = Row(self._version(config), build.status, None, 0.0, binary, build.seconds)
                    self.problems.setdefault((config.family, build.status), f"{config.knobs}: {build.message}")
                elif self._faults[config.family] < _FAULTS_PER_FAMILY:
                    self._queued[self._executor.measure(config, self._best_us)] = (config, binary, build)
                    self._drain(_QUEUED)
        self._drain(0)
        # The least of many noisy timings is too low, so the leaders' timings are replaced by new ones.
        leaders = sorted((row.latency_us, config) for config, row in self.rows.items() if row.latency_us)
        for _, config in leaders[:_RETIMED]:
            binary = self.rows[config].binary
            self._queued[self._executor.measure(config, None)] = (config, binary, builds[binary].result())
        self._drain(0)

    def _drain(self, keep: int) -> None:
        while len(self._queued) > keep:
            if (left_s := self._deadline_s - time.monotonic()) < 0:
                raise concurrent.futures.TimeoutError
            future = next(iter(self._queued))
            reply, (config, binary, build) = future.result(left_s), self._queued.pop(future)
            (found,) = reply.measurements
            version = self._version(config)
            if not (found.disturbed and config in self.rows):
                self.rows[config] = Row(version, found.status, found.latency_us, reply.seconds, binary, build.seconds)
            self._faults[config.family] += reply.fatal
            self.disturbed += found.disturbed
            if found.latency_us:
                self._best_us = min(found.latency_us, self._best_us or found.latency_us)
            else:
                self.problems.setdefault((config.family, found.status), f"{config.knobs}: {found.message}")

    def _version(self, config: Config) -> int:
        return self._executor.space.version(config.family)


def describe(table: Table, recorder: Recorder) -> str:
    rows = table.rows
    bests: dict[str, float] = {}
    for latency_us, family in sorted((row.latency_us, config.family) for config, row in rows.items() if row.latency_us):
        bests.setdefault(family, round(latency_us, 2))
    failures = Counter((config.family, row.status) for config, row in rows.items() if row.status != "ok")
    measure_ms, compile_s = (
        sum(column) / len(rows)
        for column in zip(*((1e3 * r.measure_s, r.compile_s) for r in rows.values()), strict=True)
    )
    lines = [
        f"{table.workload.label}: {len(rows)}/{table.space_size}, best µs {bests}, "
        f"{measure_ms:.1f} ms a trial, {compile_s:.2f} s a build, {recorder.disturbed} disturbed"
    ]
    lines += [f"    {count}× {' '.join(kind)}, as {recorder.problems[kind][:300]}" for kind, count in failures.items()]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--workloads", nargs="+", help="suites; by default the held-out and the past workloads")
    parser.add_argument("--first", type=int, help="only this many of them")
    parser.add_argument("--device", default="auto", choices=("auto", "cuda", "cpu"))
    parser.add_argument("--arch", choices=("avx2", "sse"), help="a narrower vector set than the CPU's own")
    parser.add_argument("--share", type=float, default=1.0, help="of the binaries")
    parser.add_argument("--at-least", type=int, default=500, help="configs in a sub-grid")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-seconds", type=float, default=540.0)
    options = parser.parse_args()
    start, local = time.monotonic(), inputs.find_device(options.device, options.arch)
    kind = local.device.kind
    workloads = (
        [workload for name in options.workloads for workload in suite(name)]
        if options.workloads
        else inputs.held_out(kind) + inputs.past(kind)
    )
    recorded = read_tables(options.out) if options.out.exists() else []
    done = {table.workload for table in recorded if table.device.id == local.device.id}
    workloads = [workload for workload in workloads[: options.first] if workload not in done]
    builds: dict[str, Future[Build]] = {}

    with contextlib.ExitStack() as stack:
        pools = DevicePools(local, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.callback(pools.close)
        executors = [
            stack.enter_context(LiveExecutor(pools, KernelSpace(workload, local.device), pools.binaries))
            for workload in workloads
        ]
        grids: list[dict[str, list[Config]]] = []
        for place, executor in enumerate(executors):
            # On a GPU the next workloads compile while this one is timed.
            for coming in executors[len(grids) : place + (4 if executor.overlaps else 1)]:
                grids.append(grid := choose_grid(coming, options.share, options.at_least, options.seed))
                builds |= {binary: coming.compile(grid[binary][0]) for binary in grid if binary not in builds}
            if not executor.overlaps:
                concurrent.futures.wait(builds.values(), start + options.max_seconds - time.monotonic())
            recorder = Recorder(executor, start + options.max_seconds)
            try:
                recorder.record(grids[place], builds)
            except concurrent.futures.TimeoutError:
                print(f"out of time, {len(recorder.rows)} rows into table {place + 1} of {len(executors)}")
                break
            executor.end_search()
            table = Table(executor.space.workload, local.device, recorder.rows, len(executor.space.sample()))
            write_tables(options.out, [table], append=True)
            print(f"[{time.monotonic() - start:3.0f} s] {describe(table, recorder)}", flush=True)
        compiled = [build.result().seconds for build in builds.values() if build.done()]
        print(f"{len(compiled)} builds in {sum(compiled):.0f} core-seconds; device busy {pools.measurer.busy_s:.0f} s")


if __name__ == "__main__":
    main()
