"""Finds softmax and the norms."""

import math
from collections.abc import Iterator

from tuner.models.layers.candidate import Candidate, given
from tuner.models.passes.graph import (
    Expr,
    Graph,
    dtype_of,
    name_of,
    shape_of,
)
from tuner.models.passes.idioms import is_last_axis


def candidates(graph: Graph, var: Expr) -> Iterator[Candidate]:
    call = graph.call(var, "nn.softmax", "nn.layer_norm", "nn.rms_norm")
    if call is None:
        return
    name, shape = name_of(call).removeprefix("nn."), shape_of(var)
    affine = name != "layer_norm" or (call.attrs.center and call.attrs.scale)
    alike = all(dtype_of(arg) == dtype_of(var) for arg in call.args)
    if affine and alike and is_last_axis(call, [call.attrs.axis] if name == "softmax" else call.attrs.axes):
        fields = {"op": name, "rows": math.prod(shape[:-1]), "cols": shape[-1], "dtype": dtype_of(var)}
        eps = {} if name == "softmax" else {"eps": float(f"{call.attrs.epsilon:.6g}")}  # ONNX rounds it to float32.
        yield Candidate(fields | eps, tuple(map(given, call.args)), (var,))
