"""Fits a nest to the threads of a register kernel, from knobs or, for a formula's lesser nests, by rule."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tuner.kernels.cuda.formula.exchange import Team
from tuner.kernels.cuda.formula.registers import RegisterSchedule
from tuner.kernels.family import Footprint, Plan, ceil_div
from tuner.kernels.formula import planning
from tuner.kernels.formula.planning import MOST_UNROLLED, SHORT_AXIS, Step, StepSizes, Tile
from tuner.kernels.program import Program
from tuner.ops.formula.kinds import crosswise_loads
from tuner.ops.formula.nests import Nest, split
from tuner.ops.lib.notation.nodes import is_reduction
from warmtune._runtime.device import Device

LARGEST_CLUSTER = 8
MOST_SHARED_BYTES = 48 * 1024
_SLOTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32)
_MOST_HELD = 64
"""The elements that a thread may keep through the passes."""
_STREAMED = 32
"""About how many elements a thread has in flight while it streams."""
_SECTOR_BYTES = 32
_THREADS = 256


class Tiling:
    """A nest with a tile for each thread, and all that follows from those two alone."""

    def __init__(self, nest: Nest, tile: Tile) -> None:
        self.nest, self.tile = nest, {axis: size for axis, size in tile.items() if size > 1}
        self.counts = {
            axis: size // tile.get(axis, 1) for axis, size in nest.extents.items() if size > tile.get(axis, 1)
        }
        self.whole = tuple(axis for axis in nest.extents if axis not in self.counts)
        self.rows, self.length = (math.prod(self.counts.get(axis, 1) for axis in axes) for axes in nest.code[:2])
        self.elements = math.prod(tile.values())
        self.operations = planning.operations(nest, tile)
        self.requested_bytes = planning.requested_bytes(nest, tile, _SECTOR_BYTES)
        along = [axis for axis in nest.accesses[0].axes if axis in self.counts]
        self.runs_along_rows = bool(along) and along[0] in nest.code.inner
        self.words = sum(
            math.prod(tile.get(axis, 1) for axis in node.indices) * (1 if node.kind == "float" else 2)
            for node in filter(is_reduction, nest.nodes)
        )
        """The 32-bit words of a thread's partial results."""

    def allows(self, slots: int) -> bool:
        return slots * self.elements == 1 or slots * self.operations <= MOST_UNROLLED


