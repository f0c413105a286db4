"""From the recorded tables: which convolution algorithm wins where, as a picture, and what halo reuse earns."""

import argparse
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from benchmarks.search import inputs
from tuner.kernels.space import KernelSpace
from tuner.learning.tables import Table, read_tables
from tuner.ops.conv2d import Conv2d
from tuner.records import Config

_ALGORITHMS = {"simt": ("implicit GEMM", "#d9d9d9"), "winograd": ("Winograd", "#fdc086"), "fft": ("FFT", "#9ecae1")}


def fastest(table: Table, configs: Iterable[Config]) -> tuple[float, Config] | None:
    return min(((us, config) for config in configs if (us := table.rows[config].latency_us)), default=None)


def draw(tables: Sequence[Table], path: Path) -> None:
    cells = {(conv.kernel[0], conv.height): t for t in tables if isinstance(conv := t.workload, Conv2d)}
    filters, images = (sorted({cell[axis] for cell in cells}) for axis in (0, 1))
    figure = Figure(figsize=(7.5, 3.9), layout="constrained")
    axes = figure.subplots()
    for (taps, side), table in cells.items():
        bests = (fastest(table, (config for config in table.rows if config.family == name)) for name in _ALGORITHMS)
        (best_us, winner), *others = sorted(filter(None, bests))
        name, colour = _ALGORITHMS[winner.family]
        x, y = filters.index(taps), images.index(side)
        axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=colour, edgecolor="white", linewidth=2))
        axes.text(x, y + 0.2, f"{name}, {best_us:.0f} µs", ha="center", va="center", size=7.5, weight="bold")
        behind = "\n".join(f"{_ALGORITHMS[config.family][0]} {us / best_us:.1f}×" for us, config in others)
        axes.text(x, y + 0.02, behind, ha="center", va="top", size=7.5)
    axes.set(xlim=(-0.5, len(filters) - 0.5), ylim=(-0.5, len(images) - 0.5), xlabel="filter", ylabel="image")
    axes.set_xticks(range(len(filters)), [f"{taps}×{taps}" for taps in filters])
    axes.set_yticks(range(len(images)), [f"{side}×{side}" for side in images])
    axes.set_title("The fastest algorithm, and how much longer the others take", size=10)
    axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=110)


def print_halo(tables: Sequence[Table]) -> None:
    """The fastest config with the halo, the same with only that knob off, and the fastest of all without it."""
    print("| workload | µs, on | µs, off | µs, best off | MB, on | MB, off |\n" + "| --- " * 6 + "|")
    gains = []
    for table in tables:
        with_halo = (config for config in table.rows if config.knobs.get("halo"))
        twins = {on: off for on in with_halo if (off := Config.of(on.family, on.knobs | {"halo": 0})) in table.rows}
        on, best_off = fastest(table, twins), fastest(table, (c for c in table.rows if not c.knobs.get("halo")))
        if on and best_off:
            space, pair = KernelSpace(table.workload, table.device), (on[1], twins[on[1]])
            cells = [*(table.rows[config].latency_us for config in pair), best_off[0]]
            cells += [space.plan(config).footprint.loaded_bytes / 1e6 for config in pair]
            print(f"| {table.workload.label.split(' NHWC')[0]} | {' | '.join(f'{cell:.1f}' for cell in cells)} |")
            gains.append(best_off[0] / on[0])
    print(f"\nThe best with the halo is {statistics.geometric_mean(gains):.2f} times as fast as the best without.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, default=Path("docs/algorithms.png"))
    draw(read_tables(inputs.RESULTS / "algorithms-h100.jsonl.xz"), parser.parse_args().picture)
    print_halo(read_tables(inputs.TABLES))


if __name__ == "__main__":
    main()
