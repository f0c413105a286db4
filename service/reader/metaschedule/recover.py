"""Recovers the workload that a logged function computes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from service.reader.metaschedule.epilogue import epilogue_of
from service.reader.metaschedule.graph import Block, Graph, Node, UnsupportedError, linear, uncast
from service.reader.metaschedule.rowwise import OPS, rowwise
from tuner.ops import Workload, parse_workload


class Recovered(NamedTuple):
    workload: Workload
    block: str = ""
    """The name of the block that multiplies."""
    roles: str = ""
    """A letter for each of that block's loops: the GEMM axis that it is part of (m, n or k), or else b."""
    transform: int = 0
    """The side length of the Winograd transform, if the log used one."""


def recover(graph: Graph) -> Recovered:
    blocks = graph.blocks()
    names = [block.name for block in blocks]
    if "bgemm" in names and "conv2d_winograd" in names:
        return _winograd(blocks, names)
    if last := next((name for name in names if name in OPS), None):
        return Recovered(rowwise(last, graph, blocks))
    products = [place for place, block in enumerate(blocks) if _factors(block)]
    if len(products) != 1:
        raise UnsupportedError(f"it is not one matmul, convolution, softmax or norm ({', '.join(names[:6])})")
    before, product, after = blocks[: products[0]], blocks[products[0]], blocks[products[0] + 1 :]
    a, b = _factors(product)
    if len(a.buffer.shape) > 4:
        raise UnsupportedError(f"{product.name} is 3-D, or has a blocked layout")
    if "conv" in product.name.lower() or len(product.reduced) > 1:
        fields, roles, channel_axis = _convolution(product, a, b, before)
    elif before:
        raise UnsupportedError(f"{before[0].name} comes before its matmul")
    else:
        (fields, roles), channel_axis = _matmul(product, a, b), len(product.indices) - 1
    if a.buffer.dtype != b.buffer.dtype:
        raise UnsupportedError(f"it multiplies {a.buffer.dtype[:20]} by {b.buffer.dtype[:20]}")
    workload = _finished(fields | {"dtype": a.buffer.dtype}, product.buffer, channel_axis, after)
    return Recovered(workload, product.name, "".join(roles.get(axis, "b") for axis in product.extents))


def _factors(block: Block) -> tuple[Node, ...]:
    """Return the two loads of a block that computes `sum += a * b`, and nothing for any other block."""
    if block.reduced and block.value.kind == "Add" and (term := uncast(block.value["b"])).kind == "Mul":
        loads = uncast(term["a"]), uncast(term["b"])
        if all(load.kind == "BufferLoad" for load in loads) and loads[0].buffer != loads[1].buffer:
            return loads
    return ()


def _finished(fields: dict[str, Any], sums: Node, channel_axis: int, after: Sequence[Block]) -> Workload:
    workload = parse_workload(fields | {"epilogue": epilogue_of(sums, channel_axis, after)})
    out, written = workload.tensors[-1], after[-1].buffer if after else sums
    if (out.size, out.dtype) != (math.prod(written.shape), written.dtype):
        raise UnsupportedError(f"it writes {written.dtype[:20]} {list(written.shape)}, unlike {workload.label}")
    return workload


def _matmul(product: Block, a: Node, b: Node) -> tuple[dict[str, Any], dict[Node, str]]:
    (k,) = product.reduced
    a_axes, b_axes = list(a["indices"]), list(b["indices"])
    if len(product.indices) >= 2:
        *lead, m, n = product.indices
        if set(a_axes[-2:]) == {m, k} and set(b_axes[-2:]) == {n, k}:
            sizes = {name: product.extents[axis] for name, axis in (("m", m), ("n", n), ("k", k))}
            fields = {"op": "matmul", **sizes, "transpose_a": a_axes[-1] == m, "transpose_b": b_axes[-1] == k}
            roles = {m: "m", n: "n", k: "k"}
            batch, in_a, in_b = (math.prod(x.shape[:-2]) for x in (product.buffer, a.buffer, b.buffer))
            if batch == in_a == in_b:
                return fields | {"batch": batch}, roles
            if batch == in_a and in_b == 1 and a_axes[-1] == k:  # With one `b`, the batch only adds rows.
                return fields | {"m": batch * sizes["m"]}, roles | dict.fromkeys(lead, "m")
    raise UnsupportedError(f"{product.name} is a product that no matmul describes")


