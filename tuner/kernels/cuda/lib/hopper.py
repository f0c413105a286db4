"""Hopper's own instructions: barriers in shared memory, clusters, the tensor copy engine (TMA) and `wgmma`."""

import math
from collections.abc import Sequence

from tuner.kernels.cuda.lib.ptx import PTX_TYPES, ptx, u32
from tuner.kernels.program import Array, Expr, Program, cast, const
from tuner.kernels.tir import tirx, tvm
from warmtune._runtime.dtypes import FP8

_MAP_SWIZZLES = {32: 1, 64: 2, 128: 3}
_DESCRIPTOR_SWIZZLES = {128: 1, 64: 2, 32: 3}
_PROMOTE_128_BYTES = 2
_ROUND_TO_TF32 = 11


def elect(p: Program) -> Expr:
    """A condition that is true in one lane.

    Unlike a test of the lane number, it lets the compiler keep operands in uniform registers.
    """
    result = p.array("uint32", 2, "elected")
    ptx(p, "elect_sync", result[0], result[1], u32(0xFFFFFFFF))
    return result[1] != u32(0)


def set_registers(p: Program, direction: str, count: int) -> None:
    ptx(p, f"setmaxnreg.{direction}.sync.aligned.u32", count)


def sync_threads(p: Program, barrier: Expr, count: int, action: str = "sync") -> None:
    """Meet `count` threads at a numbered barrier; with `arrive`, be counted without waiting."""
    ptx(p, f"bar.{action}", u32(barrier), u32(count))


def arrive_cluster(p: Program, *, publish: bool = True) -> None:
    """Arrive at the cluster's barrier.

    With `publish`, this thread's writes are visible to every thread that then waits.
    """
    ptx(p, "barrier.cluster.arrive" + ("" if publish else ".relaxed"))


def await_cluster(p: Program) -> None:
    ptx(p, "barrier.cluster.wait")


def in_block(p: Program, address: Expr, rank: Expr) -> Expr:
    """The same shared address in another block of the cluster."""
    remote = p.array("uint32", 1, "remote")
    ptx(p, "mapa.shared::cluster.u32", remote[0], u32(address), u32(rank))
    return remote[0]


def load_remote(p: Program, registers: Sequence[Expr], address: Expr, rank: Expr) -> None:
    width = f"v{len(registers)}." if len(registers) > 1 else ""
    ptx(p, f"ld.shared::cluster.{width}b32", *registers, in_block(p, address, rank))


def init_barrier(p: Program, barrier: Expr, arrivals: Expr) -> None:
    ptx(p, "mbarrier.init.shared.b64", u32(barrier), u32(arrivals))


def publish_barriers(p: Program) -> None:
    ptx(p, "fence.mbarrier_init.release.cluster")


def arrive(p: Program, barrier: Expr, rank: Expr | None = None) -> None:
    if rank is None:
        ptx(p, "mbarrier.arrive.shared.b64", u32(barrier))
    else:
        ptx(p, "mbarrier.arrive.shared::cluster.b64", in_block(p, barrier, rank))


def expect_bytes(p: Program, barrier: Expr, nbytes: Expr) -> None:
    """Arrive, and hold the phase open until copies have delivered this much."""
    ptx(p, "mbarrier.arrive.expect_tx.shared.b64", u32(barrier), u32(nbytes))


def await_barrier(p: Program, barrier: Expr, parity: Expr) -> None:
    passed = p.filled("uint32", 1, "passed")
    with p.while_(passed[0] == u32(0)):
        ptx(p, "mbarrier.try_wait.parity.shared.b64", passed[0], u32(barrier), u32(parity))


