"""Runs of neighbouring elements, kept in registers as they are stored until they are needed."""

import copy
import math
from collections.abc import Sequence

from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.epilogue import Epilogue
from tuner.kernels.program import Array, Expr, Program, cast
from tuner.kernels.tir import tirx
from warmtune._runtime.dtypes import size_in_bytes


def widest_vector(extent: int, dtype: str) -> int:
    """The most elements that one aligned access can take from rows of this length: one, or whole words."""
    count = math.gcd(extent, 16 // size_in_bytes(dtype))
    return count if count * size_in_bytes(dtype) >= 4 else 1


def words_in(vector: int, dtype: str) -> int:
    return max(1, vector * size_in_bytes(dtype) // 4)


class Pointer:
    """An element's address. A constant added to it costs nothing, unlike one added to a 32-bit index."""

    def __init__(self, p: Program, tensor: Array, index: Expr) -> None:
        self._item_bytes = tensor.buffer.dtype.bits // 8
        self._bytes = p.let(tirx.reinterpret("int64", tensor.address(index)), "pointer")

    @property
    def address(self) -> Expr:
        return tirx.reinterpret("handle", self._bytes)

    def __add__(self, elements: Expr) -> "Pointer":
        moved = copy.copy(self)
        moved._bytes = self._bytes + cast(elements, "int64") * self._item_bytes
        return moved


class Vectors:
    """`slots` runs of `vector` elements, all zero at first. Loading is apart from widening, so loads can overlap."""

    def __init__(self, p: Program, dtype: str, vector: int, slots: int, name: str) -> None:
        self._p, self._dtype, self.vector, self.slots = p, dtype, vector, slots
        self._words = words_in(vector, dtype)
        self._bits = p.filled("uint32", slots * self._words, name)

    def load(self, slot: Expr, source: Pointer, when: Expr = True, *, once: bool = False) -> None:
        """Load one slot, or leave it as it is where `when` is false. `once` keeps the data out of L1."""
        bits = min(32, 8 * self.vector * size_in_bytes(self._dtype))
        width = f"v{self._words}.b32" if self._words > 1 else f"u{bits}"
        registers = self._bits.run(slot * self._words, self._words)
        name = f"ld.global{'.L1::no_allocate' if once else ''}.{width}"
        ptx.predicated(self._p, name, *registers, source.address, when=when, loads=True)

    def load_shared(self, slot: Expr, address: Expr) -> None:
        ptx.load_shared(self._p, self._bits.run(slot * self._words, self._words), address)

    def widened(self) -> Array:
        """Every element, slot after slot, as float32 or int32."""
        p, dtype = self._p, self._dtype
        values = p.array(ptx.sum_dtype(dtype), self.slots * self.vector, "values")
        in_word = self.vector // self._words
        with p.unrolled(self.slots * self._words) as at:
            word = self._bits[at]
            if size_in_bytes(dtype) == 4:
                values[at] = tirx.reinterpret(dtype, word)
            elif dtype == "int8":
                with p.unrolled(in_word) as byte:
                    values[at * in_word + byte] = cast(cast(word >> ptx.u32(8 * byte), "int8"), "int32")
            elif in_word == 1:
                values[at] = ptx.widen(p, cast(word, "uint16"), dtype)
            else:
                values[2 * at], values[2 * at + 1] = ptx.unpack_pair(p, word, dtype)
        return values


def _fetch_addend(
    p: Program, epilogue: Epilogue, name: str, index: Expr, offset: Expr, count: int, when: Expr
) -> Vectors:
    vector = widest_vector(count, epilogue.dtype)
    addend = Vectors(p, epilogue.dtype, vector, count // vector, name)
    source = Pointer(p, epilogue.tensors[name], index) + offset
    with p.unrolled(count // vector) as slot:
        addend.load(slot, source + slot * vector, when)
    return addend


def fetch_bias(p: Program, epilogue: Epilogue, channel: Expr, count: int = 1, when: Expr = True) -> Vectors | None:
    """Start loading the bias for `store_run`: one for each element of a run, or one for them all. Call it early."""
    return _fetch_addend(p, epilogue, "bias", channel, 0, count, when) if "bias" in epilogue.steps else None


def store_run(
    p: Program, epilogue: Epilogue, sums: Sequence[Expr], index: Expr, offset: Expr, bias: Vectors | None, when: Expr
) -> None:
    """Finish neighbouring sums and store them at `index + offset`, with no branch. A constant offset is free."""
    count, dtype = len(sums), epilogue.dtype
    addends = {"bias": bias} if bias else {}
    if "residual" in epilogue.steps:
        addends["residual"] = _fetch_addend(p, epilogue, "residual", index, offset, count, when)
    widened = {name: (vectors.widened(), vectors.vector * vectors.slots) for name, vectors in addends.items()}
    values = p.array(ptx.sum_dtype(dtype), count, "finished")
    for at, value in enumerate(sums):
        values[at] = value
    with p.unrolled(count) as at:
        values[at] = epilogue.apply(values[at], {name: array[at % size] for name, (array, size) in widened.items()})
    target = Pointer(p, epilogue.tensors["out"], index) + offset
    if size_in_bytes(dtype) == 2 and count == 1:
        ptx.predicated(p, "st.global.b16", target.address, ptx.narrow(p, values[0], dtype), when=when)
        return
    words, vector = values, widest_vector(count, dtype)
    if size_in_bytes(dtype) == 2:
        words = p.array("uint32", count // 2, "words")
        with p.unrolled(count // 2) as at:
            ptx.pack_pair(p, words[at], values[2 * at], values[2 * at + 1], dtype)
    step = words_in(vector, dtype)
    with p.unrolled(count // vector) as at:
        name = f"st.global.v{step}.b32" if step > 1 else "st.global.b32"
        ptx.predicated(p, name, (target + at * vector).address, *words.run(at * step, step), when=when)
