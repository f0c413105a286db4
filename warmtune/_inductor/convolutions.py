"""Finds a graph's convolutions."""

from typing import Any

import torch

from warmtune._inductor.epilogues import with_epilogue
from warmtune._inductor.nodes import Node, arguments_of, is_constant, lies_in, shape_of
from warmtune._inductor.products import name_of, precision_fields
from warmtune._inductor.swap import Operand, Swap, UnservedError, shared_dtype

OPERATORS = ("aten::convolution", "mkldnn::_convolution_pointwise")
"""The second is a convolution whose frozen weights Inductor has packed for oneDNN."""
_AXES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}
_LAYOUTS = {1: ("NCL", "NLC"), 2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}


def find_convolution(node: Node, taken: set[Node], *, prefers_channels_last: bool) -> Swap:
    """Describe a convolution with its epilogue.

    It keeps its input's layout, unless it is 2-D and `prefers_channels_last`. Inductor then has the kernels before and
    after it write and read that layout, which costs nothing more.
    """
    x, weights, bias = node.args[:3]
    given = arguments_of(node)
    batch, in_channels, *sizes = shape_of(x)
    axes, is_transposed = len(sizes), given.get("transposed", False)
    if name_of(node) != "aten::convolution" and given["attr"] != "none":
        raise UnservedError("it is already fused for oneDNN")
    if axes not in _AXES or (is_transposed and axes == 3):
        raise UnservedError(f"no kernel does a {'transposed ' * is_transposed}convolution over {axes} axes")

    last = (0, *range(2, axes + 2), 1)
    is_last = (prefers_channels_last and axes == 2) or (lies_in(x, last) and not lies_in(x, range(axes + 2)))
    order = last if is_last else tuple(range(axes + 2))
    workload: dict[str, Any] = {
        "op": f"conv_transpose{axes}d" if is_transposed else f"conv{axes}d",
        "batch": batch,
        **dict(zip(_AXES[axes], sizes, strict=True)),
        "in_channels": in_channels,
        "out_channels": shape_of(node)[1],
        "kernel": list(shape_of(weights)[2:]),
        "groups": given["groups"],
        "layout": _LAYOUTS[axes][is_last],
        "dtype": shared_dtype(x, weights, node),
        **precision_fields(node, torch.backends.cudnn.conv),
    }
    for name in ("stride", "padding", "dilation", *(["output_padding"] if is_transposed else [])):
        workload[name] = list(given[name]) * (axes // len(given[name]))
    if is_constant(weights):
        workload["constant_weights"] = True

    operands = {"a": Operand(x, order=order), "b": Operand(weights, order=order)}
    if bias is not None:
        shared_dtype(bias, node)
        workload["epilogue"], operands["bias"] = ["bias"], Operand(bias)
    shape = tuple(shape_of(node)[axis] for axis in order)
    swap = Swap(workload=workload, operands=operands, shape=shape, order=order, result=node, rivals=(node,))
    return with_epilogue(swap, 1, taken)
