"""An attention workload as the families' planners see it: what is compiled in, the sizes, and its cut into tiles."""

import struct
from typing import NamedTuple

from tuner.kernels.cuda.lib.vectors import words_in
from tuner.kernels.family import Footprint, Plan, ceil_div, round_up
from tuner.ops.attention import Attention
from warmtune._runtime.device import Device
from warmtune._runtime.dtypes import size_in_bytes

SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)
_MAX_WORKSPACE_BYTES = 2**28
_CACHE_SHARE = 0.5
"""The part of L2 that the keys and values of the heads being worked on may fill."""
_MOST_WAVES = 4
"""Splitting keys beyond this many waves of tiles fills the device no better."""


class Variant(NamedTuple):
    """The static parameters that every attention family has."""

    dtype: str
    joint: bool
    windowed: bool
    lengths: bool
    paged: bool
    mask_rows: int
    """How many different rows of the mask a thread's two rows need: 0, 1 or 2."""
    mask_vector: int
    mask_dtype: str
    split: bool
    merge_vector: int

    def mask_registers(self, tile_n: int) -> int:
        """The registers in which a thread holds its part of a block's mask."""
        return self.mask_rows * tile_n // (4 * self.mask_vector) * words_in(self.mask_vector, self.mask_dtype)


class Tiling(NamedTuple):
    """One cut of a workload into tiles. A tile is some rows of queries, and one part of the keys that they see."""

    variant: Variant
    sizes: dict[str, int]
    tile_m: int
    tile_n: int
    tiles: int
    steps: float
    """The blocks of keys that a tile takes on average."""
    workspace_bytes: int


class Problem:
    def __init__(self, workload: Attention, device: Device) -> None:
        self.workload, self.device, w = workload, device, workload
        self.width = round_up(w.head_dim, 16)
        """The head size as tensor cores see it."""
        self._sizes = {
            **{name: getattr(w, name) for name in ("batch", "heads", "group_size", "q_len", "kv_len", "head_dim")},
            "scale_bits": struct.unpack("i", struct.pack("f", w.softmax_scale))[0],
            "keys_ahead": 0 if w.causal else w.q_len,
            "window": w.window or 0,
            "page_size": w.page_size or 1,
            "pages": w.pages,
            **dict(zip(("mask_batch", "mask_head", "mask_query"), w.mask_strides, strict=True)),
            "v_offset": w.placement("v").offset,
            "k_offset": w.placement("k").offset,
        }
        for name in ("q", "k", "out"):  # v has k's strides, and out's are counted in rows
            at, unit = w.placement(name), w.head_dim if name == "out" else 1
            self._sizes |= {f"{name}_{axis}": getattr(at, axis) // unit for axis in ("batch", "head", "position")}

    @property
    def suits_tensor_cores(self) -> bool:
        w = self.workload
        return self.device.sm >= 80 and w.dtype != "float32" and w.head_dim % 8 == 0 and w.head_dim <= 256

    def rows(self, pack_heads: int) -> int:
        """The rows that share their keys, and so can share a tile."""
        return self.workload.q_len * (self.workload.group_size if pack_heads else 1)

    def tiling(self, tile_m: int, tile_n: int, pack_heads: int, splits: int, places: int) -> Tiling | None:
        """The tiles, or None if they are pointless. `places` is how many tiles the device works on at once."""
        w = self.workload
        pack = w.group_size if pack_heads else 1
        if pack > tile_m or (pack_heads and pack == 1):
            return None
        tile_queries = min(tile_m // pack, w.q_len)
        units, q_tiles = w.batch * w.heads // pack, ceil_div(w.q_len, tile_queries)
        most_keys = min(w.kv_len, (w.window or w.kv_len) + tile_queries)
        workspace_bytes = 4 * splits * w.batch * w.heads * w.q_len * (w.head_dim + 2) if splits > 1 else 64
        if splits > 1 and (
            splits > ceil_div(most_keys, tile_n)
            or units * q_tiles > max(2 * self.device.cores, places // 2)
            or units * q_tiles * splits > _MOST_WAVES * places
            or workspace_bytes > _MAX_WORKSPACE_BYTES
        ):
            return None
        variant = Variant(
            dtype=w.dtype,
            joint=w.joint_qkv,
            windowed=bool(w.window),
            lengths=w.kv_lengths,
            paged=bool(w.page_size),
            mask_rows=0 if not w.mask else 2 if w.mask[2] > 1 or (w.mask[1] > 1 and pack > 1) else 1,
            mask_vector=2 if w.mask and w.kv_len % 2 == 0 else 1,
            mask_dtype=w.mask_dtype,
            split=splits > 1,
            merge_vector=4 if splits > 1 and w.head_dim % 4 == 0 else 1,
        )
        cut = {"pack": pack, "tile_queries": tile_queries, "units": units, "q_tiles": q_tiles, "splits": splits}
        sizes = self._sizes | cut | {"band": self._band(units, pack)}
        steps = max(self._blocks(tile_queries, q_tiles, tile_n) / splits, 1.0)
        return Tiling(variant, sizes, tile_m, tile_n, units * q_tiles * splits, steps, workspace_bytes)

    def plan(
        self,
        static: object,
        tiling: Tiling,
        *,
        threads: int,
        registers: int,
        shared_bytes: int,
        peak_share: float = 1.0,
        **sizes: int,
    ) -> Plan:
        w, keys = self.workload, tiling.tiles * tiling.steps * tiling.tile_n
        footprint = Footprint(
            blocks=tiling.tiles,
            threads=threads,
            registers=registers,
            shared_bytes=shared_bytes,
            steps=round(tiling.steps),
            flops=4.0 * keys * tiling.tile_m * self.width,
            loaded_bytes=size_in_bytes(w.dtype) * 2.0 * w.head_dim * (keys + tiling.tiles * tiling.tile_m),
            peak_share=peak_share,
            launches=1 + tiling.variant.split,
        )
        return Plan(static, tiling.sizes | sizes, footprint, tiling.workspace_bytes)

    def _band(self, units: int, pack: int) -> int:
        """How many units of heads take their tiles together: the most whose keys stay in L2, in equal bands."""
        w = self.workload
        kv_heads = int(_CACHE_SHARE * self.device.cache_bytes) // size_in_bytes(w.dtype, 2 * w.kv_len * w.head_dim)
        return ceil_div(units, ceil_div(units, max(kv_heads, 1) * w.group_size // pack))

    def _blocks(self, tile_queries: int, q_tiles: int, tile_n: int) -> float:
        """The blocks of keys that a tile of queries sees, on average."""
        w = self.workload
        if not w.causal or (q_tiles == 1 and not w.window):
            return ceil_div(w.kv_len, tile_n)
        keys = w.visible_pairs / w.q_len + tile_queries / (1 if w.window else 2)
        return keys / tile_n + (0.0 if tile_queries % tile_n == 0 else 0.5)
