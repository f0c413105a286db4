"""Division by a size, as quick in a generic build as in an exact one, and the order in which blocks take tiles."""

from tuner.kernels.cuda.lib.ptx import u32
from tuner.kernels.program import Expr, Program, cast, const, minimum, unsigned
from tuner.kernels.tir import tirx


class Divisor:
    """Divides by one size.

    Create it outside the launch, so that for a size that is an argument the host works out a reciprocal.
    """

    def __init__(self, p: Program, size: Expr) -> None:
        self._p, self.size = p, p.let(size, "divisor")
        if not isinstance(size, int):
            one, wide = const(1, "uint64"), cast(self.size, "uint64")
            self._shift = p.let(31 - cast(tirx.clz(u32(self.size) * u32(2) - u32(1)), "int32"), "shift")
            scaled = ((one << cast(self._shift, "uint64")) - wide) << const(32, "uint64")
            self._reciprocal = p.let(u32(tirx.truncdiv(scaled, wide) + one), "reciprocal")

    def divmod(self, value: Expr, name: str = "t") -> tuple[Expr, Expr]:
        """Quotient and remainder of a value that is not negative."""
        p = self._p
        if isinstance(self.size, int):
            return p.divmod(value, self.size, name)
        value = p.let(value)
        high = u32(cast(unsigned(value), "uint64") * cast(self._reciprocal, "uint64") >> const(32, "uint64"))
        quotient = p.let(cast((high + unsigned(value)) >> u32(self._shift), "int32"), name)
        return quotient, p.let(value - quotient * self.size, name)


class Raster:
    """Numbers tiles down bands of `band` rows, so that the blocks running together share operands in L2."""

    def __init__(self, p: Program, rows: Expr, columns: Expr, band: Expr) -> None:
        self._p, self._rows, self._band = p, rows, band
        self._per_matrix = Divisor(p, rows * columns)
        self._per_band = Divisor(p, band * columns)

    def locate(self, tile: Expr) -> tuple[Expr, Expr, Expr]:
        """The tile's matrix, row and column."""
        p = self._p
        matrix, tile = self._per_matrix.divmod(tile, "matrix")
        band, tile = self._per_band.divmod(tile, "band")
        even = isinstance(self._rows, int) and self._rows % self._band == 0
        column, row = p.divmod(tile, self._band if even else minimum(self._band, self._rows - band * self._band))
        return matrix, p.let(band * self._band + row, "tile_row"), column
