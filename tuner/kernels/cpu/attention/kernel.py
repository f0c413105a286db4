"""Shares attention's tiles among the threads."""

from typing import Any

from tuner.kernels.cpu.attention.arithmetic import RowTile, StripTile
from tuner.kernels.cpu.attention.plan import StaticParams
from tuner.kernels.cpu.loops import index, loop, unravel
from tuner.kernels.family import ceil_div
from tuner.kernels.program import Program


def emit(p: Program, static: StaticParams, _sizes: Any) -> None:
    """Tiles are dealt to the threads in turn, since under a causal mask their lengths differ."""
    w = static.workload
    names = [each.name for each in w.tensors]
    tensors = {name: p.tensor(name) for name in names} | {"workspace": p.tensor("workspace", "float32")}
    kind = RowTile if static.lanes == 1 else StripTile
    tasks = w.batch * w.kv_heads * static.tiles
    with p.parallel(static.threads, "thread") as thread, loop(p, ceil_div(tasks, static.threads), "turn") as turn:
        place = index(thread) + turn % 2 * (static.threads - 1 - 2 * index(thread))
        task = p.let(turn * static.threads + place, "task")
        with p.when(task < tasks):
            kind(p, static, tensors, index(thread), *unravel(p, task, w.batch, w.kv_heads, static.tiles)).compute()
