"""Turns a convolution that cuts its input into large patches, as a vision transformer's first does, into a matmul."""

import itertools
import math

from tvm import relax

from tuner.models.passes.graph import Emit, Expr, Graph, array_of, constant, is_constant, shape_of

_VECTOR = 8
"""A convolution's kernels read channels in runs of this many, and waste the rest of a shorter run."""
_FEWEST_TERMS = 256
"""The families for a network's first layer serve smaller windows well."""


def patch_products(graph: Graph, var: Expr, emit: Emit) -> Expr:
    """Gather each window into a row. The windows do not overlap, so that costs no more than putting channels last."""
    call = graph.call(var, "nn.conv1d", "nn.conv2d", "nn.conv3d")
    if call is None or not is_constant(call.args[1]) or not _cuts_patches(call):
        return None
    (x, weights), (batch, filters, *counts) = call.args, shape_of(var)
    (_, channels, *window), rank = shape_of(weights), len(counts)
    if channels % _VECTOR == 0 or channels * math.prod(window) < _FEWEST_TERMS:
        return None
    split = relax.op.reshape(x, (batch, channels, *itertools.chain(*zip(counts, window, strict=True))))
    patches = relax.op.permute_dims(split, [0, *range(2, 2 * rank + 2, 2), *range(1, 2 * rank + 2, 2)])
    rows = relax.op.reshape(patches, (batch, *counts, channels * math.prod(window)))
    product = emit(relax.op.matmul(rows, constant(array_of(weights).reshape(filters, -1).T)))
    return relax.op.permute_dims(product, [0, rank + 1, *range(1, rank + 1)])


def _cuts_patches(call: Expr) -> bool:
    """Return whether a channels-first convolution reads each element of its input exactly once."""
    attrs, sizes, window = call.attrs, *(shape_of(each)[2:] for each in call.args)
    is_plain = attrs.data_layout[1] == "C" and int(attrs.groups) == 1
    is_plain &= set(map(int, attrs.padding)) == {0} and set(map(int, attrs.dilation)) == {1}
    fits = all(size % taps == 0 for size, taps in zip(sizes, window, strict=True))
    return is_plain and fits and tuple(map(int, attrs.strides)) == window
