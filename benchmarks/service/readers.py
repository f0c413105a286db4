"""Time and memory of reading workload files, and of moving a history, at two sizes a factor of ten apart.

    python -m benchmarks.service.readers [--sizes 10000 100000]

Each case runs in a process of its own. Time is that process's CPU time, without its imports; memory is the growth of
its peak resident set. The peer is `json.loads` and `parse_workload` on each line, with no tolerance and no messages.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from history_db.archive.export import export, write
from history_db.database import Database
from history_db.migrate import migrate
from service.importing import import_history
from service.reader import read_workloads
from tuner.ops import parse_workload

TRIALS_PER_JOB = 100
_SAMPLE = Path(__file__).parents[2] / "tests/service/history-v1.jsonl"
_LETTERS = {"batch": "n", "in_channels": "c", "height": "H", "width": "W", "out_channels": "k"}


def convolutions(count: int) -> Iterator[dict[str, Any]]:
    """All different."""
    for number in range(count):
        sizes = (1 + number % 31, 1 + number % 509, 7 + number % 211, 7 + number % 199, 1 + number % 1021)
        yield {"op": "conv2d", **dict(zip(_LETTERS, sizes, strict=True)), "kernel": 3, "dtype": "float16"}


def workload_files(count: int) -> dict[str, str]:
    rows = list(convolutions(count))
    flags = (" ".join(f"-{letter} {row[name]}" for name, letter in _LETTERS.items()) for row in rows)
    return {
        "JSON Lines": "".join(f"{json.dumps(row)}\n" for row in rows),
        "JSON array": json.dumps(rows),
        "CSV": "".join(",".join(map(str, cells)) + "\n" for cells in (rows[0], *(row.values() for row in rows))),
        "MIOpenDriver": "".join(f"MIOpenDriver convfp16 {sizes} -y 3 -x 3 -F 1\n" for sizes in flags),
    }


def history(trials: int) -> Iterator[dict[str, Any]]:
    first = {record["type"]: record for record in map(json.loads, _SAMPLE.read_text().splitlines()[:0:-1])}
    jobs = range(trials // TRIALS_PER_JOB)
    yield first["device"]
    yield from ({"type": "workload", "number": n, "workload": row} for n, row in enumerate(convolutions(len(jobs))))
    yield from (first["schedule"] | {"id": f"s{n}", "workload": n, "standing": "current"} for n in jobs)
    yield from (
        first["job"] | {"id": f"j{n}", "workload": n, "schedule": f"s{n}", "trials": TRIALS_PER_JOB} for n in jobs
    )
    yield from (first["trial"] | {"job": f"j{n}", "number": 1 + t} for n in jobs for t in range(TRIALS_PER_JOB))


def _peer(path: Path) -> object:
    with path.open() as lines:
        return [parse_workload(json.loads(line)) for line in lines]


def _read(path: Path) -> object:
    return read_workloads(str(path))


def _import(path: Path) -> object:
    with path.open("rb") as file:
        return import_history(Database(f"sqlite:///{path}.sqlite"), file, path.name)


def _export(path: Path) -> object:
    with tempfile.TemporaryFile() as file:
        return export(Database(f"sqlite:///{path}.sqlite"), file)


def _peak_mib() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _cost(action: Callable[[Path], object], path: Path) -> tuple[float, float]:
    before_mib, before_s = _peak_mib(), time.process_time()
    action(path)
    return time.process_time() - before_s, _peak_mib() - before_mib


def measure(count: int, folder: Path) -> dict[str, tuple[float, float]]:
    cases: dict[str, tuple[Callable[[Path], object], Path]] = {"peer": (_peer, folder / "JSON Lines")}
    for name, text in workload_files(count).items():
        (folder / name).write_text(text)
        cases[name] = _read, folder / name
    with (path := folder / "history").open("wb") as file:
        write(history(count), file)
    migrate(Database(f"sqlite:///{path}.sqlite"))
    cases |= {"import (trials)": (_import, path), "export (trials)": (_export, path)}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return {name: pool.apply(_cost, case) for name, case in cases.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    for count in parser.parse_args().sizes:
        with tempfile.TemporaryDirectory() as folder:
            costs = measure(count, Path(folder))
        for name, (seconds, mib) in costs.items():
            print(f"{count:>9,} {name:16} {seconds:6.2f} s {mib:6.0f} MiB {seconds / costs['peer'][0]:5.1f}× the peer")


if __name__ == "__main__":
    main()
