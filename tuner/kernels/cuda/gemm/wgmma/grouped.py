"""`grouped_matmul` as a variation of `wgmma`, with a tile scheduler that reads the groups' ends on the device.

Each block first writes a table of the groups in its shared memory, and then finds each tile's group in it. The rows
after the last group are a group too, whose tiles take one step that loads nothing but zeros.

A tile that crosses the end of its group also loads rows of the next, whose sums are thrown away. The copy engine would
store those too, so the threads store such a tile themselves.
"""

from collections.abc import Iterator
from typing import Any

from tuner.kernels.cuda.gemm.finish import Finish
from tuner.kernels.cuda.gemm.row_groups import RowGroups, most_tile_rows
from tuner.kernels.cuda.gemm.wgmma import plan
from tuner.kernels.cuda.gemm.wgmma.boxes import Box, Boxes
from tuner.kernels.cuda.gemm.wgmma.kernel import Kernel
from tuner.kernels.cuda.gemm.wgmma.producer import Load, Producer
from tuner.kernels.cuda.gemm.wgmma.repack import choose_readings
from tuner.kernels.cuda.gemm.wgmma.ring import Cursor
from tuner.kernels.cuda.gemm.wgmma.static import TABLE_OFFSET, StaticParams
from tuner.kernels.cuda.gemm.wgmma.store import Store, TileStore
from tuner.kernels.cuda.gemm.wgmma.suitability import suits_wgmma
from tuner.kernels.cuda.gemm.wgmma.tiles import Progress, Schedule, Tile
from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.cuda.lib.launch import await_previous_kernel
from tuner.kernels.family import Family, Knobs, Plan, Planner, ceil_div, round_up
from tuner.kernels.program import Array, Expr, Program, every, minimum, select
from tuner.kernels.tir import tirx
from tuner.ops.grouped_matmul import GroupedMatmul
from warmtune._runtime.device import Device

KNOBS = {
    **{name: plan.KNOBS[name] for name in ("tile_m", "warpgroups", "pingpong", "resident", "multicast")},
    "tile_n": (16, 32, 64, 96, 128, 192, 256),
    "store": (1, 2),
}
_VECTOR = 8
"""The elements in 16 bytes."""
_ENTRY_BYTES = 8
"""The table has the first row and the first row of tiles of each group, and then the ends of both."""


class _Planner(plan.TilePlanner):
    knobs, fewest_slots = KNOBS, 1

    def __init__(self, workload: GroupedMatmul, device: Device) -> None:
        super().__init__(workload.plain, None, device, choose_readings(workload.plain), workload.dtype)
        self._groups = workload.groups
        self._tiles_m &= plan.useful_tiles(KNOBS["tile_m"], 4 * ceil_div(workload.m, workload.groups))

    def plan(self, knobs: Knobs) -> Plan | None:
        if (found := super().plan({**knobs, "halo": 0, "split_k": 1})) is None:
            return None
        sizes = {"batch": self._groups, "images": 1, "search_steps": self._groups.bit_length()}
        return found._replace(runtime_params={**found.runtime_params, **sizes})

    def _find_box(self, tile_m: int, halo: bool) -> Box:
        return (
            super()._find_box(tile_m, halo)._replace(tiles=most_tile_rows(self._workload.gemm.m, self._groups, tile_m))
        )

    def _vary(self, static: StaticParams) -> StaticParams:
        table_end = round_up(TABLE_OFFSET + _ENTRY_BYTES * (self._groups + 2), 2048)
        return static._replace(uneven=True, table_bytes=table_end - TABLE_OFFSET)


def _planner(workload: GroupedMatmul, device: Device) -> Planner | None:
    return _Planner(workload, device).plan if device.sm == 90 and suits_wgmma(workload) else None


