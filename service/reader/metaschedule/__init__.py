"""Reads a log folder of TVM's MetaSchedule, of any version, as data. TVM's own loaders can run code from a file."""

import json
import math
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from history_db.search.outside import MAX_CONFIGS, Logged
from service.problems import ProblemError, invalid
from service.reader.metaschedule.graph import Graph, UnsupportedError
from service.reader.metaschedule.recover import Recovered, recover
from service.reader.metaschedule.tiles import config_of
from service.reader.skipped import Skipped
from service.reader.text import InputError, numbered_lines, open_file
from tuner.ops import Workload
from tuner.records import Config

WORKLOADS, RECORDS = "database_workload.json", "database_tuning_record.json"
_FAILED_S = 1e9
"""A candidate that failed is logged at 1e10 seconds."""
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, StopIteration, TypeError, ValueError)


def log_folder(path: str) -> Path | None:
    """Return the log's folder if the path is a folder or one of a log's two files, and otherwise None."""
    if path != "-" and Path(path).is_dir():
        return Path(path)
    return Path(path).parent if Path(path).name.removesuffix(".gz") in (WORKLOADS, RECORDS) else None


def read_log(folder: Path, skipped: Skipped) -> list[Logged]:
    """Return the best latency and configs for each workload and target. An unmeasured workload has neither."""
    functions = _functions(_find(folder, WORKLOADS), skipped)
    path = _find(folder, RECORDS)
    best: dict[tuple[Workload, str], dict[Config | None, float]] = {}
    for line, text in _lines(path, skipped):
        try:
            index, (trace, seconds, target, arguments) = json.loads(text)
            if not 0 <= index < len(functions) or (function := functions[index]) is None:
                raise UnsupportedError("its workload was skipped, or is not in the log")
            if arguments and not _takes(function.workload, arguments):
                raise UnsupportedError("its tensors are not its workload's; do the two files belong together?")
            latency_us = 1e6 * statistics.fmean(seconds or [math.inf])
            if not 1e-6 < latency_us < 1e6 * _FAILED_S:
                raise UnsupportedError("the candidate failed, or was not measured")
            config, target = config_of(function, *trace), _target(target)
        except UnsupportedError as reason:
            skipped.add(str(reason), line, path.name)
        except _MALFORMED:
            skipped.add("it is not a tuning record, or is cut short", line, path.name)
        else:
            latencies = best.setdefault((function.workload, target), {})
            latencies[config] = min(latency_us, latencies.get(config, math.inf))

    found: dict[Workload, list[Logged]] = {function.workload: [] for function in functions if function}
    for (workload, target), latencies in best.items():
        ranked = sorted(((us, config) for config, us in latencies.items() if config))[:MAX_CONFIGS]
        found[workload].append(Logged(workload, "MetaSchedule", target, min(latencies.values()), tuple(ranked)))
    return [
        logged
        for workload, measured in found.items()
        for logged in measured or [Logged(workload, "MetaSchedule", "", None, ())]
    ]


def _find(folder: Path, name: str) -> Path:
    for path in (folder / name, folder / f"{name}.gz"):
        if path.is_file():
            return path
    raise ProblemError(400, f"{folder} is a folder, but not a MetaSchedule log: it has no {name} or {name}.gz")


def _lines(path: Path, skipped: Skipped) -> Iterator[tuple[int, str]]:
    """Yield the file's entries up to any damage. A killed tuner leaves a log that is cut short but good until then."""
    line = 0
    with open_file(str(path)) as file:
        try:
            for line, text in numbered_lines(file):
                if text.startswith("["):
                    yield line, text
                else:  # Records name workloads by position, so a stray line must not take one.
                    skipped.add("it is no entry of a log", line, path.name)
        except InputError as error:
            skipped.add(f"{error}, so nothing is read from here on", line + 1, path.name)


def _functions(path: Path, skipped: Skipped) -> list[Recovered | None]:
    """Return the log's workloads in order. Records name them by position, so a skipped one leaves a None."""
    functions: list[Recovered | None] = []
    for line, text in _lines(path, skipped):
        functions.append(None)
        try:
            functions[-1] = recover(Graph(json.loads(text)[1]))
        except UnsupportedError as reason:
            skipped.add(_printable(str(reason)), line, path.name)
        except ValidationError as error:
            skipped.add(invalid(error.errors()).detail, line, path.name)
        except _MALFORMED:
            skipped.add("it is not a module that TVM wrote, or is cut short", line, path.name)
    return functions


def _takes(workload: Workload, arguments: list[Any]) -> bool:
    """Return whether a record's arguments, each [kind, dtype, shape], include the workload's input and output."""
    sizes = {math.prod(map(int, shape[:8])) for _, _, shape in arguments}
    return {workload.tensors[0].size, workload.tensors[-1].size} <= sizes


def _target(target: dict[str, Any]) -> str:
    """Return a description of the device from what the log's target says of it."""
    cores = f"{int(target['num-cores'])} cores" if target.get("num-cores") else ""
    words = (target["kind"], target.get("tag"), target.get("arch") or target.get("mcpu"), cores)
    return _printable(" ".join(str(word).strip() for word in words if word))[:200] or "unknown"


def _printable(text: str) -> str:
    return re.sub(r"[^ -~×→]", "?", text)
