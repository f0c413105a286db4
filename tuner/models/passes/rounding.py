"""Keeps the rounding that a model asks for by casting to a half type and back.

A formula computes in float32 and rounds only its outputs, so it would drop both casts. A marker between them
stops fusion.
"""

from tvm import relax

from tuner.models.passes.folding import RESHAPES
from tuner.models.passes.graph import Emit, Expr, Graph, dtype_of
from tuner.models.passes.precision import HALF_TYPES


def mark_round_trips(graph: Graph, var: Expr, emit: Emit) -> Expr:
    call = graph.call(var, "astype")
    if call is None or dtype_of(var) not in HALF_TYPES or not _is_cast_again(graph, var):
        return None
    return relax.op.builtin.stop_lift_params(emit(call))


def _is_cast_again(graph: Graph, var: Expr) -> bool:
    return any(
        graph.call(user, "astype") is not None
        or (graph.call(user, *RESHAPES, "permute_dims", "strided_slice") is not None and _is_cast_again(graph, user))
        for user in graph.users(var)
    )
