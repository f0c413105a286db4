"""Shares attention's tiles among the threads."""

from typing import Any

from tuner.kernels.cpu.attention.arithmetic import RowTile, StripTile
from tuner.kernels.cpu.attention.plan import Params
from tuner.kernels.cpu.loops import loop, parallel, unravel
from tuner.kernels.cpu.sizes import join
from tuner.kernels.family import ceil_div
from tuner.kernels.program import Program


def emit(p: Program, static: Params, sizes: Any) -> None:
    """Tiles are dealt to the threads in turn, since under a causal mask their lengths differ."""
    params = join(static, sizes)
    w = params.shape
    tensors = {name: p.tensor(name) for name in w.tensor_names} | {"workspace": p.tensor("workspace", "float32")}
    kind = RowTile if params.lanes == 1 else StripTile
    tasks = w.batch * w.kv_heads * params.tiles
    with parallel(p, params.threads) as thread, loop(p, ceil_div(tasks, params.threads), "turn") as turn:
        place = thread + turn % 2 * (params.threads - 1 - 2 * thread)
        task = p.let(turn * params.threads + place, "task")
        with p.when(task < tasks):
            kind(p, params, tensors, thread, *unravel(p, task, w.batch, w.kv_heads, params.tiles)).compute()