def _convolution(
    product: Block, a: Node, b: Node, before: Sequence[Block]
) -> tuple[dict[str, Any], dict[Node, str], int]:
    indices, out = list(a["indices"]), product.indices
    if len(indices) != 4 or len(out) != 4 or len(before) > 1 or any(block.buffer != a.buffer for block in before):
        raise UnsupportedError(f"{product.name} is not a plain 2-D convolution")
    # Under NCHW the filter's window slides along axis 3 of the data. Under NHWC that axis is the channel.
    nhwc = "nhwc" in product.name.lower() or (_is_window(indices[1], product) and not _is_window(indices[3], product))
    spatial, channel_axis = ((1, 2), 3) if nhwc else ((2, 3), 1)
    data, before_pixels = _unpadded(before[0]) if before else (a.buffer, [0] * 4)
    kernel, stride, dilation = [], [], []
    for axis in spatial:
        terms = linear(indices[axis])
        taps = [tap for tap in product.reduced if tap in terms]
        if terms[None] or len(taps) > 1 or terms.keys() - {None, out[axis], *taps}:
            raise UnsupportedError(f"{product.name} is not a plain 2-D convolution")
        kernel.append(product.extents[taps[0]] if taps else 1)
        stride.append(terms.get(out[axis], 1))
        dilation.append(terms[taps[0]] if kernel[-1] > 1 else 1)
    depth = math.prod(product.extents[axis] for axis in product.reduced) // math.prod(kernel)
    starts = [before_pixels[axis] for axis in spatial]
    ends = [a.buffer.shape[axis] - data.shape[axis] - before_pixels[axis] for axis in spatial]
    fields = _image(data, spatial, channel_axis, product.buffer) | {
        "kernel": kernel,
        "stride": stride,
        "dilation": dilation,
        "padding": starts + ends,
        "groups": data.shape[channel_axis] // depth,
    }
    if math.prod(b.buffer.shape) != product.buffer.shape[channel_axis] * depth * math.prod(kernel):
        raise UnsupportedError(f"{product.name} is not a plain 2-D convolution")
    roles = dict.fromkeys(out, "m") | {out[channel_axis]: "n"} | dict.fromkeys(product.reduced, "k")
    return fields, roles, channel_axis


def _is_window(index: Node, product: Block) -> bool:
    try:
        axes = linear(index).keys() - {None}
    except UnsupportedError:  # a grouped convolution's channel
        return False
    return bool(axes & product.reduced and axes - product.reduced)


def _image(data: Node, spatial: tuple[int, int], channel_axis: int, out: Node) -> dict[str, Any]:
    return {
        "op": "conv2d",
        "batch": data.shape[0],
        "height": data.shape[spatial[0]],
        "width": data.shape[spatial[1]],
        "in_channels": data.shape[channel_axis],
        "out_channels": out.shape[channel_axis],
        "layout": "NHWC" if channel_axis == 3 else "NCHW",
    }


def _unpadded(padding: Block) -> tuple[Node, list[int]]:
    """Return the buffer that a block pads with zeros, and the number of zeros before it on each axis."""
    load = padding.value
    if load.kind == "Call" and load["op"].text.endswith("if_then_else"):
        _, load, filler = load["args"]
        load = load if uncast(filler).kind.endswith("Imm") and uncast(filler).number() == 0 else filler
    if load.kind == "BufferLoad":
        terms = [linear(index) for index in load["indices"]]
        if all(term == {axis: 1, None: term[None]} for term, axis in zip(terms, padding.indices, strict=True)):
            return load.buffer, [-term[None] for term in terms]
    raise UnsupportedError(f"{padding.name} comes before its convolution, and is not padding with zeros")


def _winograd(blocks: Sequence[Block], names: list[str]) -> Recovered:
    """Recover a Winograd convolution. Its weights count as constant unless one of its blocks transforms them."""
    padding, matrix, product, last = (blocks[names.index(n)] for n in ("data_pad", "A", "bgemm", "conv2d_winograd"))
    data, before_pixels = _unpadded(padding)
    transform, tile = matrix.buffer.shape
    # The output's channel is the one axis that is copied from the inverse transform as it is.
    nhwc = last.indices[3] in list(uncast(last.value)["indices"])
    spatial, channel_axis = ((1, 2), 3) if nhwc else ((2, 3), 1)
    kernel, starts = transform - tile + 1, [before_pixels[axis] for axis in spatial]
    ends = [last.buffer.shape[axis] + kernel - 1 - data.shape[axis] - before_pixels[axis] for axis in spatial]
    fields = _image(data, spatial, channel_axis, last.buffer) | {
        "kernel": kernel,
        "padding": starts + ends,
        "dtype": data.dtype,
        "constant_weights": "kernel_pack" not in names,
    }
    workload = _finished(fields, last.buffer, channel_axis, blocks[names.index(last.name) + 1 :])
    return Recovered(workload, product.name, "bbmnk" if nhwc else "bbnmk", transform)
