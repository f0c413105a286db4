"""Which `wgmma_dequant` configs fit. `tile_m` and `tile_n` mean the output's rows and columns, as in other families."""

import math

from tuner.kernels.cuda.gemm.finish import describe_output, staged_pitch
from tuner.kernels.cuda.gemm.wgmma import plan as core
from tuner.kernels.cuda.gemm.wgmma.dequant.layout import Layout
from tuner.kernels.cuda.gemm.wgmma.static import MAX_STAGES, SWIZZLE_PERIOD, StaticParams
from tuner.kernels.cuda.gemm.wgmma.suitability import can_be_shuffled
from tuner.kernels.family import Footprint, Knobs, Plan, Planner, ceil_div, oversized, round_up, splits_evenly
from tuner.ops.dequant_matmul import DequantMatmul
from warmtune._runtime.device import Device

KNOBS = {
    "tile_m": (8, 16, 32, 64, 96, 128, 192, 256),
    "tile_n": (64, 128, 192, 256),
    "warpgroups": (1, 2, 3, 4),
    "k_bytes": (128, 256, 512),
    "resident": (1, 2, 3, 4),
    "split_k": (1, 2, 3, 4, 6, 7, 8),
    "scale_sums": (0, 1),
    "prefetch": core.PREFETCHES,
}
_MOST_TILE_ROWS_OF_NARROW_TILES = 8
"""Each row of tiles unpacks all the weights again, so a long `a` takes wide tiles."""
_UNUSED_SPARE_REGISTERS = 13
"""This kernel has fewer addresses to keep than `wgmma` allows for."""
_UNPACKING_ROWS = 40
"""Unpacking a weight takes about as long as multiplying it by this many rows."""


def planner(workload: DequantMatmul, device: Device) -> Planner | None:
    return _Planner(workload, device).plan if device.sm == 90 and can_be_shuffled(workload) else None


class _Planner:
    def __init__(self, w: DequantMatmul, device: Device) -> None:
        self._workload, self._device = w, device
        self._output, sizes = describe_output(w.plain, None)
        self._sizes = sizes | {"batch": 1, "out_width": w.n, "n": w.m, "depth": w.k}
        self._sizes |= {"group_size": w.group_size, "scale_pitch": w.k // w.group_size}
        narrowest = min(w.m // _MOST_TILE_ROWS_OF_NARROW_TILES, 128)
        self._tiles_m = {rows for rows in core.useful_tiles(KNOBS["tile_m"], w.m) if rows >= narrowest}
        self._tiles_n = core.useful_tiles(KNOBS["tile_n"], w.n)

    def plan(self, knobs: Knobs) -> Plan | None:
        w, depth = self._workload, knobs["k_bytes"] // 2
        bands, odd = divmod(knobs["tile_n"], 64 * knobs["warpgroups"])
        if odd or bands > 2 or knobs["tile_m"] not in self._tiles_m or knobs["tile_n"] not in self._tiles_n:
            return None
        if oversized(knobs["k_bytes"], 2 * w.k, KNOBS["k_bytes"]):
            return None
        if knobs["prefetch"] and (w.m > core.MOST_PREFETCHING_ROWS or not w.constant_weights):
            return None
        span = depth if w.group_size == w.k else math.gcd(w.group_size, depth)
        threads, scales_sums = 128 * knobs["warpgroups"], bool(knobs["scale_sums"])
        layout = Layout(w.bits, w.zero_points, w.constant_weights, threads, bands, depth, span, scales_sums)
        if scales_sums and (span < layout.piece or knobs["tile_m"] > layout.piece // 8):
            return None  # a thread must have fewer sums than pairs of weights to scale
        static = self._static(knobs, layout)
        return self._fit(static, knobs["split_k"], knobs["prefetch"]) if core.fits_registers(static) else None

    def _static(self, knobs: Knobs, layout: Layout) -> StaticParams:
        held = 8 * layout.batch + layout.piece_words + layout.piece_lines + layout.scales_sums * knobs["tile_m"] // 2
        return StaticParams(
            dtype=self._workload.dtype,
            output=self._output._replace(split="cluster" if knobs["split_k"] > 1 else "none"),
            k_major=(True, True),
            repacks=(None, None),
            tile_m=knobs["tile_n"],
            tile_n=knobs["tile_m"],
            k_bytes=knobs["k_bytes"],
            warpgroups=knobs["warpgroups"],
            cluster=(1, 1),
            slots=0,
            resident=knobs["resident"],
            shared_bytes=core.shared_bytes_of(self._device, knobs["resident"]),
            pieces=1,
            **dict.fromkeys(("windowed", "halo", "pingpong", "volume", "grouped", "transposed"), False),
            variation=layout,
            extra_registers=layout.bands * held - _UNUSED_SPARE_REGISTERS,
            swapped=True,
        )

    def _fit(self, static: StaticParams, split: int, prefetch: int) -> Plan | None:
        w, layout, places = self._workload, static.variation, self._device.cores * static.resident
        rows, columns, all_steps = (
            ceil_div(w.n, static.tile_m),
            ceil_div(w.m, static.tile_n),
            ceil_div(w.k, static.depth),
        )
        tiles, steps = rows * columns, ceil_div(all_steps, split)
        if not splits_evenly(all_steps, split) or (split > 1 and tiles * split > places):
            return None
        room, pitch = static.shared_bytes - static.ring_offset, round_up(layout.run_bytes, SWIZZLE_PERIOD)
        stages = min(MAX_STAGES, room // (pitch + static.b_bytes), max(steps * ceil_div(tiles, places), 3))
        if stages < 3 or (split > 1 and static.staged[0] * staged_pitch(static.staged[1]) > room):
            return None
        shuffled_bytes = rows * all_steps * layout.run_bytes
        footprint = Footprint(
            blocks=tiles * split,
            threads=static.threads,
            registers=core.estimated_registers(static),
            shared_bytes=static.shared_bytes,
            steps=steps,
            flops=2.0 * tiles * all_steps * static.tile_m * static.tile_n * static.depth,
            loaded_bytes=tiles * all_steps * (layout.run_bytes + static.b_bytes)
            + 2 * shuffled_bytes * (not layout.prepared),
            peak_share=min(1.0, static.tile_n / _UNPACKING_ROWS),
            launches=1 if layout.prepared else 2,
        )
        schedule = {
            "blocks": min(tiles, places) if static.persistent else tiles * split,
            "tile_rows": rows,
            "tile_columns": columns,
            "band": min(rows, 2 * core.BAND),
            "split_k": split,
            "steps": steps,
            "box_w": static.tile_m,
            "box_rows": min(w.m, static.tile_n),
            "a_bytes": layout.run_bytes,
            "a_pitch": pitch,
            "stages": stages,
            "a_stages": stages,
            "prefetch_steps": core.prefetch_steps(prefetch, layout.run_bytes, steps),
        }
        if layout.prepared:
            return Plan(static, self._sizes | schedule, footprint, packed_bytes=shuffled_bytes)
        return Plan(static, self._sizes | schedule, footprint, workspace_bytes=shuffled_bytes)
