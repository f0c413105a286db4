"""Rebuild the package's starter history from the replay tables. The held-out workloads stay out of it.

python -m benchmarks.search.starter [TABLES ...]
"""

import argparse
from pathlib import Path

from benchmarks.search import inputs
from tuner.learning import starter
from tuner.learning.tables import read_tables, write_tables


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path, nargs="*", default=sorted(inputs.RESULTS.glob("*-h100.jsonl.xz")))
    held_out = inputs.every_held_out()
    tables = [
        starter.digest(table) for table in read_tables(*parser.parse_args().tables) if table.workload not in held_out
    ]
    write_tables(starter.PATH, tables)
    trials = sum(len(table.rows) for table in tables)
    print(f"{len(tables)} workloads, {trials:,} trials, {starter.PATH.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
