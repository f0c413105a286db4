"""Rebuild the package's starter history from the replay tables. The held-out workloads stay out of it.

python -m benchmarks.search.starter [TABLES ...]

Each kind of device has a file of its own, which is rewritten if any of the tables is of that kind.
"""

import argparse
from pathlib import Path

from benchmarks.search import inputs
from tuner.learning import starter
from tuner.learning.tables import read_tables, write_tables


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path, nargs="*", default=sorted(inputs.RESULTS.glob("*.jsonl.xz")))
    held_out = inputs.every_held_out()
    tables = [
        starter.digest(table) for table in read_tables(*parser.parse_args().tables) if table.workload not in held_out
    ]
    for kind, path in starter.PATHS.items():
        if chosen := [table for table in tables if table.device.kind == kind]:
            write_tables(path, chosen)
            trials = sum(len(table.rows) for table in chosen)
            print(f"{kind}: {len(chosen)} workloads, {trials:,} trials, {path.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
