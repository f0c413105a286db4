"""Inside a kernel: which queries and keys a tile has, and where their elements lie."""

from typing import Any, NamedTuple

from tuner.kernels.cuda.attention.problem import Variant
from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.divisor import Divisor, Raster
from tuner.kernels.cuda.lib.vectors import Pointer
from tuner.kernels.program import Expr, Program, cast, const, every, maximum, minimum
from tuner.kernels.tir import tirx
from warmtune._runtime.dtypes import size_in_bytes


class Tile(NamedTuple):
    batch: Expr
    first_head: Expr
    kv_head: Expr
    first_query: Expr
    part: Expr
    """Its place among the tiles that split the keys of the same queries."""
    length: Expr
    """How many of the sequence's keys are valid."""
    first_key: Expr
    blocks: Expr
    """Its blocks of keys. There is always one, even if all its keys are hidden, so no kernel needs a special case."""


class Row(NamedTuple):
    """One query of one head."""

    exists: Expr
    head: Expr
    query: Expr
    """The last query's, for a row that does not exist, so that it can be read like any other."""


class Tiles:
    """Create it outside the launch.

    A tile's rows go through the packed heads first, and then through the queries. Tiles are numbered in bands of heads
    whose keys fit L2, and within a band the last queries come first, since under a causal mask they take longest.
    """

    def __init__(self, p: Program, variant: Variant, s: Any, tile_n: int) -> None:
        self.p, self.variant, self.s, self.tile_n = p, variant, s, tile_n
        offsets = {"q": 0, "k": s.k_offset, "v": s.v_offset}
        self.tensors = {
            name: p.tensor("qkv", byte_offset=offset * size_in_bytes(variant.dtype))
            if variant.joint
            else p.tensor(name)
            for name, offset in offsets.items()
        }
        self.tensors |= {name: p.tensor(name) for name in ("mask", "kv_lengths", "page_table") if p.has(name)}
        self.count = p.let(s.units * s.q_tiles * s.splits, "tiles")
        self._raster = Raster(p, s.units, s.q_tiles, s.band)
        self._by_splits = Divisor(p, s.splits if variant.split else 1)
        self._by_heads, self._by_group, self._by_pack = (Divisor(p, n) for n in (s.heads, s.group_size, s.pack))
        if variant.paged:
            self._by_page = Divisor(p, s.page_size)
            elements = tirx.min(p.element_count("k"), p.element_count("v"))
            self.pool_pages = p.let(cast(tirx.truncdiv(elements, cast(s.k_batch, "int64")), "int32"), "pool_pages")

    @property
    def scale(self) -> Expr:
        return ptx.float_from_bits(self.p, const(self.s.scale_bits, "int32"))

    def locate(self, number: Expr) -> Tile:
        """With `kv_lengths` this reads global memory, so the previous kernel must have been awaited."""
        p, s = self.p, self.s
        number, part = self._by_splits.divmod(number, "part")
        _, unit, from_last = self._raster.locate(number)
        batch, first_head = self._by_heads.divmod(unit * s.pack, "head")
        first_query = p.let((s.q_tiles - 1 - from_last) * s.tile_queries, "first_query")
        length = s.kv_len
        if self.variant.lengths:
            length = p.let(minimum(maximum(self.tensors["kv_lengths"][batch], 0), s.kv_len), "length")
        end = maximum(self.end(length, first_query + s.tile_queries - 1), 1)
        first_block = p.divmod(maximum(self.start(length, first_query), 0), self.tile_n)[0]
        blocks = p.let(p.divmod(end + self.tile_n - 1, self.tile_n)[0] - first_block, "blocks")
        if self.variant.split:
            share, _ = self._by_splits.divmod(blocks + s.splits - 1, "share")
            first_block += part * share
            blocks = p.let(maximum(minimum(blocks - part * share, share), 1), "blocks")
        kv_head, first_key = self._by_group.divmod(first_head)[0], p.let(first_block * self.tile_n, "first_key")
        return Tile(batch, first_head, kv_head, first_query, part, length, first_key, blocks)

    def start(self, length: Expr, query: Expr) -> Expr:
        """The first key that a query sees. It may be negative."""
        return query + (length - self.s.q_len + 1 - self.s.window) if self.variant.windowed else 0

    def end(self, length: Expr, query: Expr) -> Expr:
        """The key after the last one that a query sees. It may be negative."""
        return minimum(query + (length - self.s.q_len + 1 + self.s.keys_ahead), length)

    def row(self, tile: Tile, row: Expr) -> Row:
        p, s = self.p, self.s
        query, head = self._by_pack.divmod(row)
        exists = every(query < s.tile_queries, tile.first_query + query < s.q_len)
        return Row(exists, p.let(tile.first_head + head), p.let(minimum(tile.first_query + query, s.q_len - 1)))

    def query(self, tile: Tile, row: Row) -> Pointer:
        s = self.s
        return Pointer(
            self.p, self.tensors["q"], tile.batch * s.q_batch + row.head * s.q_head + row.query * s.q_position
        )

    def mask(self, tile: Tile, row: Row, key: Expr) -> Pointer:
        s = self.s
        index = tile.batch * s.mask_batch + row.head * s.mask_head + row.query * s.mask_query
        return Pointer(self.p, self.tensors["mask"], index + key)

    def holder(self, tile: Tile, key: Expr) -> tuple[Expr, Expr]:
        """The sequence or page that holds a key, and the key's position in it. A bad page number stays in the pool."""
        if not self.variant.paged:
            return tile.batch, key
        page, position = self._by_page.divmod(key, "page")
        entry = self.tensors["page_table"][tile.batch * self.s.pages + minimum(page, self.s.pages - 1)]
        return self.p.let(minimum(maximum(entry, 0), self.pool_pages - 1), "holder"), position

    def key_offset(self, tile: Tile, key: Expr) -> Expr:
        """Where a key starts in k, and its value in v. A pool can be too large for 32 bits."""
        s, (holder, position) = self.s, self.holder(tile, key)
        within = tile.kv_head * s.k_head + position * s.k_position
        return self.p.let(cast(holder, "int64") * cast(s.k_batch, "int64") + cast(within, "int64"), "key_offset")
