"""The knobs of the `cpu_attention` family, and which settings fit."""

import math
from typing import NamedTuple

from tuner.kernels.cpu.sizes import CompiledIn, split
from tuner.kernels.cpu.vectors import UNITS
from tuner.kernels.family import Footprint, Knobs, Plan, Planner, ceil_div, oversized, round_up
from tuner.ops.attention import Attention, Placement
from warmtune._runtime.device import Device

KNOBS = {
    "register_m": (2, 4, 6, 8, 12),
    "register_n": (1, 2, 4),
    "tile_m": (1, 2, 4, 8),  # in strips of `register_n` vectors
    "tile_n": (48, 96, 192, 384),
    "threaded": (0, 1),
    "by_row": (0, 1),
}
_FEW_ROWS = 4
_PLACED = ("q", "k", "v", "out")
_COMPILED_IN = CompiledIn(
    always=("lanes", "vector", "register_m", "strips", "shape.group_size", "shape.head_dim", "shape.page_size"),
    if_one=("threads",),
)


class Shape(NamedTuple):
    """What the kernel needs of its workload. The fields are named as the workload's are."""

    dtype: str
    batch: int
    kv_heads: int
    group_size: int
    q_len: int
    kv_len: int
    head_dim: int
    softmax_scale: float
    causal: bool
    window: int | None
    kv_lengths: bool
    page_size: int | None
    pages: int
    mask_dtype: str
    mask_strides: tuple[int, ...]
    tensor_names: tuple[str, ...]
    placements: tuple[Placement, ...]
    """Those of q, k, v and out."""
    mask_varies: bool
    """Whether the rows of one strip can have different masks."""
    reads_in_place: bool
    """Whether k and v need no copy, as they do if they are narrow, paged or spread out."""

    @classmethod
    def of(cls, w: Attention) -> "Shape":
        return cls(
            **{name: getattr(w, name) for name in cls._fields if hasattr(w, name)},
            tensor_names=tuple(tensor.name for tensor in w.tensors),
            placements=tuple(map(w.placement, _PLACED)),
            mask_varies=w.mask is not None and (w.mask[2] > 1 or (w.mask[1] > 1 and w.group_size > 1)),
            reads_in_place=w.dtype == "float32" and not w.page_size and w.placement("k").position == w.head_dim,
        )

    def placement(self, name: str) -> Placement:
        return self.placements[_PLACED.index(name)]


class Params(NamedTuple):
    shape: Shape
    lanes: int
    """The rows of a strip: as many as `register_n` vectors have lanes or, with `by_row`, one."""
    vector: int
    """The lanes of `register_n` vectors."""
    register_m: int
    strips: int
    tile_n: int
    threads: int

    @property
    def tile_m(self) -> int:
        return self.strips * self.lanes

    @property
    def tiles(self) -> int:
        """The tiles of one key head."""
        return ceil_div(self.shape.q_len * self.shape.group_size, self.tile_m)

    @property
    def scratch(self) -> dict[str, int]:
        """The floats in each part of a thread's scratch."""
        rows, keys = self.tile_m * self.shape.head_dim, self.tile_n * self.shape.head_dim
        sizes = {"queries": rows, "sums": rows, "k": keys, "v": keys, "scores": self.tile_n * self.lanes}
        return {name: round_up(size, 32) for name, size in sizes.items()}


def planner(w: Attention, device: Device) -> Planner | None:
    unit, rows, shape = UNITS[device.arch], w.q_len * w.group_size, Shape.of(w)

    def plan(knobs: Knobs) -> Plan | None:
        register_m, register_n, strips, tile_n = (
            knobs[name] for name in ("register_m", "register_n", "tile_m", "tile_n")
        )
        vector, registers = register_n * unit.lanes, (register_m + 1) * register_n + 1
        lanes = 1 if knobs["by_row"] else vector
        if knobs["by_row"]:  # it has no use for `register_m`, so only the first value counts
            if rows > _FEW_ROWS or strips < rows or vector > w.head_dim or register_m > KNOBS["register_m"][0]:
                return None
        elif not min(unit.registers // 2, 12) <= registers <= unit.registers or rows <= lanes - unit.lanes:
            return None
        if (strips > 1 and rows <= strips // 2 * lanes) or oversized(tile_n, w.kv_len, KNOBS["tile_n"]):
            return None
        tasks = w.batch * w.kv_heads * ceil_div(rows, strips * lanes)
        threads = min(device.cores, tasks) if knobs["threaded"] else 1
        if knobs["threaded"] and threads == 1:
            return None
        params = Params(shape, lanes, vector, register_m, strips, tile_n, threads)
        keys = min(w.visible_pairs / w.q_len + tile_n / 2 * w.causal, w.kv_len)
        flops, cached = 4.0 * tasks * params.tile_m * keys * w.head_dim, 4 * sum(params.scratch.values())
        loaded = 8.0 * tasks * keys * w.head_dim
        share = min(1.0, register_m * register_n / 12) * w.head_dim / (w.head_dim + 12)
        footprint = Footprint(tasks, 1, registers, cached, math.ceil(keys / tile_n), flops, loaded, share)
        return Plan(*split(params, _COMPILED_IN), footprint, threads * cached)

    return plan
