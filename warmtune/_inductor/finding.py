"""Goes through a graph, and describes each layer that warmtune might serve."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from warmtune._inductor import attention, convolutions, low_precision, products
from warmtune._inductor.nodes import Node, example_of, is_tensor, shape_of, value_of
from warmtune._inductor.products import name_of
from warmtune._inductor.swap import Swap, UnservedError

_WITHOUT_KERNELS = (
    *("aten::convolution_backward", "mkldnn::_convolution_transpose_pointwise"),
    *("aten::_scaled_mm_v2", "aten::_scaled_grouped_mm", "aten::_weight_int4pack_mm", "aten::_weight_int8pack_mm"),
    *("aten::_transformer_encoder_layer_fwd", "aten::_native_multi_head_attention"),
    *(f"{name}_backward" for name in attention.OPERATORS),
)
"""The costly operators that are never swapped. The report lists them, so that it accounts for a model's time."""


class Unserved(NamedTuple):
    """A layer that no workload describes."""

    label: str
    reason: str


def find_layers(graph: Any, *, prefers_channels_last: bool) -> Iterator[Swap | Unserved]:
    """Yield the layers in the graph's order. No two swaps compute the same node."""
    gated = {swap.rivals[0]: swap for swap in map(products.find_gated, graph.nodes) if swap is not None}
    taken = {node for swap in gated.values() for node in swap.rivals}
    for node in graph.nodes:
        name = name_of(node)
        try:
            if node in gated:
                swap = gated[node]
            elif node in taken:
                continue
            elif name in products.READERS:
                swap = products.find_matmul(node, taken)
            elif name in convolutions.OPERATORS:
                swap = convolutions.find_convolution(node, taken, prefers_channels_last=prefers_channels_last)
            elif name in attention.OPERATORS:
                swap = attention.find_attention(node)
            elif name == "aten::_scaled_mm":
                swap = low_precision.find_scaled(node, taken)
            elif name == "aten::_grouped_mm":
                swap = low_precision.find_grouped(node)
            elif name in _WITHOUT_KERNELS:
                raise UnservedError("the backend has no workload for this operator")
            else:
                continue
            _check_tensors(swap)
        except UnservedError as error:
            yield Unserved(describe(node), str(error))
        else:
            yield swap


def describe(node: Node) -> str:
    """Name a node by its operator and the shapes of its inputs."""
    shapes = ("×".join(map(str, shape_of(each))) for each in node.args if is_tensor(each))
    return f"{name_of(node).partition('::')[2]} {', '.join(shapes)}"


def _check_tensors(swap: Swap) -> None:
    device = value_of(swap.result).device
    if device.type not in ("cpu", "cuda"):
        raise UnservedError(f"no kernel runs on {device.type}")
    for node in (swap.result, *(operand.node for operand in swap.operands.values())):
        if value_of(node).device != device:
            raise UnservedError("its tensors are on several devices")
        if 0 in map(example_of, shape_of(node)):
            raise UnservedError("it has an empty tensor")
