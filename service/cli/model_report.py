"""The report that `warmtune model` ends with, as data and as text."""

import sys
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from tuner.models.compile.profile import latency_us, profile
from warmtune._runtime.model import LoadedProgram


def measure(model: LoadedProgram) -> dict[str, Any]:
    """Time the model and its kernels, for one shape of each input."""
    program, rows = model.program, profile(model)
    total_us, flops = sum(row.total_us for row in rows), program.tuned_flops + program.untuned_flops
    return {
        "shapes": model.shapes,
        "latency_us": latency_us(model),
        "tuned_time_share": sum(row.total_us for row in rows if row.tuned) / total_us if total_us else 0.0,
        "tuned_flops_share": program.tuned_flops / flops if flops else None,
        "layers": [
            {
                "label": row.label,
                "count": row.layers,
                "latency_us": row.total_us / row.layers,
                "share": row.total_us / total_us,
                "tuned": row.tuned,
            }
            for row in rows
        ],
    }


def summary(report: dict[str, Any]) -> list[str]:
    """Return the sentences that come before the table."""
    spent = f"{report['trials']} trial{'s' * (report['trials'] != 1)} in {report['seconds']:.1f} s"
    ours, theirs = report["latency_us"], report["onnx_runtime_us"]
    lines = [
        f"{report['tuned_time_share']:.1%} of the model's time is in tuned kernels ({spent})",
        f"{report['out']}: {ours:,.1f} µs on {report['device']}",
    ]
    if theirs is None:
        lines.append("ONNX Runtime was not timed on this device")
    else:
        outcome = f"slower: it takes {ours / theirs:.2f}× as long" if ours > theirs else f"{theirs / ours:.2f}× as fast"
        lines.append(f"ONNX Runtime takes {theirs:,.1f} µs on the same device, so the compiled model is {outcome}")
    for name, error in report["errors"].items():
        lines.append(f"{name}: relative error {error:.2g} against ONNX Runtime (limit {report['tolerance']:g})")
    return lines + [f"warning: {warning}" for warning in report["warnings"]]


def print_report(report: dict[str, Any]) -> None:
    """Print a summary and a table for each shape."""
    for each in (report, *report["other_shapes"]):
        if report["other_shapes"]:
            print(*(f"{name}={','.join(map(str, shape))}" for name, shape in each["shapes"].items()))
        print(*summary(report | each), "", sep="\n")
        _print_layers(each)
        print(end="\n" * bool(report["other_shapes"]))


def _print_layers(report: dict[str, Any]) -> None:
    numbers = (Column(name, justify="right") for name in ("count", "µs each", "share"))
    table = Table(Column("layer", overflow="fold"), *numbers, "tuned", box=None, pad_edge=False)
    for row in report["layers"]:
        figures = (str(row["count"]), f"{row['latency_us']:,.1f}", f"{row['share']:.1%}")
        table.add_row(row["label"], *figures, "yes" if row["tuned"] else "no")
    Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 160).print(table)
