"""Converts float32 arithmetic to float16. Inputs and outputs keep their types, and long sums stay in float32."""

import numpy as np
from tvm import relax

from tuner.models.passes.graph import Emit, Expr, Graph, array_of, constant, dtype_of, is_constant, name_of

_SUMS = ("mean", "sum", "variance", "std", "prod", "cumsum", "cumprod")
_POOLS = ("nn.avg_pool", "nn.adaptive_avg_pool")
_LAYERS = ("matmul", "nn.conv", "nn.softmax", "nn.log_softmax")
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
    return _in_float32(call, dtype_of(var)) if _sums_many(call) else None


def widen_untuned(graph: Graph, var: Expr, _emit: Emit) -> Expr:
    """Likewise for the products and softmaxes that are left once the tuned kernels are in."""
    call = graph.calls[var]
    return _in_float32(call, dtype_of(var)) if name_of(call).startswith(_LAYERS) else None


def _in_float32(call: Expr, dtype: str) -> Expr:
    if dtype not in _HALF_TYPES:
        return None
    wide = [constant(array_of(x), "float32") if is_constant(x) else relax.op.astype(x, "float32") for x in call.args]
    return relax.op.astype(relax.Call(call.op, wide, call.attrs), dtype)
