"""The command of the fault benchmark."""

import argparse
import signal
import tempfile
import time
from pathlib import Path

from benchmarks.harness.postgres import Postgres
from benchmarks.service import faults


def main() -> None:
    parser = argparse.ArgumentParser(description=faults.__doc__)
    parser.add_argument("--jobs", type=int, default=200, help="requests, among which are ranges, studies and cancels")
    parser.add_argument("--trials", type=int, default=60, help="of each job")
    parser.add_argument("--rounds", type=int, default=4, help="of every fault")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    folder, began = Path(tempfile.mkdtemp(prefix="warmtune-faults-")), time.monotonic()
    with Postgres(durable=True) as postgres:
        report = faults.run(postgres, folder, **vars(arguments))
    print(f"{report.faults.total()} faults in {time.monotonic() - began:.0f} s: {dict(report.faults)}")
    print(f"requests: {dict(report.requests)}")
    print(f"jobs, with the ranges' points: {dict(report.statuses)}, of which {report.resumed} were resumed")
    print(f"{report.trials:,} trials; pruning dropped {dict(report.pruned)}")
    print("\n".join(report.violations) or "each job ended once; no trial was lost or doubled; no process was left")
    print(f"the fleet's log is {folder / 'log'}")
    raise SystemExit(bool(report.violations))


main()
