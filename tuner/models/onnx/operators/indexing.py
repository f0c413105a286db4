"""Translations of operators that move elements.

An index that is computed at run time is taken modulo the size of its axis. That gives negative indices their meaning,
and keeps any other index inside the tensor. A constant index that is out of range is refused.
"""

import itertools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from tvm.relax import op

from tuner.models.onnx.operators.node import Node, UnsupportedError, like, take, translation
from tuner.models.passes.graph import Expr, array_of, cast, constant, is_constant, reshaped, shape_of

_SCATTER_REDUCTIONS = {"none": "update", "add": "add", "mul": "mul", "max": "max", "min": "min"}


@translation("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _reshape(node: Node) -> Expr:
    return reshaped(node.inputs[0], node.shape)


@translation("Expand")
def _expand(node: Node) -> Expr:
    return op.broadcast_to(node.inputs[0], node.shape)


@translation("Tile")
def _tile(node: Node) -> Expr:
    x = node.inputs[0]
    return op.tile(x, [wanted // size for wanted, size in zip(node.shape, shape_of(x), strict=True)])


@translation("SpaceToDepth")
def _space_to_depth(node: Node) -> Expr:
    block, (batch, _, height, width) = node.attribute("blocksize"), node.shape
    blocks = op.reshape(node.inputs[0], (batch, -1, height, block, width, block))
    order = [0, 1, 3, 5, 2, 4] if node.attribute("mode") == "CRD" else [0, 3, 5, 1, 2, 4]
    return op.reshape(op.permute_dims(blocks, order), node.shape)


@translation("Concat")
def _concat(node: Node) -> Expr:
    parts = [part for part in node.inputs if 0 not in shape_of(part)]
    return op.concat(parts, node.attribute("axis")) if len(parts) > 1 else parts[0]


@translation("Split")
def _split(node: Node) -> Expr:
    x = node.inputs[0]
    axis = node.attribute("axis", 0) % x.ty.ndim
    ends = itertools.accumulate(shape[axis] for shape in node.output_shapes)
    return [
        like(np.zeros(shape), x) if 0 in shape else op.strided_slice(x, [axis], [end - shape[axis]], [end])
        for shape, end in zip(node.output_shapes, ends, strict=True)
    ]


@translation("Slice")
def _slice(node: Node) -> Expr:
    x = node.inputs[0]
    starts, axes, steps = node.known(1, "starts"), node.known(3, "axes"), node.known(4, "steps")
    assert starts is not None
    for place, start in enumerate(starts.tolist()):
        axis = (place if axes is None else int(axes[place])) % x.ty.ndim
        size, count, step = shape_of(x)[axis], node.shape[axis], 1 if steps is None else int(steps[place])
        first = min(max(start + size if start < 0 else start, 0), size - 1)
        if step < 0:
            x = node.emit(take(x, constant(first + step * np.arange(count)), axis))
        elif count < size:
            x = node.emit(op.strided_slice(x, [axis], [first], [first + step * (count - 1) + 1], [min(step, size)]))
    return x


@translation("Pad")
def _pad(node: Node) -> Expr:
    x, mode = node.inputs[0], node.attribute("mode", "constant")
    pads, axes = node.known(1, "pads"), node.known(3, "axes")
    assert pads is not None
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise node.refuse("mode")
    fill = like(0, x) if node.input(2) is None else op.reshape(node.inputs[2], ())
    if 0 in shape_of(x):
        return op.broadcast_to(fill, node.shape)
    inside: Any = np.array(True)
    for place, (before, after) in enumerate(pads.reshape(2, -1).T.tolist()):
        axis = (place if axes is None else int(axes[place])) % x.ty.ndim
        if before or after:  # Negative padding crops.
            size = shape_of(x)[axis]
            sources = np.arange(-before, size + after)
            if mode == "constant":
                inside = inside & ((sources >= 0) & (sources < size)).reshape(-1, *[1] * (x.ty.ndim - axis - 1))
            else:
                kept = np.arange(max(-before, 0), size + min(after, 0))
                sources = np.pad(kept, (max(before, 0), max(after, 0)), mode)
            x = node.emit(take(x, constant(sources.clip(0, size - 1)), axis))
    return op.where(constant(inside), x, fill) if not inside.all() else x


def wrapped(indices: Expr, sizes: ArrayLike) -> Expr:
    """Return the indices as int64 values from 0 to `sizes`."""
    sizes = np.asarray(sizes, np.int64)
    if not is_constant(indices):
        return op.floor_mod(cast(indices, "int64"), constant(sizes))
    values = array_of(indices).astype(np.int64)
    if (outside := (values < -sizes) | (values >= sizes)).any():
        raise UnsupportedError(f"its index {values[outside].flat[0]} is out of range for the size {sizes.tolist()}")
    return constant(np.asarray(values % sizes))


@translation("Gather")
def _gather(node: Node) -> Expr:
    x, indices = node.inputs
    axis = node.attribute("axis", 0) % x.ty.ndim
    return take(x, wrapped(indices, shape_of(x)[axis]), axis)


@translation("OneHot")
def _one_hot(node: Node) -> Expr:
    """An index that is out of range gives a row with nothing set, as the standard says."""
    indices, _, values = node.inputs
    axis = node.attribute("axis", -1) % len(node.shape)
    depth, indices = node.shape[axis], op.expand_dims(cast(indices, "int64"), axis)
    places = np.arange(depth).reshape(-1, *[1] * (len(node.shape) - axis - 1))
    is_set = op.logical_or(op.equal(indices, constant(places)), op.equal(indices, constant(places - depth)))
    off, on = (take(values, constant(np.array(place)), 0) for place in (0, 1))
    return op.where(is_set, on, off)


@translation("EyeLike")
def _eye(node: Node) -> Expr:
    return constant(np.eye(node.shape[0], node.shape[1], node.attribute("k", 0)), node.dtype)


@translation("GatherElements")
def _gather_elements(node: Node) -> Expr:
    x, indices = node.inputs
    axis = node.attribute("axis", 0) % x.ty.ndim
    return op.gather_elements(x, wrapped(indices, shape_of(x)[axis]), axis)


@translation("GatherND")
def _gather_nd(node: Node) -> Expr:
    (x, indices), batch = node.inputs, node.attribute("batch_dims", 0)
    return op.gather_nd(x, wrapped(indices, shape_of(x)[batch : batch + shape_of(indices)[-1]]), batch)


@translation("ScatterElements", "ScatterND")
def _scatter(node: Node) -> Expr:
    x, indices, updates = node.inputs
    if (reduction := _SCATTER_REDUCTIONS.get(node.attribute("reduction", "none"))) is None:
        raise node.refuse("reduction")
    if 0 in shape_of(updates):
        return x
    if node.operator == "ScatterND":
        return op.scatter_nd(x, wrapped(indices, node.shape[: shape_of(indices)[-1]]), updates, reduction)
    axis = node.attribute("axis", 0) % x.ty.ndim
    return op.scatter_elements(x, wrapped(indices, node.shape[axis]), updates, axis, reduction)
