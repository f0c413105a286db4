"""The record of what the backend of `torch.compile` has swapped in this process, what it has not, and why."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ReportRow:
    """What became of the layers of one graph that have the same workload and the same outcome."""

    graph: str
    """The graph's number and its kind, which is `inference`, `forward` or `backward`."""
    label: str
    workload: Mapping[str, Any] | None
    """It is None if no workload describes the layer."""
    count: int = 1
    swapped: bool
    reason: str
    warmtune_us: float | None = None
    pytorch_us: float | None = None


@dataclass(frozen=True)
class CompileReport:
    """The rows of all graphs, in the order in which they were compiled. It prints as a table."""

    rows: tuple[ReportRow, ...]

    def __str__(self) -> str:
        lines = [("graph", "count", "runs on", "warmtune µs", "PyTorch µs", "why", "layer"), *map(_cells, self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


ROWS: list[ReportRow] = []


def compile_report() -> CompileReport:
    """Say what `torch.compile(backend="warmtune")` has done since the process began or `torch.compiler.reset()`."""
    return CompileReport(tuple(ROWS))


def _cells(row: ReportRow) -> tuple[str, ...]:
    times = ("" if us is None else f"{us:,.1f}" for us in (row.warmtune_us, row.pytorch_us))
    return row.graph, str(row.count), "warmtune" if row.swapped else "PyTorch", *times, row.reason, row.label
