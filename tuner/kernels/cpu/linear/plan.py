"""The knobs of the `cpu_linear` family, and how a setting divides a workload."""

from typing import NamedTuple

from tuner.kernels.cpu.loops import threads_for
from tuner.kernels.cpu.sizes import CompiledIn, split
from tuner.kernels.cpu.vectors import UNITS
from tuner.kernels.encodings import Encoding, ScaleLayout, can_scale_sums, encodings_of
from tuner.kernels.family import Footprint, Knobs, Plan, Planner, ceil_div, oversized, round_up
from tuner.ops.dequant_matmul import DequantMatmul
from tuner.ops.grouped_matmul import GroupedMatmul
from tuner.ops.lib.linear import Linear
from warmtune._runtime.device import Device

KNOBS = {"register_m": (1, 2, 3, 4, 5, 6, 8), "register_n": (1, 2, 3, 4), "tile_m": (24, 120, 960), "raster": (0, 1)}
_SUMS_IN_FLIGHT = 8
_COMPILED_IN = CompiledIn(
    always=("lanes", "rows", "width", "per_word", "a.encoding", "b.encoding"), if_one=("threads",)
)


class Operand(NamedTuple):
    name: str
    encoding: Encoding
    layout: ScaleLayout


class Params(NamedTuple):
    dtype: str
    epilogue: tuple[str, ...]
    a: Operand
    b: Operand
    integers: bool
    """Whether the stored integers are summed as they are, and the sums scaled."""
    grouped: bool
    constant_weights: bool
    groups: int
    m: int
    n: int
    k: int
    depth: int
    """The words in a row of the decoded `a`."""
    per_word: int
    """How many weights a word of a panel holds as they are stored, or 0 if the panels are decoded."""
    lanes: int
    threads: int
    staging_threads: int
    rows: int
    width: int
    """The sums that the micro-kernel holds."""
    block_rows: int
    raster: int

    @property
    def panels_offset(self) -> int:
        """The workspace holds the decoded `a` and then, from this byte on, a panel for each thread."""
        return round_up(4 * self.m * self.depth, 64)

    @property
    def group_lines(self) -> int:
        """A group of narrow weights is a line of scales, a line of what a stored 0 stands for, and then its words."""
        return 2 + self.b.layout.scale_terms // self.per_word

    @property
    def panel_words(self) -> int:
        """With integer sums, a panel ends in a line of scales. Narrow weights have two more lines in each group."""
        if self.per_word:
            return self.k // self.b.layout.scale_terms * self.group_lines * self.width
        return (self.depth + self.integers) * self.width


def planner(w: Linear, device: Device) -> Planner | None:
    unit, encodings = UNITS[device.arch], encodings_of(w)
    a, b = (Operand(name, *encodings.get(name, (Encoding(w.dtype), ScaleLayout(1, 0, w.k)))) for name in "ab")
    integers = can_scale_sums(w) and a.encoding.stored == "int8"
    depth = ceil_div(w.k, 2) if integers else w.k
    per_word = 32 // w.bits if isinstance(w, DequantMatmul) and w.group_size * w.bits % 32 == 0 else 0
    groups = w.groups if isinstance(w, GroupedMatmul) else 1
    fewest_sums = max(rows for rows in KNOBS["register_m"] if rows <= min(w.m, _SUMS_IN_FLIGHT))

    def plan(knobs: Knobs) -> Plan | None:
        rows, count = knobs["register_m"], knobs["register_n"]
        width, registers = count * unit.lanes, rows * count + count + 1 + integers
        if registers > unit.registers or rows > w.m or width - unit.lanes >= w.n:
            return None
        if rows * count < fewest_sums or oversized(knobs["tile_m"], w.m, KNOBS["tile_m"]):
            return None
        blocks, panels = ceil_div(w.m, knobs["tile_m"]), ceil_div(w.n, width)
        if knobs["raster"] and min(blocks, panels) == 1:
            return None
        f = Params(
            *(w.dtype, w.plain.epilogue, a, b, integers, isinstance(w, GroupedMatmul), w.constant_weights),
            *(groups, w.m, w.n, w.k, depth, per_word, unit.lanes, device.cores, threads_for(w.m * depth, device.cores)),
            rows=rows,
            width=width,
            block_rows=round_up(ceil_div(w.m, blocks), rows),
            raster=knobs["raster"],
        )
        panel_bytes = 4 * f.panel_words
        footprint = Footprint(
            blocks=blocks * panels,
            threads=1,
            registers=registers,
            shared_bytes=panel_bytes + 4 * depth * f.block_rows,
            steps=depth,
            flops=2.0 * round_up(w.m, rows) * panels * width * depth,
            loaded_bytes=panels * (4.0 * w.m * depth + max(blocks, min(groups, w.m)) * panel_bytes),
            peak_share=min(1.0, rows * count / _SUMS_IN_FLIGHT, rows * count / (rows + count)),
            launches=2,
        )
        workspace_bytes = f.panels_offset + (not w.constant_weights) * device.cores * panel_bytes
        return Plan(
            *split(f, _COMPILED_IN), footprint, workspace_bytes, w.constant_weights * groups * panels * panel_bytes
        )

    return plan
