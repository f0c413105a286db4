"""Copies an operand that the copy engine or `wgmma` cannot read into rows along k, padded to 16 bytes.

That is NCHW data and OIHW weights, rows of an odd length, and int8 or float32 rows that run across k. The copy goes to
the workspace or, for constant weights, into what `prepare` packs.
"""

import contextlib
import math
from typing import Any, NamedTuple

from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.cuda.lib.launch import launch
from tuner.kernels.family import round_up
from tuner.kernels.program import Array, Expr, Program, cast, every
from tuner.ops.lib.convolution import Convolution
from tuner.ops.lib.product import Product
from tuner.ops.lib.transposed import TransposedConvolution
from tuner.ops.matmul import Matmul
from warmtune._runtime.dtypes import size_in_bytes

_SIDE = 64
_PITCH = 4 * (_SIDE + 1)
_THREADS = 256
_LINES = _THREADS // _SIDE
_TURNS = _SIDE // _LINES


class Repack(NamedTuple):
    transposes: bool
    prepared: bool
    taps_outermost: bool
    """The rows of the copy are in the order of tap and then output channel, as in transposed channels-last weights."""


class Reading(NamedTuple):
    """How the main kernel gets one operand."""

    k_major: bool
    repack: Repack | None = None
    nbytes: int = 0
    sizes: tuple[tuple[str, int], ...] = ()


def choose_reading(workload: Product, side: int) -> Reading:
    name, shape, item = "ab"[side], workload.shapes[side], size_in_bytes(workload.dtype)
    if isinstance(workload, Matmul):
        k_major = workload.transpose_b if side else not workload.transpose_a
        matrices, rows, depth = workload.batch, workload.n if side else workload.m, workload.k
        run = rows
    elif isinstance(workload, TransposedConvolution) and side:
        matrices, rows, depth = workload.groups, math.prod(shape[1:]), shape[0] // workload.groups
        k_major, run = False, shape[-1] if workload.channels_last else 1
    else:
        assert isinstance(workload, Convolution)
        matrices, depth = shape[0], workload.in_channels // workload.groups
        rows = math.prod(shape[1:]) // depth
        k_major, run = workload.channels_last or rows == 1, 1
    if depth * item % 16 == 0 if k_major else item == 2 and run % 8 == 0:
        return Reading(k_major)
    if k_major:
        matrices, rows = 1, matrices * rows
    padded = round_up(depth, 16 // item)
    sizes = ((f"{name}_matrices", matrices), (f"{name}_rows", rows), ("padded_depth", padded))
    taps_outermost = side == 1 and isinstance(workload, TransposedConvolution) and workload.channels_last
    repack = Repack(not k_major, side == 1 and workload.constant_weights, taps_outermost)
    return Reading(True, repack, round_up(matrices * rows * padded * item, 256), sizes)


def readable(p: Program, name: str, repack: Repack | None, s: Any) -> Array:
    """The operand for the main kernel, after writing the kernel that repacks it, if it needs one."""
    if repack is None:
        return p.tensor(name)
    place = ("packed", 0) if repack.prepared else ("workspace", getattr(s, f"{name}_offset"))
    with p.preparing() if repack.prepared else contextlib.nullcontext():
        source = p.tensor(name)
        target = p.tensor(place[0], source.dtype, place[1])
        _copy(p, source, target, (getattr(s, f"{name}_matrices"), getattr(s, f"{name}_rows")), repack.transposes, s)
    return p.tensor("packed", source.dtype) if repack.prepared else target


def _copy(p: Program, source: Array, target: Array, shape: tuple[Expr, Expr], transposes: bool, s: Any) -> None:
    """Write the kernel that repacks an operand, a square to a block.

    To transpose, a block reads along the rows and turns the square round in shared memory.
    """
    matrices, rows = shape
    by_across, by_down = (Divisor(p, (extent + _SIDE - 1) // _SIDE) for extent in (s.padded_depth, rows))
    with launch(p, matrices * by_across.size * by_down.size, _THREADS, _SIDE * _PITCH * transposes) as at:
        rest, across = by_across.divmod(at.block)
        matrix, down = by_down.divmod(rest)
        line, place = p.divmod(at.thread, _SIDE)
        held = p.filled(source.dtype, _TURNS, "held")
        with p.unrolled(_TURNS) as turn:
            row, k = (place, line + turn * _LINES) if transposes else (line + turn * _LINES, place)
            row, k = down * _SIDE + row, across * _SIDE + k
            with p.when(every(row < rows, k < s.depth)):
                held[turn] = source[(matrix * s.depth + k) * rows + row if transposes else row * s.depth + k]
        if transposes:
            word = p.array("float32" if source.dtype == "float32" else "int32", 1, "word")
            with p.unrolled(_TURNS) as turn:
                ptx.store_shared(
                    p, at.shared + place * _PITCH + 4 * (line + turn * _LINES), [cast(held[turn], word.dtype)]
                )
            ptx.sync_block(p)
            with p.unrolled(_TURNS) as turn:
                ptx.load_shared(p, [word[0]], at.shared + (line + turn * _LINES) * _PITCH + 4 * place)
                held[turn] = cast(word[0], source.dtype)
        with p.unrolled(_TURNS) as turn:
            row, k = down * _SIDE + line + turn * _LINES, across * _SIDE + place
            with p.when(every(row < rows, k < s.padded_depth)):
                target[(matrix * rows + row) * s.padded_depth + k] = held[turn]