class TensorMap:
    """Describes a tensor to the copy engine, innermost axis first. Create it outside the launch.

    A box lands in shared memory as rows of `box[0]` elements (32, 64 or 128 bytes), swizzled. What lies outside the
    tensor is read as zero and not written. `steps` above 1 skip elements of the box. `strides` are those of the
    outer axes, in elements, where the tensor is not dense.
    """

    def __init__(
        self,
        p: Program,
        tensor: Array,
        shape: Sequence[Expr],
        box: Sequence[Expr],
        steps: Sequence[Expr] | None = None,
        *,
        strides: Sequence[Expr] | None = None,
        tf32: bool = False,
    ) -> None:
        self._p, self._rank = p, len(shape)
        item_bytes = tensor.buffer.dtype.bits // 8
        dense = [math.prod(cast(side, "int64") for side in shape[:axis]) for axis in range(1, self._rank)]
        self._map = tirx.Var(f"{tensor.buffer.name}_map", tvm.ir.PointerType(tirx.TensorMapType()))
        p.add(tirx.Bind(self._map, tirx.tvm_stack_alloca("tensormap", 1)))
        p.do(
            tirx.tensormap_encode_tiled(
                self._map,
                tensor.buffer.data,
                *shape,
                *(cast(stride, "int64") * item_bytes for stride in strides or dense),
                *box,
                *(steps or (1,) * self._rank),
                descriptor_dtype=tensor.dtype,
                rank=self._rank,
                swizzle=_MAP_SWIZZLES[box[0] * item_bytes],
                l2_promotion=_PROMOTE_128_BYTES,
                force_cu_dtype=_ROUND_TO_TF32 if tf32 else -1,
            )
        )

    def _at(self, corner: Sequence[Expr]) -> list[Expr]:
        return [tirx.address_of(self._map), *(const(index, "int32") for index in corner)]

    def warm(self) -> None:
        ptx(self._p, "prefetch.tensormap", tirx.address_of(self._map))

    def load(self, shared: Expr, corner: Sequence[Expr], barrier: Expr, blocks: int = 1) -> None:
        """Start a copy into this block, or into the same place in each of the cluster's `blocks`."""
        name = f"cp.async.bulk.tensor.{self._rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        operands = [u32(shared), *self._at(corner), u32(barrier)]
        if blocks == 1:
            ptx(self._p, name, *operands)
        else:
            ptx(self._p, f"{name}.multicast::cluster", *operands, const(2**blocks - 1, "uint16"))

    def prefetch(self, corner: Sequence[Expr]) -> None:
        """Start a box towards L2. L2 is coherent, so this may come before the wait for the previous kernel."""
        ptx(self._p, f"cp.async.bulk.prefetch.tensor.{self._rank}d.L2.global", *self._at(corner))

    def store(self, shared: Expr, corner: Sequence[Expr]) -> None:
        """Start a copy out of shared memory, as a group of its own for `await_stores`."""
        name = f"cp.async.bulk.tensor.{self._rank}d.global.shared::cta.bulk_group"
        ptx(self._p, name, *self._at(corner), u32(shared))
        ptx(self._p, "cp.async.bulk.commit_group")


class Runs:
    """Copies runs of one length from a flat tensor, as a `TensorMap` copies boxes. A corner is one index."""

    def __init__(self, p: Program, tensor: Array, nbytes: int) -> None:
        self._p, self._tensor, self._nbytes = p, tensor, nbytes

    def warm(self) -> None:
        """It has no descriptor to fetch."""

    def load(self, shared: Expr, corner: Sequence[Expr], barrier: Expr, blocks: int = 1) -> None:
        assert blocks == 1
        name = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
        ptx(self._p, name, u32(shared), self._tensor.address(corner[0]), u32(self._nbytes), u32(barrier))

    def prefetch(self, corner: Sequence[Expr]) -> None:
        ptx(self._p, "cp.async.bulk.prefetch.L2.global", self._tensor.address(corner[0]), u32(self._nbytes))


def await_stores(p: Program, pending: int) -> None:
    """Wait until all but this thread's latest `pending` stores have read their shared memory."""
    ptx(p, "cp.async.bulk.wait_group.read", pending)


def publish_to_copy_engine(p: Program) -> None:
    ptx(p, "fence.proxy.async.shared::cta")


def store_matrices(p: Program, address: Expr, words: Sequence[Expr]) -> None:
    """The reverse of `ptx.load_matrices`."""
    ptx(p, f"stmatrix.sync.aligned.m8n8.x{len(words)}.shared.b16", u32(address), *words)


def descriptor(start: Expr, row_bytes: int, panel_bytes: int = 16) -> Expr:
    """Describes swizzled rows of `row_bytes` to `wgmma`. `start` is their offset in shared memory, in 16-byte units.

    Rows that run along m or n come in panels, `panel_bytes` apart.
    """
    high = (8 * row_bytes >> 4) | _DESCRIPTOR_SWIZZLES[row_bytes] << 30
    return cast(u32(start + (panel_bytes >> 4 << 16)), "uint64") | const(high, "uint64") << const(32, "uint64")


def wgmma(
    p: Program, dtype: str, sums: Sequence[Expr], a: Expr, b: Expr, accumulate: Expr, transposed: tuple[bool, bool]
) -> None:
    """Start a 64-row product, 32 bytes deep, from two descriptors. Only 16-bit operands can be transposed.

    `a` may instead be a list of four registers, which lie as the left operand of `ptx.mma` does.
    """
    left, flags = (a, transposed[1:]) if isinstance(a, list) else ([a], transposed)
    depth, total = {"float32": (8, "f32"), "int8": (32, "s32"), FP8: (32, "f32")}.get(dtype, (16, "f32"))
    options = {"float32": (1, 1), "int8": (), FP8: (1, 1)}.get(dtype, (1, 1, *map(int, flags)))
    shape = f"m64n{2 * len(sums)}k{depth}.{total}.{PTX_TYPES[dtype]}.{PTX_TYPES[dtype]}"
    ptx(p, f"wgmma.mma_async.sync.aligned.{shape}", *sums, *left, b, tirx.convert(accumulate), *options)


def begin_products(p: Program) -> None:
    ptx(p, "wgmma.fence.sync.aligned")


def commit_products(p: Program) -> None:
    ptx(p, "wgmma.commit_group.sync.aligned")


def await_products(p: Program, pending: int) -> None:
    ptx(p, "wgmma.wait_group.sync.aligned", pending)


def pin(p: Program, sums: Array, count: int) -> None:
    """Keep the compiler from moving a use of these registers across this point."""
    with p.unrolled(count) as at:
        ptx(p, "mov.b32", sums[at], sums[at])
