"""Turns a trace's tile decisions into the matching knobs of a kernel family. The search fills in the other knobs."""

import math
from typing import Any

from service.reader.metaschedule.recover import Recovered
from tuner.records import Config
from warmtune._runtime.dtypes import size_in_bytes

_GPU_TILING, _CPU_TILING = "SSSRRSRS", "SSRSRS"
_CPU_LANES = 8
_LARGEST = 2**20


def config_of(function: Recovered, instructions: list[Any], decisions: list[Any]) -> Config | None:
    """Return the config that matches a trace, or None unless it tiles the multiplying block in the usual way."""
    tiling, factors = _tiles(function.block, instructions, dict(decisions))
    if not function.roles or len(factors) != len(function.roles):
        return None

    def size(role: str, levels: slice) -> int:
        loops = (tile for tile, its in zip(factors, function.roles, strict=True) if its == role)
        return min(max(math.prod(int(factor) for tile in loops for factor in tile[levels]), 1), _LARGEST)

    inside, workload = slice(1, None), function.workload
    if tiling == _CPU_TILING:
        knobs = {f"tile_{role}": size(role, inside) for role in "mnk"}
        registers = {"register_m": size("m", slice(3, 4)), "register_n": -(-size("n", slice(3, 4)) // _CPU_LANES)}
        return Config.of("cpu_gemm", knobs | registers)
    if tiling != _GPU_TILING:
        return None
    if function.transform:
        knobs = {"tile_m": size("m", inside), "tile_n": size("n", inside)}
        return Config.of("winograd", knobs | {"transform": function.transform})
    # A tile's columns are what is contiguous in the output: under NCHW, the pixels.
    rows, columns = "nm" if getattr(workload, "layout", "") == "NCHW" else "mn"
    knobs = {"tile_m": size(rows, inside), "tile_n": size(columns, inside)}
    knobs["k_bytes"] = size("k", inside) * size_in_bytes(workload.dtype)
    if workload.dtype != "float32":
        return Config.of("mma", knobs)
    # The levels are block, virtual thread, thread, and two within a thread.
    own = {role: size(role, inside) // size(role, slice(2, 3)) for role in "mn"}
    return Config.of("simt", knobs | {"thread_m": own[rows], "thread_n": own[columns]})


def _tiles(block: str, instructions: list[Any], decisions: dict[int, Any]) -> tuple[str, list[list[int]]]:
    """Return a block's tiling structure and the tile factors of each of its loops.

    An instruction is [kind, inputs, attributes, outputs], and a decision is keyed by its instruction's position.
    """
    handles, tiling, loops, factors = set(), "", list[str](), []
    for place, (kind, inputs, attributes, outputs) in enumerate(instructions):
        if kind in ("GetBlock", "GetSBlock") and attributes[0] == block:
            handles.add(outputs[0])
        elif kind == "Annotate" and inputs[0] in handles and attributes == ["meta_schedule.tiling_structure"]:
            tiling = str(inputs[1]).strip('"')
        elif kind in ("TransformBlockLayout", "Blockize"):  # tensor cores: its loops are no longer the function's
            return "", []
        elif kind == "GetLoops" and inputs[0] in handles and tiling and not loops:
            loops = outputs
        elif kind == "SamplePerfectTile" and inputs[0] in loops:
            factors.append(decisions[place])
    return tiling, factors
