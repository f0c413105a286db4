"""Recovers softmax and the norms, which are recognised by the name that TOPI gives their last block."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from service.reader.metaschedule.graph import Block, Graph, UnsupportedError, uncast
from tuner.ops import Workload, parse_workload

OPS = {"T_softmax_norm": "softmax", "T_layer_norm": "layer_norm", "T_rms_norm": "rms_norm"}


def rowwise(last: str, graph: Graph, blocks: Sequence[Block]) -> Workload:
    op, out, loads = OPS[last], blocks[-1].buffer, graph.of_kind("BufferLoad")
    before = list(itertools.takewhile(lambda block: not block.reduced, blocks))
    after = blocks[[block.name for block in blocks].index(last) + 1 :]
    reduced, extents = blocks[len(before)].reduced, blocks[len(before)].extents
    for indices in (list(load["indices"]) for load in loads):
        if reduced & set(indices) and set(indices[-len(reduced) :]) != reduced:
            raise UnsupportedError(f"its {op} is not along the last axis")

    cols = math.prod(extents[axis] for axis in reduced)
    fields: dict[str, Any] = {"op": op, "rows": math.prod(out.shape) // cols, "cols": cols, "dtype": out.dtype}
    if op != "softmax":
        added = (uncast(add[side]) for add in graph.of_kind("Add") for side in "ab")
        (eps,) = {term.number() for term in added if term.kind == "FloatImm"} or {0.0}
        fields["eps"] = float(f"{eps:.6g}")  # it may have been rounded to float32
    workload = parse_workload(fields)

    inputs = {load.buffer for load in loads} - {block.buffer for block in blocks}
    same_inputs = sorted(math.prod(x.shape) for x in inputs) == sorted(t.size for t in workload.tensors[:-1])
    alone = all(_copies(block) or (op == "rms_norm" and _squares(block)) for block in before)
    if not (same_inputs and alone and all(map(_copies, after))):
        raise UnsupportedError(f"its {op} is fused with other operators, or lacks a scale")
    return workload


def _copies(block: Block) -> bool:
    return uncast(block.value).kind == "BufferLoad"


def _squares(block: Block) -> bool:
    factors = [uncast(block.value[side]) for side in "ab"] if block.value.kind == "Mul" else []
    return [factor.kind for factor in factors] == ["BufferLoad"] * 2 and factors[0].buffer == factors[1].buffer