class _Schedule(Schedule):
    def __init__(self, p: Program, static: StaticParams, s: Any, boxes: Boxes) -> None:
        super().__init__(p, static, s, boxes)
        self._groups = RowGroups(p, s.out_width, s.batch, static.tile_m * static.cluster[0])
        self._band = plan.BAND // static.cluster[0]
        self._by_columns, self._by_bands = Divisor(p, s.tile_columns), Divisor(p, self._band * s.tile_columns)

    def read_groups(self, shared: Expr, warp: Expr, lane: Expr) -> None:
        """Write the table, and count this block's tiles. All of the block's threads call this."""
        p, s, self._table = self._p, self._s, shared + TABLE_OFFSET
        with p.when(tirx.EQ(warp, 0)):
            await_previous_kernel(p)
            with self._groups.scan(lane) as group, p.when(group.number <= s.batch):
                entry = self._table + _ENTRY_BYTES * group.number
                ptx.store_shared(p, entry, [group.start, group.first_tile])
                ptx.store_shared(p, entry + _ENTRY_BYTES, [group.end, group.end_tile], tirx.EQ(group.number, s.batch))
        ptx.sync_block(p)
        total = ptx.shuffle(p, self._entry(s.batch + 1)[1], 0, "idx") * s.tile_columns
        self.tiles, _ = self._by_clusters.divmod(total - self._first_tile + self._by_clusters.size - 1, "tiles")

    def locate(self, turn: Expr) -> Tile:
        """Inside a group, tiles go down bands of rows as in `Raster`."""
        p, static, s = self._p, self._static, self._s
        tile = p.let(self._first_tile + turn * self._by_clusters.size, "tile")
        group = self._group_of(self._by_columns.divmod(tile)[0])
        (start, first_tile), (end, end_tile) = self._entry(group), self._entry(group + 1)
        band, place = self._by_bands.divmod(tile - first_tile * s.tile_columns)
        column, row = p.divmod(place, p.opaque(minimum(self._band, end_tile - first_tile - band * self._band)))
        row, column = self._of_rank(band * self._band + row, column)
        first_row = p.opaque(minimum(start + row * static.tile_m, end), "first_row")
        rows = p.opaque(minimum(end - first_row, s.box_rows), "rows")
        column, steps = (
            p.opaque(column * static.tile_n, "column"),
            p.opaque(select(group < s.batch, s.steps, 1), "steps"),
        )
        return Tile(group, 0, (first_row, 0, 0), column, self._axes, None, 0, steps, rows)

    def _group_of(self, tile_row: Expr) -> Expr:
        """The last group that starts at or before this row of tiles, by bisection."""
        p, s, group = self._p, self._s, self._p.variable(0, "group")
        with p.loop(s.search_steps, "bit", rolled=False) as bit:
            later = p.opaque(minimum(group[0] + (1 << (s.search_steps - 1 - bit)), s.batch), "later")
            group[0] = select(self._entry(later)[1] <= tile_row, later, group[0])
        return group[0]

    def _entry(self, group: Expr) -> list[Expr]:
        entry = self._p.array("int32", 2, "entry").run(0, 2)
        ptx.load_shared(self._p, entry, self._table + _ENTRY_BYTES * group)
        return entry


class _Producer(Producer):
    def _a_loads(self, tile: Tile, at: Cursor, tap_z: Expr, k: Expr) -> Iterator[Load]:
        """For the rows that no group owns, the box lies past the last row, as that of the weights lies past theirs."""
        yield self._a, 0, (k, select(tile.matrix < self._s.batch, tile.corner[0], self._s.out_width), 0, 0)


class _Store(Store):
    def _send(self, tile: Tile, slot: Expr, chunk: Expr) -> None:
        p, static, s, out = self._p, self._static, self._s, self._epilogue.tensors["out"]
        with p.when(tirx.EQ(tile.rows, s.box_rows)):
            super()._send(tile, slot, chunk)
        with p.otherwise():
            across = static.chunk_n // _VECTOR
            words = p.array("uint32", 4, "words").run(0, 4)
            with p.loop(ceil_div(tile.rows * across, static.team_threads), "turn") as turn:
                row, vector = p.divmod(turn * static.team_threads + self._thread, across)
                column = p.let(tile.column + chunk * static.chunk_n + vector * _VECTOR, "column")
                with p.when(every(row < tile.rows, column < s.n)):
                    ptx.load_shared(p, words, slot + self._swizzled(row, vector * 16))
                    ptx.store_global(p, out.address((tile.corner[0] + row) * s.n + column), words)


class _Kernel(Kernel):
    schedule_class, producer_class = _Schedule, _Producer
    _schedule: _Schedule

    def _new_store(self) -> TileStore:
        return _Store(self._p, self._static, self._s, self._ring, self._boxes)

    def _set_up(self, out: TileStore | Finish) -> None:
        super()._set_up(out)
        self._schedule.read_groups(self._ring.shared, self._warp, self._lane)

    def _multiply(self, tile: Tile, turn: Expr, progress: Progress, team: Expr, warp: Expr) -> Array:
        first_row = warp // 4 * (64 * self._static.bands)
        self._has_rows = self._p.let(first_row < ptx.shuffle(self._p, tile.rows, 0, "idx"), "has_rows")
        return super()._multiply(tile, turn, progress, team, warp)

    def _issue(self, sums: Array, at: Cursor, first_band: Expr, step: Expr, bands: int = 0) -> None:
        """A warpgroup whose rows all lie past the end of the group leaves the tensor cores to the others."""
        with self._p.when(self._has_rows if self._static.team_threads > 128 else True):
            super()._issue(sums, at, first_band, step)


def _emit(p: Program, static: StaticParams, s: Any) -> None:
    _Kernel(p, static, s).write()


FAMILY = Family("wgmma_grouped", 1, (GroupedMatmul,), KNOBS, _planner, _emit)
