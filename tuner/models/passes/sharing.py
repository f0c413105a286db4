"""Keeps one copy of weights that several layers read, such as an embedding table that is also the output layer.

Each winner packs constant weights in its own way, which would store them once for each workload. Such weights are
instead put behind a marker, so that their matmuls are tuned for weights that are not constant.
"""

from collections import defaultdict
from typing import Any

import numpy as np
from tvm import relax

from tuner.models.layers import find_layers
from tuner.models.passes.graph import Emit, Expr, Graph, array_of, is_constant, main_graph, name_of, rewrite, shape_of

_WEIGHTS_AT = {"take": 0, "matmul": 1}


def share_tied_weights(module: Any) -> Any:
    graph = main_graph(module)
    workloads = {layer.covered[0]: layer.workload for layer in find_layers(module)}
    matrices = {}
    for var, call in graph.calls.items():
        if name_of(call) in _WEIGHTS_AT:
            weights = call.args[_WEIGHTS_AT[name_of(call)]]
            if is_constant(weights) and len(shape_of(weights)) == 2:
                matrices[var] = weights
    # Lookups come first, so that a table keeps its own orientation.
    readers: dict[Expr, list[tuple[Expr, bool]]] = defaultdict(list)
    firsts: dict[tuple[Any, ...], list[Expr]] = defaultdict(list)
    for var in sorted(matrices, key=lambda var: name_of(graph.calls[var]) != "take"):
        values = array_of(matrices[var])
        alike = firsts[(*sorted(values.shape), values.diagonal().tobytes())]
        forms = ((first, flip) for first in alike for flip in (False, True))
        matches = (f for f in forms if np.array_equal(array_of(matrices[f[0]]), values.T if f[1] else values))
        first, transposed = next(matches, (var, False))
        if first.same_as(var):
            alike.append(var)
        readers[first].append((var, transposed))
    tied = {
        var: (matrices[first], transposed)
        for first, group in readers.items()
        if len({(workloads.get(var), transposed) for var, transposed in group}) > 1
        for var, transposed in group
    }

    def rule(graph: Graph, var: Expr, emit: Emit) -> Expr:
        if var not in tied or name_of(graph.calls[var]) != "matmul":
            return None
        weights, transposed = tied[var]
        marked = emit(relax.op.builtin.stop_lift_params(weights))
        return relax.op.matmul(graph.calls[var].args[0], relax.op.permute_dims(marked) if transposed else marked)

    return rewrite(module, rule)


def remove_markers(graph: Graph, var: Expr, _emit: Emit) -> Expr:
    """Remove the markers of tied weights and of roundings, once nothing more will be folded or fused."""
    marker = graph.call(var, "builtin.stop_lift_params")
    return None if marker is None else marker.args[0]
