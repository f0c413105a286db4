"""Which `wgmma` configs fit. The ring's depth is no knob: it takes the shared memory that `resident` leaves a block."""

import functools

from tuner.kernels.cuda.gemm.finish import describe_output, staged_pitch, with_split
from tuner.kernels.cuda.gemm.operands import is_pointwise, lowered_duplication, window_sizes
from tuner.kernels.cuda.gemm.wgmma.boxes import Box, best_box
from tuner.kernels.cuda.gemm.wgmma.repack import Reading, choose_reading
from tuner.kernels.cuda.gemm.wgmma.static import MAX_STAGES, SWIZZLE_PERIOD, StaticParams
from tuner.kernels.family import Footprint, Knobs, Plan, Planner, ceil_div, oversized, round_up, splits_evenly
from tuner.ops.conv2d import Conv2d
from tuner.ops.matmul import Matmul
from warmtune._runtime.device import Device
from warmtune._runtime.dtypes import size_in_bytes

KNOBS = {
    "tile_m": (64, 128, 192, 256),
    "tile_n": (16, 32, 48, 64, 96, 128, 160, 192, 224, 256),
    "warpgroups": (1, 2, 3),
    "pingpong": (0, 1),
    "resident": (1, 2, 3),
    "multicast": (0, 1, 2),  # none; two blocks share b; two blocks share a
    "store": (0, 1, 2),  # by threads; by the copy engine through two slots; through a slot for every chunk
    "split_k": (1, 2, 3, 4, 6, 8, 16, 32),
    "halo": (0, 1),
}
_BAND = 16
_MAX_STRIDE = 8
_MAX_HALO = 64
_MAX_REPACKED_BYTES = 2**30
_RESERVED_SHARED_BYTES = 1024
_SPARE_REGISTERS = 32


def planner(workload: Matmul | Conv2d, device: Device) -> Planner | None:
    if device.sm != 90 or workload.arithmetic == "float32":
        return None
    if isinstance(workload, Conv2d) and (workload.groups > 1 or max(workload.stride) > _MAX_STRIDE):
        return None
    readings = choose_reading(workload, 0), choose_reading(workload, 1)
    if sum(reading.nbytes for reading in readings) > _MAX_REPACKED_BYTES:
        return None
    return _Planner(workload, device, readings).plan


