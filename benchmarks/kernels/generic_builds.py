"""Do generic builds, which the search times, rank configs as exact ones do? Times both for each table's fastest."""

import argparse
import contextlib
import statistics
import tempfile
from pathlib import Path

from benchmarks.search import inputs
from tuner.execution.executor import LiveExecutor
from tuner.execution.pools import FINALISTS, DevicePools
from tuner.kernels.space import KernelSpace
from tuner.learning.tables import Table, read_tables


def compare(pools: DevicePools, table: Table, space: KernelSpace, count: int, rounds: int) -> str:
    ranked = sorted((row.latency_us, config) for config, row in table.rows.items() if row.latency_us)
    configs = [config for _, config in ranked if config in space][:count]
    with LiveExecutor(pools, space, pools.binaries) as executor:
        builds = [(config, generic) for generic in (True, False) for config in configs]
        for build in [executor.compile(config, generic=generic) for config, generic in builds]:
            build.result()
        kernels = [executor.kernel(config, generic=generic) for config, generic in builds]
        replies = [executor.compare(kernels).result().measurements for _ in range(rounds)]
    latencies = [
        statistics.median(us for each in found for us in each.samples_us) for found in zip(*replies, strict=True)
    ]
    pairs = sorted(zip(latencies[: len(configs)], latencies[len(configs) :], strict=True))
    lost = min(exact for _, exact in pairs[:FINALISTS]) / min(exact for _, exact in pairs) - 1
    slower = statistics.median(generic / exact for generic, exact in pairs) - 1
    return f"| {table.workload.label} | {configs[0].family} | {slower:.1%} | {lost:.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--every", type=int, default=1, help="take every so many tables")
    parser.add_argument("--configs", type=int, default=14)
    parser.add_argument("--rounds", type=int, default=1, help="of timing; a CPU needs several")
    options = parser.parse_args()
    tables = read_tables(*options.tables)[:: options.every]
    local = inputs.find_device(tables[0].device.kind, tables[0].device.arch)
    print("| workload | family | generic slower by | lost by choosing finalists on generic timings |")
    print("| --- " * 4 + "|")
    with tempfile.TemporaryDirectory() as home, contextlib.closing(DevicePools(local, Path(home))) as pools:
        for table in tables:
            space = KernelSpace(table.workload, local.device)
            print(compare(pools, table, space, options.configs, options.rounds), flush=True)


if __name__ == "__main__":
    main()
