"""Copies an operand that the copy engine or `wgmma` cannot read into rows along k, padded to 16 bytes.

That is NCHW data and OIHW weights, rows of an odd length, and int8 or float32 rows that run across k. The copy goes to
the workspace or, for constant weights, into what `prepare` packs.
"""

import contextlib
import math
from typing import Any, NamedTuple

from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.cuda.lib.launch import Position, launch
from tuner.kernels.family import round_up
from tuner.kernels.program import Array, Program, cast, every
from tuner.ops.gated_matmul import weight_names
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
    joined: bool = False
    """Both operands are copied by one launch."""


class Reading(NamedTuple):
    """How the main kernel gets one operand."""

    k_major: bool
    repack: Repack | None = None
    nbytes: int = 0
    sizes: tuple[tuple[str, int], ...] = ()


def choose_readings(workload: Product) -> tuple[Reading, Reading]:
    """How the kernel gets `a` and `b`. matmul and conv2d keep two launches, as in their recorded timings."""
    a, b = _choose_reading(workload, 0), _choose_reading(workload, 1)
    if a.repack and b.repack and not b.repack.prepared and workload.op not in ("matmul", "conv2d"):
        return a._replace(repack=a.repack._replace(joined=True)), b._replace(repack=b.repack._replace(joined=True))
    return a, b


def _choose_reading(workload: Product, side: int) -> Reading:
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


def readable(p: Program, repacks: tuple[Repack | None, Repack | None], gate: str | None, s: Any) -> list[Array]:
    """`a` and the weights for the main kernel, after writing the kernels that repack those that need it."""
    if not (repacks[0] and repacks[1] and repacks[0].joined):
        return [_alone(p, "a", repacks[0], s), *(_alone(p, name, repacks[1], s) for name in weight_names(gate))]
    a, b = _Copy(p, "a", repacks[0], s), _Copy(p, "b", repacks[1], s)
    with launch(p, b.blocks + a.blocks, _THREADS, max(a.shared_bytes, b.shared_bytes)) as at:
        with p.when(at.block < b.blocks):
            b.write(at)
        with p.otherwise():
            a.write(at._replace(block=at.block - b.blocks))
    return [a.target, b.target]


def _alone(p: Program, name: str, repack: Repack | None, s: Any) -> Array:
    if repack is None:
        return p.tensor(name)
    with p.preparing() if repack.prepared else contextlib.nullcontext():
        copy = _Copy(p, name, repack, s)
        with launch(p, copy.blocks, _THREADS, copy.shared_bytes) as at:
            copy.write(at)
    return p.tensor("packed", copy.target.dtype) if repack.prepared else copy.target


class _Copy:
    """The copy of one operand. Create it outside the launch."""

    def __init__(self, p: Program, name: str, repack: Repack, s: Any) -> None:
        self._p, self._s, self._transposes, self._rows = p, s, repack.transposes, getattr(s, f"{name}_rows")
        place = ("packed", 0) if repack.prepared else ("workspace", getattr(s, f"{name}_offset"))
        self._source = p.tensor(name)
        self.target = p.tensor(place[0], self._source.dtype, place[1])
        self._by_across, self._by_down = (
            Divisor(p, (side + _SIDE - 1) // _SIDE) for side in (s.padded_depth, self._rows)
        )
        self.blocks = getattr(s, f"{name}_matrices") * self._by_across.size * self._by_down.size
        self.shared_bytes = _SIDE * _PITCH * repack.transposes

    def write(self, at: Position) -> None:
        """A block takes a square. To transpose, it reads along the rows and turns the square round in shared memory."""
        p, s, source, rows, transposes = self._p, self._s, self._source, self._rows, self._transposes
        rest, across = self._by_across.divmod(at.block)
        matrix, down = self._by_down.divmod(rest)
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
                self.target[(matrix * rows + row) * s.padded_depth + k] = held[turn]
