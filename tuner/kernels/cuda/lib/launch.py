"""Opens a CUDA kernel in a program.

From sm_90 on, kernels use programmatic dependent launch: one may be scheduled, and set itself up, while the previous
kernel of the stream ends, and waits for that kernel's results before it touches global memory.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tuner.kernels.cuda.lib.ptx import ptx
from tuner.kernels.program import Expr, Program, cast, const
from tuner.kernels.tir import LazyModule, tirx, tvm

_CUDA = LazyModule("tvm.backend.cuda.op")


class Position(NamedTuple):
    """Where a thread is. Grids and blocks have one axis."""

    block: Expr
    thread: Expr
    shared: Expr
    """The byte address of the block's shared memory, aligned to 1,024, for the functions in `ptx`."""


def _overlaps(p: Program) -> bool:
    return p.sm >= 90


def await_previous_kernel(p: Program) -> None:
    if _overlaps(p):
        ptx(p, "griddepcontrol.wait")


def admit_next_kernel(p: Program) -> None:
    if _overlaps(p):
        ptx(p, "griddepcontrol.launch_dependents")


@contextmanager
def launch(
    p: Program,
    blocks: Expr,
    threads: int,
    shared_bytes: int = 0,
    *,
    cluster: Expr = 1,
    resident: int = 1,
    await_previous: bool = True,
) -> Iterator[Position]:
    """Write one kernel. `resident` blocks must fit a multiprocessor, which caps the registers.

    Without `await_previous`, the body calls `await_previous_kernel` and `admit_next_kernel` itself.
    """
    extents = {"blockIdx.x": blocks, "threadIdx.x": threads}
    if not (isinstance(cluster, int) and cluster == 1):
        extents = {"clusterCtaIdx.x": cluster, **extents}
    axes = {
        tag: tirx.IterVar(tvm.ir.Range(0, extent), tirx.Var(tag, "int32"), tirx.IterVar.ThreadIndex, tag)
        for tag, extent in extents.items()
    }
    if _overlaps(p):
        p.attributes["tirx.kernel_launch_params"] = ["tirx.use_programtic_dependent_launch"]
    with p.block() as body:
        shared: Expr = 0
        if shared_bytes:
            memory = p.array("uint8", shared_bytes, "shared_memory", scope="shared.dyn", alignment=1024)
            shared = p.let(cast(_CUDA.cuda_cvta_generic_to_shared(memory.address()), "int32"), "shared")
        if await_previous:
            await_previous_kernel(p)
            admit_next_kernel(p)
        yield Position(axes["blockIdx.x"].var, axes["threadIdx.x"].var, shared)
    kernel = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", const(resident, "int32"), body[0])
    if shared_bytes:
        kernel = tirx.AttrStmt(0, "tirx.dyn_smem_bytes", const(shared_bytes, "int32"), kernel)
    for tag in reversed(extents):
        kernel = tirx.AttrStmt(axes[tag], "thread_extent", const(extents[tag], "int32"), kernel)
    p.add(kernel)