class _Planner:
    def __init__(self, workload: Matmul | Conv2d, device: Device, readings: tuple[Reading, Reading]) -> None:
        self._workload, self._device, self._readings = workload, device, readings
        self._output, output_sizes = describe_output(workload)
        self._conv = conv = workload if isinstance(workload, Conv2d) and not is_pointwise(workload) else None
        self._k_major = readings[0].k_major, readings[1].k_major
        if conv and self._output.channels_first:  # a run of a tile's pixels may cross the end of its box's line
            self._output = self._output._replace(vector=1)
        batch, m, n, k = workload.gemm
        self._sizes = output_sizes | {"batch": batch, "n": n, "depth": k, "out_width": m}
        self._sizes |= dict(readings[0].sizes + readings[1].sizes)
        self._taps = conv.kernel[0] * conv.kernel[1] if conv else 1
        if conv:
            image = {"images": conv.batch, "height": conv.height, "width": conv.width, "depth": conv.in_channels}
            self._sizes |= image | window_sizes(conv) | {"out_height": conv.out_height, "out_width": conv.out_width}
        self._k_bytes = 64 if self._sizes["depth"] * size_in_bytes(workload.dtype) <= 64 else 128
        self._halo = (conv.span[0] - 1, conv.span[1] - 1) if conv and conv.stride == (1, 1) else (0, 0)
        self._storable = n * size_in_bytes(workload.out_dtype) % 16 == 0 and not self._output.channels_first
        self._tiles_m = {v for v in KNOBS["tile_m"] if not oversized(v, m, KNOBS["tile_m"])}
        self._tiles_n = {v for v in KNOBS["tile_n"] if not oversized(v, n, KNOBS["tile_n"])}
        if workload.dtype == "int8":  # TVM's instruction table ends at 224 columns for integers
            self._tiles_n.discard(256)
        self._box = functools.cache(self._find_box)

    def _find_box(self, tile_m: int, halo: bool) -> Box:
        if conv := self._conv:
            return best_box(
                (conv.batch, conv.out_height, conv.out_width), tile_m, conv.stride, self._halo if halo else (0, 0)
            )
        m = self._workload.gemm.m
        rows = min(m, tile_m)
        return Box(ceil_div(m, tile_m), rows if self._k_major[0] else tile_m, rows, 1, 1, rows)

    def plan(self, knobs: Knobs) -> Plan | None:
        split, store = knobs["split_k"], knobs["store"]
        if (split > 1 or not self._storable) if store else (knobs["multicast"] or knobs["pingpong"]):
            return None
        if knobs["warpgroups"] != 2 if knobs["pingpong"] else knobs["tile_m"] % (64 * knobs["warpgroups"]):
            return None
        if knobs["tile_m"] not in self._tiles_m or knobs["tile_n"] not in self._tiles_n:
            return None
        if knobs["halo"] and not 0 < max(self._halo) <= _MAX_HALO:
            return None
        output = with_split(self._output, self._sizes["outputs"], split, self._device)
        if output is None:
            return None
        static = StaticParams(
            dtype=self._workload.dtype,
            output=self._output if store else output[0],
            windowed=self._conv is not None,
            halo=bool(knobs["halo"]),
            k_major=self._k_major,
            repacks=(self._readings[0].repack, self._readings[1].repack),
            tile_m=knobs["tile_m"],
            tile_n=knobs["tile_n"],
            k_bytes=self._k_bytes,
            warpgroups=knobs["warpgroups"],
            pingpong=bool(knobs["pingpong"]),
            cluster=((1, 1), (2, 1), (1, 2))[knobs["multicast"]],
            slots=2 if store else 0,
            resident=knobs["resident"],
            shared_bytes=(self._device.shared_bytes + _RESERVED_SHARED_BYTES) // knobs["resident"]
            - _RESERVED_SHARED_BYTES,
        )
        chunks = static.tile_n // static.chunk_n
        if store == 1 and (chunks <= 2 or "residual" in static.output.epilogue):  # a residual arrives in the slots
            return None
        return self._fit(static._replace(slots=chunks) if store == 2 else static, split, output[1])

    def _fit(self, static: StaticParams, split: int, workspace_bytes: int) -> Plan | None:
        if static.bands > (3 if static.pingpong else 2) or static.sums + _SPARE_REGISTERS > _registers(static):
            return None
        box, sizes, places = self._box(static.tile_m, static.halo), self._sizes, self._device.cores * static.resident
        grid = box.tiles, ceil_div(sizes["n"], static.tile_n)
        tile_rows, tile_columns = ceil_div(grid[0], static.cluster[0]), ceil_div(grid[1], static.cluster[1])
        tiles = sizes["batch"] * tile_rows * tile_columns * static.cluster_blocks
        if static.cluster_blocks > 1 and (2 * tiles < self._device.cores or not _pairs_up(static, grid)):
            return None
        if static.pingpong and tiles <= self._device.cores:
            return None
        if not static.slots and (split > 1 or self._storable) and tiles * split > places:
            return None
        reuse = self._taps if static.halo else 1
        all_loads = ceil_div(sizes["depth"], static.depth) * self._taps // reuse
        if not splits_evenly(all_loads, split):
            return None
        steps = ceil_div(all_loads, split) * reuse
        ring = self._ring(static, box, reuse, steps * ceil_div(tiles, places - 1))
        if ring is None:
            return None
        a_bytes = box.loaded * static.k_bytes
        footprint = Footprint(
            blocks=tiles * split,
            threads=static.threads,
            registers=min(static.sums + 2 * _SPARE_REGISTERS, 65536 // (static.threads * static.resident)),
            shared_bytes=static.shared_bytes,
            steps=steps,
            flops=2.0 * tiles * split * steps * static.tile_m * static.tile_n * static.depth,
            loaded_bytes=tiles
            * split
            * steps
            * (a_bytes / reuse / static.cluster[1] + static.b_bytes / static.cluster[0]),
            duplication=1.0 if static.halo else lowered_duplication(self._workload),
            launches=1 + (static.output.split == "workspace"),
        )
        schedule = {
            "blocks": min(tiles, places - places % static.cluster_blocks) if static.slots else tiles * split,
            "tile_rows": tile_rows,
            "tile_columns": tile_columns,
            "band": 1 if tile_columns * static.cluster[1] <= 8 else min(tile_rows, _BAND // static.cluster[0]),
            "split_k": split,
            "steps": steps,
            "box_w": box.width,
            "box_rows": box.rows,
            "a_bytes": a_bytes,
        }
        if static.windowed:
            halo = self._halo if static.halo else (0, 0)
            schedule |= {"box_h": box.height, "box_n": box.images, "halo_h": halo[0], "halo_w": halo[1]}
        return self._with_repacks(Plan(static, sizes | schedule | ring, footprint, workspace_bytes))

    def _with_repacks(self, plan: Plan) -> Plan:
        for name, (_, repack, nbytes, _) in zip("ab", self._readings, strict=True):
            if repack and repack.prepared:
                plan = plan._replace(packed_bytes=nbytes)
            elif repack:
                offset, cost = round_up(plan.workspace_bytes, 256), plan.footprint
                cost = cost._replace(launches=cost.launches + 1, loaded_bytes=cost.loaded_bytes + 2 * nbytes)
                plan = Plan(
                    plan.static_params, {**plan.runtime_params, f"{name}_offset": offset}, cost, offset + nbytes
                )
        return plan

    def _ring(self, static: StaticParams, box: Box, reuse: int, most_steps: int) -> dict[str, int] | None:
        """The deepest ring that fits. A box of a lasts `reuse` steps, and is overwritten only after the last."""
        room = static.shared_bytes - static.ring_offset
        a_pitch = round_up(box.loaded * static.k_bytes, SWIZZLE_PERIOD)
        if not static.slots and static.staged[0] * staged_pitch(static.staged[1]) > room:
            return None
        # Rows past the box are multiplied and thrown away: they may be anything, as long as they are in shared memory.
        reach = (static.tile_m + box.loaded - box.rows) * static.k_bytes
        for stages in range(min(MAX_STAGES, room // static.b_bytes, max(most_steps, 2)), 1, -1):
            a_stages = ceil_div(stages - 1, reuse) + 1
            if (a_stages - 1) * a_pitch + max(a_pitch + stages * static.b_bytes, reach) <= room:
                return {"stages": stages, "a_stages": a_stages, "a_pitch": a_pitch}
        return None


def _pairs_up(static: StaticParams, grid: tuple[int, int]) -> bool:
    """Whether tiles can be paired for multicast.

    An odd one out has an idle partner, which is tolerable only among many.
    """
    count = grid[0] if static.cluster[0] > 1 else grid[1]
    return count % 2 == 0 or count > 8


def _registers(static: StaticParams) -> int:
    """What a consumer thread can have. A quarter of a multiprocessor has 16,384 registers for its share of warps."""
    if static.trades_registers:
        return 232 if static.resident == 1 else 0
    return min(248, 512 // ceil_div(static.resident * static.threads // 32, 4) // 8 * 8)
