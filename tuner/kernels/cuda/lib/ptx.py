"""The PTX instructions that every family uses, through TVM's instruction table.

Registers are elements of local arrays. Shared memory is addressed in bytes, as int32.
"""

import functools
from collections.abc import Sequence
from typing import Any

from tuner.kernels.program import Array, Expr, Program, cast, const, dtype_of, select
from tuner.kernels.tir import LazyModule, tirx

PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "tf32", "int8": "s8", "float8_e4m3fn": "e4m3"}
"""How tensor-core instructions name each input type."""


@functools.cache
def _instructions() -> Any:
    return LazyModule("tvm.backend.cuda.ptx").PTXNamespace()


def ptx(p: Program, instruction: str, *operands: Expr, when: Expr = True) -> None:
    """One instruction, destinations first. Where `when` is false, it does nothing."""
    if when is True:
        p.do(_instructions()[instruction](*operands))
    elif when is not False:
        with p.when(when):
            p.do(_instructions()[instruction](*operands))


def mma_peak_share(sm: int) -> float:
    """From sm_90 on, `mma.sync` reaches only a part of the tensor cores' peak."""
    return 0.62 if sm >= 90 else 1.0


def fragment_dtype(dtype: str) -> str:
    """The type of the registers in which tensor cores keep sums. TVM's table takes integer ones only as bits."""
    return "uint32" if dtype == "int8" else "float32"


def sum_dtype(dtype: str) -> str:
    return "int32" if dtype in ("int8", "int32") else "float32"


def predicated(p: Program, instruction: str, *operands: Expr, when: Expr, loads: bool = False) -> None:
    """Like `ptx`, with no branch: the compiler would move the arithmetic for the operands into each one."""
    if isinstance(when, bool):
        ptx(p, instruction, *operands, when=when)
    else:
        p.do(_instructions()[instruction](*operands, pred=tirx.convert(when), preserve_dst=loads))


def u32(value: Expr) -> Expr:
    return cast(value, "uint32")


def _width(registers: Sequence[Expr]) -> str:
    bits = 16 if dtype_of(registers[0]) == "uint16" else 32
    return f"v{len(registers)}.b{bits}" if len(registers) > 1 else f"b{bits}"


def load_global(p: Program, registers: Sequence[Expr], address: Expr, when: Expr = True, *, once: bool = False) -> None:
    """Fill 1, 2 or 4 registers from an address aligned to their total size. `once` keeps the data out of L1."""
    ptx(p, f"ld.global{'.L1::no_allocate' if once else ''}.{_width(registers)}", *registers, address, when=when)


def store_global(p: Program, address: Expr, values: Sequence[Expr], when: Expr = True) -> None:
    ptx(p, f"st.global.{_width(values)}", address, *values, when=when)


def load_shared(p: Program, registers: Sequence[Expr], address: Expr, when: Expr = True) -> None:
    ptx(p, f"ld.shared.{_width(registers)}", *registers, u32(address), when=when)


def store_shared(p: Program, address: Expr, values: Sequence[Expr], when: Expr = True) -> None:
    ptx(p, f"st.shared.{_width(values)}", u32(address), *values, when=when)


def copy_async(p: Program, shared: Expr, source: Expr, nbytes: int, when: Expr = True) -> None:
    """Start copying 4, 8 or 16 bytes to shared memory. Where `when` is false, it writes zeros and reads nothing."""
    size = () if when is True else (u32(cast(when, "int32") * nbytes),)
    ptx(p, f"cp.async.{'cg' if nbytes == 16 else 'ca'}.shared.global", u32(shared), source, nbytes, *size)


def commit_copies(p: Program) -> None:
    ptx(p, "cp.async.commit_group")


def await_copies(p: Program, pending: int) -> None:
    """Wait until all but this thread's latest `pending` groups of copies have landed."""
    ptx(p, "cp.async.wait_group", pending)


def sync_block(p: Program) -> None:
    ptx(p, "bar.sync", u32(0))


def sync_warp(p: Program) -> None:
    ptx(p, "bar.warp.sync", u32(0xFFFFFFFF))


def shuffle(p: Program, value: Expr, lane: Expr, mode: str = "bfly") -> Expr:
    """Another lane's value: `bfly` takes that of this lane XOR `lane`, and `idx` that of `lane`."""
    result = p.array(dtype_of(value), 1, "shuffled")
    ptx(p, f"shfl_sync.{mode}.b32", result[0], value, u32(lane), u32(31), u32(0xFFFFFFFF))
    return result[0]


def load_matrices(p: Program, registers: Sequence[Expr], address: Expr, *, transpose: bool = False) -> None:
    """Load an 8×8 matrix of 16-bit elements into each register. Lanes 8i to 8i+7 give the rows of matrix i."""
    shape = f"m8n8.x{len(registers)}{'.trans' if transpose else ''}"
    ptx(p, f"ldmatrix.sync.aligned.{shape}.shared.b16", *registers, u32(address))


