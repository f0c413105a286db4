"""The warp that keeps the copy engine filling the rings."""

from tuner.kernels.cuda.attention.tiles import Tile, Tiles
from tuner.kernels.cuda.attention.wgmma.rings import Rings
from tuner.kernels.cuda.attention.wgmma.static import StaticParams
from tuner.kernels.cuda.lib import hopper, ptx
from tuner.kernels.program import Expr, const, maximum, select


class Producer:
    """Create it outside the launch, and have its warp `join` it inside."""

    def __init__(self, tiles: Tiles, static: StaticParams) -> None:
        p, s = self._p, self._s = tiles.p, tiles.s
        self._tiles, self._static, self._columns = tiles, static, static.row_bytes // 2
        holders = (s.page_size, tiles.pool_pages) if static.variant.paged else (s.kv_len, s.batch)
        q_shape, kv_shape = (s.head_dim, s.heads, s.q_len, s.batch), (s.head_dim, s.heads // s.group_size, *holders)
        q_box, kv_box = (self._columns, s.pack, s.tile_queries, 1), (self._columns, 1, s.copied_keys, 1)
        self._maps = {
            name: hopper.TensorMap(
                p, tiles.tensors[name], kv_shape, kv_box, strides=(s.k_head, s.k_position, s.k_batch)
            )
            for name in "kv"
        }
        q_strides = (s.q_head, s.q_position, s.q_batch)
        self._maps["q"] = hopper.TensorMap(p, tiles.tensors["q"], q_shape, q_box, strides=q_strides)

    def warm(self) -> None:
        for tensor_map in self._maps.values():
            tensor_map.warm()

    def join(self, rings: Rings, lane: Expr) -> None:
        self._rings, self._lane, self._spare_parity = rings, lane, self._p.variable(0, "spare_parity")

    def load(self, tile: Tile) -> None:
        """The queries come after the first keys, since the previous tile's are in use for longer than its keys."""
        p, rings, tile_n = self._p, self._rings, self._static.tile_n
        with p.loop(tile.blocks, "block") as block:
            key = p.let(tile.first_key + block * tile_n, "key")
            if self._static.variant.paged:
                holder = self._tiles.holder(tile, key + self._lane * self._s.copied_keys)
            else:
                holder = self._tiles.holder(tile, key)
            corner = (tile.kv_head, *reversed(holder))
            rings.k.await_emptied()
            self._load_keys("k", rings.k.address, corner, rings.k.filled)
            rings.k.advance()
            with p.when(block < 1):
                self._load_queries(tile)
            rings.v.await_emptied()
            self._load_values(corner, tile.length - key)
            rings.v.advance()

    def _load_queries(self, tile: Tile) -> None:
        p, s, static, ring = self._p, self._s, self._static, self._rings.q
        ring.await_emptied()
        with p.when(hopper.elect(p)):
            hopper.expect_bytes(p, ring.filled, static.tile_bytes(s.pack * s.tile_queries))
            for panel in range(static.panels):
                corner = (panel * self._columns, tile.first_head, tile.first_query, tile.batch)
                self._maps["q"].load(ring.address + panel * static.tile_m * static.row_bytes, corner, ring.filled)
        ring.advance()

    def _load_keys(self, name: str, address: Expr, corner: tuple[Expr, ...], barrier: Expr) -> None:
        """Start copying a block of keys or values. From a pool, each lane copies a page or a part of one."""
        p, static = self._p, self._static

        def copy(row: Expr) -> None:
            for panel in range(static.panels):
                target = address + (panel * static.tile_n + row) * static.row_bytes
                self._maps[name].load(target, (panel * self._columns, *corner), barrier)

        with p.when(hopper.elect(p)):
            hopper.expect_bytes(p, barrier, static.tile_bytes(static.tile_n))
            if not static.variant.paged:
                copy(0)
        if static.variant.paged:
            ptx.sync_warp(p)
            with p.when(self._lane * self._s.copied_keys < static.tile_n):
                copy(self._lane * self._s.copied_keys)

    def _load_values(self, corner: tuple[Expr, ...], valid: Expr) -> None:
        """A value that is not valid may be NaN, which a weight of 0 would not hide, so this warp overwrites it."""
        p, static, ring, spare = self._p, self._static, self._rings.v, self._rings.spare_barrier
        if not (static.variant.lengths or static.variant.paged):  # the copy engine gives zeros beyond a tensor
            self._load_keys("v", ring.address, corner, ring.filled)
            return
        ragged = p.let(const(valid, "int32") < static.tile_n, "ragged")
        self._load_keys("v", ring.address, corner, p.let(select(ragged, spare, ring.filled)))
        with p.when(ragged):
            hopper.await_barrier(p, spare, self._spare_parity[0])
            self._spare_parity[0] = 1 - self._spare_parity[0]
            first, end = maximum(valid, 0) * static.row_bytes + 16 * self._lane, static.tile_n * static.row_bytes
            with p.loop((end - first + 511) // 512) as turn, p.unrolled(static.panels) as panel:
                ptx.store_shared(p, ring.address + panel * end + first + 512 * turn, [ptx.u32(0)] * 4)
            hopper.publish_to_copy_engine(p)
            ptx.sync_warp(p)
            with p.when(hopper.elect(p)):
                hopper.arrive(p, ring.filled)
