"""Finds attention, once it has been made one operator."""

from collections.abc import Iterator

from tuner.models.layers.candidate import Candidate, given
from tuner.models.passes.attention import ATTENTION, CAUSAL
from tuner.models.passes.graph import (
    Expr,
    Graph,
    dtype_of,
    shape_of,
)
from tuner.models.passes.tracing import slices_of


def candidates(graph: Graph, var: Expr) -> Iterator[Candidate]:
    call = graph.call(var, *ATTENTION)
    if call is None or call.attrs.causal_mask not in (None, CAUSAL):
        return
    (q, k, v, *masks), attrs = call.args, call.attrs
    (batch, q_len, heads, head_dim), (_, kv_len, kv_heads, _) = shape_of(q), shape_of(k)
    fields = {"op": "attention", "batch": batch, "heads": heads, "kv_heads": kv_heads, "q_len": q_len, "kv_len": kv_len}
    fields |= {"head_dim": head_dim, "dtype": dtype_of(var), "layout": "BSHD", "causal": attrs.causal_mask == CAUSAL}
    fields |= {"scale": None if attrs.scale is None else float(f"{attrs.scale.value:.8g}")}
    fields |= {"window": None if attrs.window_size is None else int(attrs.window_size)}
    for mask in masks:
        if shape_of(mask)[3:] != (kv_len,) or dtype_of(mask) not in (dtype_of(var), "float32"):
            return
        fields |= {"mask": shape_of(mask)[:3], "float32_mask": dtype_of(mask) == "float32"}
    if shape_of(v) != shape_of(k):
        return
    if (joint := _joint_tensor(graph, [q, k, v])) is not None:
        yield Candidate(fields | {"joint_qkv": True}, tuple(map(given, (joint, *masks))), (q, k, v, var))
    yield Candidate(fields, tuple(map(given, call.args)), (var,))


def _joint_tensor(graph: Graph, parts: list[Expr]) -> Expr:
    """Return the tensor whose heads are those of q, k and v in that order, or None if there is none."""
    calls = [graph.call(part, "strided_slice") for part in parts]
    if any(call is None or not call.args[0].same_as(calls[0].args[0]) for call in calls):
        return None
    joint = calls[0].args[0]
    heads = [head for call in calls for head in range(shape_of(joint)[2])[slices_of(call)[2]]]
    only_heads_cut = all(
        each == slice(None) for call in calls for axis, each in enumerate(slices_of(call)) if axis != 2
    )
    return joint if only_heads_cut and heads == list(range(shape_of(joint)[2])) else None
