"""Which `attention_wgmma` configs fit."""

import functools
import math

from tuner.kernels.cuda.attention.problem import SPLITS, Problem
from tuner.kernels.cuda.attention.wgmma.static import StaticParams
from tuner.kernels.family import Knobs, Plan, Planner, ceil_div, oversized
from tuner.ops.attention import Attention
from warmtune._runtime.device import Device

KNOBS = {
    "warpgroups": (1, 2, 3),
    "tile_n": (32, 64, 80, 96, 112, 128, 160, 176, 208, 256),
    "stages": (2, 3, 4),
    "overlap": (0, 1),
    "pingpong": (0, 1),
    "resident": (1, 2, 3, 4),
    "pack_heads": (0, 1),
    "split_k": SPLITS,
}
_RESERVED_SHARED_BYTES = 1024
_SPARE_REGISTERS = 30
_FEWEST_KEYS_A_COPY = 8
_EXPONENTIAL_COST = 48
"""The softmax of one score takes the time of this many more columns of the head."""


def planner(workload: Attention, device: Device) -> Planner | None:
    problem = Problem(workload, device)
    if device.sm != 90 or not problem.suits_tensor_cores or (workload.page_size or 0) % _FEWEST_KEYS_A_COPY:
        return None
    tiling_for = functools.cache(problem.tiling)

    def plan(knobs: Knobs) -> Plan | None:
        warpgroups, tile_n, resident = knobs["warpgroups"], knobs["tile_n"], knobs["resident"]
        if knobs["pingpong"] and (warpgroups == 1 or resident > 1):
            return None
        if problem.rows(knobs["pack_heads"]) <= 64 * (warpgroups - 1) or oversized(
            tile_n, workload.kv_len, KNOBS["tile_n"]
        ):
            return None
        places = device.cores * resident
        tiling = tiling_for(64 * warpgroups, tile_n, knobs["pack_heads"], knobs["split_k"], places)
        if tiling is None or tiling.tiles <= places - device.cores:
            return None
        one_block = workload.kv_len <= tile_n
        if (one_block and (knobs["overlap"] or knobs["pingpong"])) or knobs["stages"] > max(
            2, tiling.steps * ceil_div(tiling.tiles, places)
        ):
            return None
        overlap, pingpong = bool(knobs["overlap"]), bool(knobs["pingpong"])
        static = StaticParams(
            tiling.variant, problem.width, warpgroups, tile_n, knobs["stages"], 2, overlap, pingpong, resident
        )
        room = (device.shared_bytes + _RESERVED_SHARED_BYTES) // resident - _RESERVED_SHARED_BYTES
        if static.shared_bytes > room:
            static = static._replace(q_stages=1)
        if static.shared_bytes > room or static.held_registers + _SPARE_REGISTERS > static.most_registers:
            return None
        hidden = (overlap + pingpong + (warpgroups * resident > 1)) / 4
        return problem.plan(
            static,
            tiling,
            threads=static.threads,
            registers=65536 // (static.threads * resident),
            shared_bytes=static.shared_bytes,
            peak_share=problem.width / (problem.width + 2 * _EXPONENTIAL_COST * (1 - hidden)),
            blocks=min(tiling.tiles, places),
            copied_keys=math.gcd(workload.page_size or tile_n, tile_n),
        )

    return plan
