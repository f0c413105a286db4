"""The history that ships in the package, so that a new install's first job is seeded. It never gives an answer."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from tuner.devices.distance import device_distance
from tuner.learning.tables import Table, read_tables
from tuner.ops import Workload
from tuner.ops.lib.distance import distance
from tuner.task import Neighbour
from warmtune._runtime.device import Device

PATHS = {"cuda": Path(__file__).with_name("starter.jsonl.xz"), "cpu": Path(__file__).with_name("starter-cpu.jsonl.xz")}
NEIGHBOURS = 12
_KEPT = {"cuda": (64, 192), "cpu": (24, 48)}
"""How many of a table's fastest rows are kept, and about how many of all its rows."""


class Starter:
    """Some past searches, held in memory."""

    def __init__(self, records: Sequence[Neighbour]) -> None:
        self.records = records

    @classmethod
    def packaged(cls, kind: str) -> Self:
        return cls([table.as_neighbour() for table in read_tables(PATHS[kind])])

    def nearest(self, workload: Workload, device: Device, count: int = NEIGHBOURS) -> list[Neighbour]:
        distances = [
            distance(workload, record.workload) + device_distance(device, record.device) for record in self.records
        ]
        order = sorted(range(len(distances)), key=distances.__getitem__)[:count]
        return [dataclasses.replace(self.records[i], distance=distances[i]) for i in order if distances[i] < math.inf]


def digest(table: Table) -> Table:
    """The fastest rows, for seeds, and an even sample of the rest with its failures, for the cost model."""
    rows = sorted(table.rows.items(), key=lambda item: item[1].latency_us or math.inf)
    fastest, sampled = _KEPT[table.device.kind]
    kept = rows[:fastest] + rows[fastest :: math.ceil(len(rows) / sampled)]
    return table._replace(rows={config: row._replace(measure_s=0, binary="", compile_s=0) for config, row in kept})