@functools.lru_cache(maxsize=4096)
def tiling(nest: Nest, vector: int, across: int) -> Tiling:
    """Up to `vector` elements along the leading access, `across` along a second axis, and a small window whole."""
    tile, left = dict[str, int](), vector
    for axis in nest.accesses[0].axes:
        if (extent := nest.extents.get(axis)) is None or left == 1:
            break
        tile[axis] = extent if extent <= min(SHORT_AXIS, vector) else math.gcd(extent, left)
        left //= math.gcd(tile[axis], left)
        if tile[axis] < extent:
            break
    tile |= planning.window_tile(nest, tile)
    if across > 1 and (second := planning.second_axis(nest, tile)):
        extent = nest.extents[second]
        tile[second] = extent if extent <= across else math.gcd(extent, across)
    found = Tiling(nest, tile)
    if found.allows(1):
        return found
    return tiling(nest, max(vector // 2, 1), 1) if vector * across > 1 else Tiling(nest, {})


def knob_tiling(nest: Nest, vector: int, across: int) -> Tiling | None:
    """None where a smaller knob gives the same tile, or where the vector is needlessly narrow or far too wide."""
    found, vector_bytes = tiling(nest, vector, across), vector * nest.accesses[0].item_bytes
    smaller = [tiling(nest, vector // 2, across)] if vector > 1 else []
    smaller += [tiling(nest, vector, across // 2)] if across > 1 else []
    is_narrow = vector_bytes < 8 and tiling(nest, 2 * vector, across).elements > found.elements
    return None if is_narrow or vector_bytes > 32 or any(each.tile == found.tile for each in smaller) else found


def _step(fitted: Tiling, team: Team, slots: int, *, streams: bool = False, parts: int = 1) -> Step:
    nest, elements = fitted.nest, slots * fitted.elements
    registers = 24 + elements + fitted.words
    resident = max((1024 if registers <= 60 else 512) // team.threads, 1)
    shared_bytes = team.shared_bytes(fitted.words)
    schedule = RegisterSchedule(
        nest.code, tuple(fitted.tile.items()), fitted.whole, team, slots, streams, parts > 1, shared_bytes, resident
    )
    if nest.code.inner:
        blocks, steps = (
            ceil_div(fitted.rows, team.rows),
            ceil_div(fitted.length, team.row_threads * team.cluster * parts * slots),
        )
    else:
        blocks, steps = ceil_div(fitted.rows, team.threads * slots), 1
    blocks *= team.cluster * parts
    reads, waste = nest.passes if streams else 1, blocks * team.threads * slots * steps / (fitted.rows * fitted.length)
    # A warp that reaches only part of a sector or a line along memory wastes the rest.
    along = min(team.row_threads if team.adjacent or not nest.code.inner else team.rows, 32)
    reach = (
        along * math.prod(fitted.tile.get(axis, 1) for axis in nest.accesses[0].axes[:2]) * nest.accesses[0].item_bytes
    )
    loaded_bytes = fitted.requested_bytes * reads * max(2 * _SECTOR_BYTES / reach, 1)
    footprint = Footprint(
        blocks, team.threads, registers, shared_bytes, steps * reads, nest.flops * waste, loaded_bytes
    )
    sizes = fitted.counts | ({"parts": parts} if parts > 1 else {})
    return Step(nest, schedule, sizes, footprint._replace(duplication=reads))


def map_step(fitted: Tiling, threads: int, slots: int) -> Step:
    return _step(fitted, Team(threads, threads, True, 1), slots)


def reduction_steps(fitted: Tiling, device: Device, threads: int, row_threads: int, parts: int) -> list[Step] | None:
    """`parts` blocks share a row: as a cluster if they can, and otherwise through the workspace and a second kernel."""
    in_cluster = parts <= (LARGEST_CLUSTER if device.sm >= 90 else 1)
    team = Team(threads, row_threads, fitted.runs_along_rows, parts if in_cluster else 1)
    if team.shared_bytes(fitted.words) > MOST_SHARED_BYTES or not (in_cluster or planning.can_split(fitted.nest)):
        return None
    share = ceil_div(fitted.length, row_threads * parts)
    slots = next((count for count in _SLOTS if count >= share), 0)
    most = min(_MOST_HELD, 32768 // threads) if fitted.nest.passes > 1 else _STREAMED
    streams = slots != 1 and not (slots and slots * fitted.elements <= most and fitted.allows(slots))
    if streams:
        slots = next(
            (
                count
                for count in (16, 8, 4, 2)
                if count * fitted.elements <= _STREAMED and count < share and fitted.allows(count)
            ),
            1,
        )
    if in_cluster:
        return [_step(fitted, team, slots, streams=streams)]
    first, second = split(fitted.nest, parts)
    if first.extents != fitted.nest.extents or max(first.scratch_bytes.values()) >= 2**31:
        return None
    return [_step(_retiled(first, fitted), team, slots, streams=streams, parts=parts), *default_steps(second, device)]


@functools.lru_cache(maxsize=4096)
def _retiled(nest: Nest, model: Tiling) -> Tiling:
    return Tiling(nest, model.tile)


@functools.lru_cache(maxsize=4096)
def default_steps(nest: Nest, device: Device) -> list[Step]:
    """A schedule that suits any nest: wide accesses, and enough threads to fill the device."""
    enough = 512 * device.cores
    vector = 16 // nest.accesses[0].item_bytes if nest.count(nest.extents) >= 4 * enough else 1
    if not nest.code.inner:
        fitted = tiling(nest, vector, vector if crosswise_loads(nest) else 1)
        return [
            map_step(
                fitted, _THREADS, 2 if fitted.rows >= 8 * enough and fitted.elements <= 8 and fitted.allows(2) else 1
            )
        ]
    fitted, row_threads, parts = tiling(nest, vector, 1), 1, 1
    most = _THREADS if fitted.runs_along_rows else max(_THREADS // _power_of_two(fitted.rows), _THREADS // 16)
    while row_threads < min(most, fitted.length):
        wants_more = fitted.runs_along_rows and (row_threads < 8 or fitted.length > 4 * row_threads)
        if not wants_more and fitted.rows * row_threads >= enough:
            break
        row_threads *= 2
    while fitted.rows * row_threads * parts < enough and fitted.length > 64 * row_threads * parts:
        parts *= 2
    choices = ((row_threads, parts), (row_threads, min(parts, LARGEST_CLUSTER)), (row_threads, 1), (1, 1))
    return next(filter(None, (reduction_steps(fitted, device, _THREADS, *choice) for choice in choices)))


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def plan_around(nests: Sequence[Nest], device: Device, tuned: Callable[[Nest], Sequence[Step] | None]) -> Plan:
    """The plan in which each nest takes its tuned steps, or the default ones where it has none."""
    return planning.whole_plan([step for nest in nests for step in tuned(nest) or default_steps(nest, device)])


def emit(p: Program, schedules: Sequence[Any], sizes: Any) -> None:
    for number, schedule in enumerate(schedules):
        schedule.emit(p, StepSizes(sizes, number))