def mma(p: Program, dtype: str, sums: Sequence[Expr], a: Sequence[Expr], b: Sequence[Expr]) -> None:
    """Add the product of a 16-row and an 8-column fragment, each 32 bytes deep, to four sums."""
    depth, total = {"float32": (8, "f32"), "int8": (32, "s32")}.get(dtype, (16, "f32"))
    name = PTX_TYPES[dtype]
    ptx(p, f"mma.sync.aligned.m16n8k{depth}.row.col.{total}.{name}.{name}.{total}", *sums, *a, *b, *sums)


def approximate(p: Program, function: str, value: Expr) -> Expr:
    """`ex2`, `rcp` or `rsqrt` on the special-function unit, within two units in the last place."""
    result = p.array("float32", 1, function)
    ptx(p, f"{function}.approx.ftz.f32", result[0], const(value, "float32"))
    return result[0]


def float_from_bits(p: Program, bits: Expr) -> Expr:
    """The float32 with these bits. TVM's cast takes an address, so a constant has to be given a name first."""
    return p.let(tirx.reinterpret("float32", p.let(bits, "bits")), "value")


def widen(p: Program, bits: Expr, dtype: str) -> Expr:
    """An element as stored (a half type's bits are in uint16), as float32 or int32."""
    if dtype == "bfloat16":
        return tirx.reinterpret("float32", u32(bits) << 16)
    if dtype != "float16":
        return cast(bits, "int32") if dtype == "int8" else bits
    result = p.array("float32", 1, "wide")
    ptx(p, "cvt.f32.f16", result[0], bits)
    return result[0]


def narrow(p: Program, value: Expr, dtype: str) -> Expr:
    """A float32 or int32 value, rounded to an element as stored."""
    if dtype in ("float32", "int32"):
        return value
    if dtype == "bfloat16" and p.sm < 80:  # no instruction does it: round the bits to nearest, ties to even
        bits = p.let(tirx.reinterpret("uint32", value), "bits")
        rounded = (bits + u32(0x7FFF) + (bits >> 16 & u32(1))) >> 16
        return cast(select(bits & u32(0x7FFFFFFF) > u32(0x7F800000), 0x7FFF, rounded), "uint16")
    result = p.array("uint16", 1, "narrow")
    ptx(p, f"cvt.rn.{PTX_TYPES[dtype]}.f32", result[0], value)
    return result[0]


def unpack_pair(p: Program, word: Expr, dtype: str) -> tuple[Expr, Expr]:
    """The two half-type elements of a 32-bit word, as float32."""
    if dtype == "bfloat16":
        return tirx.reinterpret("float32", word << 16), tirx.reinterpret("float32", word & u32(0xFFFF0000))
    return widen(p, cast(word, "uint16"), dtype), widen(p, cast(word >> 16, "uint16"), dtype)


def pack_pair(p: Program, word: Expr, low: Expr, high: Expr, dtype: str) -> None:
    """Round two float32 values into the halves of a 32-bit register."""
    if p.sm >= 80:
        ptx(p, f"cvt.rn.{PTX_TYPES[dtype]}x2.f32", word, high, low)
    else:
        ptx(p, "mov.b32", word, u32(narrow(p, low, dtype)) | u32(narrow(p, high, dtype)) << 16)


def load_values(p: Program, tensor: Array, index: Expr, count: int, dtype: str, when: Expr = True) -> Array:
    """`count` neighbouring elements as float32 or int32, or zeros where `when` is false.

    `count` is a power of two that divides `index`.
    """
    values = p.array(sum_dtype(dtype), count, "values")
    half = dtype in ("float16", "bfloat16")
    if count == 1 or dtype == "int8":
        bits = p.filled(tensor.dtype, count, "bits")
        with p.unrolled(count) as at:
            with p.when(when):
                bits[at] = tensor[index + at]
            values[at] = widen(p, bits[at], dtype)
        return values
    word_count = count // 2 if half else count
    words, step = p.filled("uint32" if half else values.dtype, word_count, "words"), min(word_count, 4)
    with p.when(when), p.unrolled(word_count // step) as at:
        load_global(p, words.run(at * step, step), tensor.address(index + at * step * (count // word_count)))
    if not half:
        return words
    with p.unrolled(word_count) as at:
        values[2 * at], values[2 * at + 1] = unpack_pair(p, words[at], dtype)
    return values


def store_values(p: Program, tensor: Array, index: Expr, values: Array, count: int, dtype: str) -> None:
    """Round the first `count` values and store them, under the same conditions as `load_values`."""
    if count == 1:
        tensor[index] = narrow(p, values[0], dtype)
        return
    words, word_count = values, count
    if dtype in ("float16", "bfloat16"):
        words, word_count = p.array("uint32", count // 2, "words"), count // 2
        with p.unrolled(word_count) as at:
            pack_pair(p, words[at], values[2 * at], values[2 * at + 1], dtype)
    step = min(word_count, 4)
    with p.unrolled(word_count // step) as at:
        store_global(p, tensor.address(index + at * step * (count // word_count)), words.run(at * step, step))
