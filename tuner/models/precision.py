"""Converts float32 arithmetic to float16. Inputs and outputs keep their types, and long sums stay in float32."""

import numpy as np
from tvm import relax

from tuner.models.graph import Emit, Expr, Graph, array_of, constant, dtype_of, is_constant, name_of, static_shape

_SUMS = ("mean", "sum", "variance", "std", "prod", "cumsum", "cumprod")
_POOLS = ("nn.avg_pool", "nn.adaptive_avg_pool")
_HALF_TYPES = ("float16", "bfloat16")


def _sums_many(call: Expr) -> bool:
    return name_of(call) in _SUMS or name_of(call).startswith(_POOLS)


def to_float16(graph: Graph, var: Expr, emit: Emit) -> Expr:
    """Put casts around one call. Those that then stand back to back go in `needless_casts`."""
    call = graph.calls[var]
    if dtype_of(var) != "float32" or _sums_many(call) or name_of(call).startswith(("astype", "call_")):
        return None
    if name_of(call) in ("quantize", "dequantize") or name_of(call).startswith("image."):  # scales and coordinates
        return None
    return relax.op.astype(emit(relax.Call(call.op, [_narrow(arg) for arg in call.args], call.attrs)), "float32")


def _narrow(expr: Expr) -> Expr:
    if isinstance(expr, relax.Tuple):
        return relax.Tuple([_narrow(field) for field in expr.fields])
    if dtype_of(expr) != "float32":
        return expr
    if not is_constant(expr):
        return relax.op.astype(expr, "float16")
    # A mask's most negative number has to stay finite, since it is multiplied by zero.
    values, largest = array_of(expr), float(np.finfo(np.float16).max)
    if values.size and max(values.max(), -values.min()) > largest:
        values = np.where(np.isfinite(values), values.clip(-largest, largest), values)
    return constant(values, "float16")


def needless_casts(graph: Graph, var: Expr, _emit: Emit) -> Expr:
    cast = graph.call(var, "astype")
    if cast is None:
        return None
    if dtype_of(cast.args[0]) == dtype_of(var):
        return cast.args[0]
    inner = graph.call(cast.args[0], "astype")
    if inner is not None and dtype_of(inner.args[0]) == dtype_of(var) == "float16" and dtype_of(inner) == "float32":
        return inner.args[0]
    return None


def widen_sums(graph: Graph, var: Expr, _emit: Emit) -> Expr:
    """TVM sums in the tensor's own type, and a half type stops growing after a few hundred terms."""
    call = graph.calls[var]
    if not _sums_many(call) or dtype_of(var) not in _HALF_TYPES or static_shape(var) is None:
        return None
    return relax.op.astype(relax.Call(call.op, [relax.op.astype(call.args[0], "float32")], call.attrs), dtype_of(var))
