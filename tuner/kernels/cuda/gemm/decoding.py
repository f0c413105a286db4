"""Reads a quantised operand one element at a time, for the `simt` and `mma` families. It suits any sizes."""

from typing import Any

from tuner.kernels.cuda.gemm.operands import Addresses, Operand
from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.encodings import Encoding
from tuner.kernels.program import Expr, Program, cast, select


class DecodedAddresses(Addresses):
    """A row's part and a term's part each have an offset among the elements, and one among the scales."""

    def __init__(self, p: Program, operand: Operand, s: Any, encoding: Encoding, dtype: str) -> None:
        """`dtype` is the type in which the elements are multiplied."""
        super().__init__(p, operand, s, operand.tensor)
        self._encoding, self._dtype = encoding, dtype
        self.width, self.held_dtype = 2, "float32" if dtype == "float32" else "uint16"
        self._inputs = {name: p.tensor(name) for name in (encoding.scale, encoding.zero) if isinstance(name, str)}
        rows, self._pitch, terms = (getattr(s, f"{operand.tensor}_scale_{x}") for x in ("rows", "pitch", "terms"))
        self._by_rows, self._by_terms = Divisor(p, rows), Divisor(p, terms)

    def of_row(self, batch: Expr, row: Expr) -> tuple[Expr, ...]:
        length = self._s.k // 2 if self._encoding.stored == "int4" else self._s.k
        return row * length, self._by_rows.divmod(row)[0] * self._pitch

    def of_k(self, k: Expr) -> tuple[Expr, ...]:
        return k, self._by_terms.divmod(k)[0]

    def element(self, row_part: list[Expr], k_part: list[Expr]) -> tuple[Expr, Expr]:
        """What stands in the place of the index is all that `read` needs."""
        return (row_part[0], k_part[0], row_part[1] + k_part[1]), True

    def read(self, index: Expr) -> Expr:
        p, encoding, (start, k, group) = self._p, self._encoding, index

        def of_group(name: str) -> Expr:
            return ptx.widen(p, self._inputs[name][group], encoding.scale_dtype)

        if encoding.stored == "int4":
            value = cast(cast(self.tensor[start + k // 2], "int32") >> k % 2 * 4 & 15, "float32")
        elif encoding.stored == "int8":
            value = cast(self.tensor[start + k], "float32")
        else:
            value = _widen_fp8(p, self.tensor[start + k])
        if encoding.zero:
            value -= of_group(encoding.zero) if isinstance(encoding.zero, str) else float(encoding.zero)
        return ptx.narrow(p, value * of_group(encoding.scale) if encoding.scale else value, self._dtype)


def _widen_fp8(p: Program, byte: Expr) -> Expr:
    """Moved into a float16, the bits give a value that is 256 times too small. No GPU before sm_89 converts them."""
    bits = p.let(cast(byte, "int32"), "bits")
    half = select(bits & 0x7F == 0x7F, 0x7FFF, (bits & 0x80) << 8 | (bits & 0x7F) << 7)
    return ptx.widen(p, cast(half, "uint16"), "float16") * 256.0
