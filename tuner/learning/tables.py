"""Recorded timings of many configs of a workload: the replay's tables, and the starter history.

A file is xz-compressed JSON lines, one workload a line, with each family's numbers in columns. Appending a line adds
an xz stream, so a run that is cut short keeps the workloads that it finished.
"""

import dataclasses
import json
import lzma
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from tuner.ops import Workload, parse_workload
from tuner.records import Config, Status, Trial
from tuner.task import Neighbour
from warmtune._runtime.device import Device


class Row(NamedTuple):
    """One config's timing."""

    family_version: int
    status: Status
    latency_us: float | None
    measure_s: float
    binary: str
    """A key that is equal, in any table, for the configs that share a binary."""
    compile_s: float
    """How long that binary took to compile."""


class Table(NamedTuple):
    workload: Workload
    device: Device
    rows: dict[Config, Row]
    space_size: int
    """How many configs were valid when it was recorded. A table with fewer rows is a sub-grid."""

    @property
    def best_us(self) -> float:
        return min(row.latency_us for row in self.rows.values() if row.latency_us)

    def as_neighbour(self, distance: float = 0.0) -> Neighbour:
        rows = sorted(self.rows.items(), key=lambda item: item[1].latency_us or float("inf"))
        trials = (Trial(config, row.family_version, "random", row.status, row.latency_us, 0.0) for config, row in rows)
        return Neighbour(self.workload, self.device, distance, tuple(trials))


def read_tables(*paths: Path) -> list[Table]:
    """The tables in the files. Where two are for one workload and device, the later one is kept."""
    lines = (line for path in paths for line in lzma.decompress(path.read_bytes()).splitlines())
    tables = (_decode(json.loads(line)) for line in lines)
    return list({(table.workload, table.device.id): table for table in tables}.values())


def write_tables(path: Path, tables: Iterable[Table], *, append: bool = False) -> None:
    text = "".join(json.dumps(_encode(table), separators=(",", ":")) + "\n" for table in tables)
    with path.open("ab" if append else "wb") as file:
        file.write(lzma.compress(text.encode()))


def _encode(table: Table) -> dict[str, Any]:
    binaries = {row.binary: round(1e3 * row.compile_s) for _, row in sorted(table.rows.items())}
    numbers = {binary: number for number, binary in enumerate(binaries)}
    families = {}
    for name in sorted({config.family for config in table.rows}):
        configs = sorted(config for config in table.rows if config.family == name)
        rows = [table.rows[config] for config in configs]
        families[name] = {
            "version": rows[0].family_version,
            "knobs": {knob: [config.knobs[knob] for config in configs] for knob in configs[0].knobs},
            "latency_us": [float(f"{row.latency_us:.4g}") if row.latency_us else row.status for row in rows],
            "measure_ms": [float(f"{1e3 * row.measure_s:.2g}") for row in rows],
            "binary": [numbers[row.binary] for row in rows],
        }
    return {
        "workload": json.loads(table.workload.key),
        "device": dataclasses.asdict(table.device),
        "space_size": table.space_size,
        "compile_ms": binaries,
        "families": families,
    }


def _decode(fields: dict[str, Any]) -> Table:
    binaries = [(binary, ms / 1e3) for binary, ms in fields["compile_ms"].items()]
    rows = {}
    for name, family in fields["families"].items():
        columns = (family["latency_us"], family["measure_ms"], family["binary"], *family["knobs"].values())
        for latency, measure_ms, number, *values in zip(*columns, strict=True):
            status: Any = latency if isinstance(latency, str) else "ok"
            config = Config(name, tuple(zip(family["knobs"], values, strict=True)))
            rows[config] = Row(
                family["version"], status, latency if status == "ok" else None, measure_ms / 1e3, *binaries[number]
            )
    return Table(parse_workload(fields["workload"]), Device(**fields["device"]), rows, fields["space_size"])
