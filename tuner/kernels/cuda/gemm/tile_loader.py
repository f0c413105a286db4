"""Brings tiles of an operand into shared memory: asynchronously where alignment allows, else through registers."""

from typing import NamedTuple

from tuner.kernels.cuda.gemm.operands import Addresses, Operand
from tuner.kernels.cuda.lib import ptx
from tuner.kernels.family import ceil_div
from tuner.kernels.program import Expr, Program, cast, every, minimum
from warmtune._runtime.dtypes import size_in_bytes


class Tile(NamedTuple):
    """An operand's tile in shared memory. Its lines are padded by 16 bytes, which spreads them over the banks."""

    operand: Operand
    rows: int
    depth: int
    item_bytes: int
    k_major: bool
    asynchronous: bool

    @classmethod
    def of(cls, operand: Operand, rows: int, depth: int, dtype: str, item_bytes: int, k_major: bool, sm: int) -> "Tile":
        """Describe an operand's tile.

        Elements are widened to `item_bytes`, and transposed if `k_major` is not the operand's own order.
        """
        widened = item_bytes != size_in_bytes(dtype)
        if widened or k_major != operand.k_major or operand.vector * item_bytes < 4:
            operand = operand._replace(vector=1)
        copied = not (widened or operand.encoding) and operand.vector * item_bytes >= 4
        return cls(operand, rows, depth, item_bytes, k_major, sm >= 80 and copied)

    @property
    def pitch(self) -> int:
        return (self.depth if self.k_major else self.rows) * self.item_bytes + 16

    @property
    def nbytes(self) -> int:
        return self.pitch * (self.rows if self.k_major else self.depth)

    @property
    def vector(self) -> int:
        return self.operand.vector if self.asynchronous else 1

    @property
    def across(self) -> int:
        """How many loads cover one line of global memory."""
        return (self.depth if self.operand.k_major else self.rows) // self.vector

    def loads(self, threads: int) -> int:
        """How many loads one thread makes."""
        return ceil_div(self.rows * self.depth // self.vector, threads)

    def offset(self, row: Expr, k: Expr) -> Expr:
        return row * self.pitch + k * self.item_bytes if self.k_major else k * self.pitch + row * self.item_bytes


class TileLoader:
    """Loads one operand's tiles. A thread keeps its place along a line, and takes lines at a fixed interval."""

    def __init__(self, p: Program, tile: Tile, addresses: Addresses, dtype: str, thread: Expr, threads: int) -> None:
        self._p, self._tile, self._addresses, self._dtype = p, tile, addresses, dtype
        self._line, place = p.divmod(thread, tile.across)
        self._place = place * tile.vector
        self._stride, self._count = threads // tile.across, tile.loads(threads)
        lines = tile.rows if tile.operand.k_major else tile.depth
        self._active = self._line < lines if self._stride > lines else True
        self._width = addresses.width
        self._rows = p.array("int32", self._count * self._width, "row_parts")
        self._held = p.array(addresses.held_dtype, self._count, "held")

    def _position(self, turn: Expr) -> tuple[Expr, Expr]:
        line = self._line + turn * self._stride
        return (line, self._place) if self._tile.operand.k_major else (self._place, line)

    def aim(self, batch: Expr, first_row: Expr, rows: Expr) -> None:
        """Point the loader at a tile.

        Rows past the end repeat the last ones: their sums are never stored, and so no load needs a test for them.
        """
        p, k_major = self._p, self._tile.operand.k_major
        with p.unrolled(self._count if k_major else 1) as turn:
            row = minimum(first_row + self._position(turn)[0], rows - (1 if k_major else self._tile.vector))
            for index, value in enumerate(self._addresses.of_row(batch, p.let(row, "row"))):
                self._rows[turn * self._width + index] = value

    def start(self, shared: Expr, first_k: Expr, end_k: Expr, part: int = 0, parts: int = 1) -> None:
        """Start one part of a tile's loads."""
        p, tile, tensor = self._p, self._tile, self._addresses.tensor
        parts = parts if tile.asynchronous else 1
        first, end = (min(ceil_div(self._count * at, parts), self._count) for at in (part, part + 1))
        if first == end:
            return
        with p.when(self._active), p.unrolled(end - first) as turn:
            turn += first
            row, k = self._position(turn)
            at_k = p.let(first_k + k, "k")
            row_part = self._rows.run((turn if tile.operand.k_major else 0) * self._width, self._width)
            index, inside = self._addresses.element(row_part, list(self._addresses.of_k(at_k)))
            exists = every(at_k < end_k, inside)
            if tile.asynchronous:
                ptx.copy_async(
                    p, shared + tile.offset(row, k), tensor.address(index), tile.vector * tile.item_bytes, exists
                )
            else:
                self._held[turn] = 0
                with p.when(exists):
                    self._held[turn] = self._addresses.read(index)

    def land(self, shared: Expr) -> None:
        """Write what `start` loaded into registers. Work between the two hides the loads' latency."""
        p, tile = self._p, self._tile
        if tile.asynchronous:
            return
        with p.when(self._active), p.unrolled(self._count) as turn:
            address, value = shared + tile.offset(*self._position(turn)), self._held[turn]
            if tile.item_bytes == 1:
                ptx.ptx(p, "st.shared.b8", ptx.u32(address), cast(value, "uint8"))
            else:
                ptx.store_shared(p, address, [ptx.widen(p, value, self._dtype) if tile.item_bytes == 4 else value])
