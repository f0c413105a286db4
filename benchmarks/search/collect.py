"""Write the trials in a store as tables, from which `benchmarks.search.starter` can make starter records.

    python -m benchmarks.search.collect HOME OUT.jsonl.xz

Such a table has only the configs that a search tried, so it cannot be replayed.
"""

import argparse
from pathlib import Path

import sqlalchemy as sa

from history_db import devices, tables, workloads
from history_db.jobs import trials
from service.context import open_service
from service.settings import Settings
from tuner.learning.tables import Row, Table, write_tables


def collect(connection: sa.Connection) -> list[Table]:
    """One table for each workload and device, with the trials of all its jobs."""
    stored = {entry.pk: entry.device for entry in devices.stored(connection)}
    found: dict[tuple[str, int], Table] = {}
    jobs = sa.select(tables.jobs.c.pk, tables.jobs.c.device_pk, tables.workloads.c.key).join_from(
        tables.jobs, tables.workloads
    )
    for job_pk, device_pk, key in connection.execute(jobs.where(tables.jobs.c.fastest_us.is_not(None))).all():
        table = found.setdefault((key, device_pk), Table(workloads.decode(key), stored[device_pk], {}, 0))
        for trial in (trial for trial in trials.of_job(connection, job_pk) if not trial.disturbed):
            table.rows[trial.config] = Row(trial.family_version, trial.status, trial.latency_us, 0.0, "", 0.0)
    return list(found.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("home", type=Path, help="the folder of an SQLite store")
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    with open_service(Settings(home=options.home, database_url=None)).database.read() as connection:
        write_tables(options.out, collected := collect(connection), append=True)
    print(f"{len(collected)} workloads, {sum(len(table.rows) for table in collected):,} trials")


if __name__ == "__main__":
    main()
