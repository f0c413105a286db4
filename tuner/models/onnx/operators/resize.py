"""The translation of `Resize`.

Every mode is separable, and all sizes are known. So the positions and weights of the taps are computed here, and each
axis is resized as a weighted sum of a few lookups.
"""

import functools
import math

import numpy as np
from tvm.relax import op

from tuner.models.onnx.operators.node import Node, UnsupportedError, like, take, translation
from tuner.models.passes.graph import Array, Expr, cast, constant, shape_of


@translation("Resize")
def _resize(node: Node) -> Expr:
    x, sizes = node.inputs[0], shape_of(node.inputs[0])
    axes = [axis % len(sizes) for axis in node.attribute("axes", range(len(sizes)))]
    cropping = node.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    region = node.known(1, "roi") if cropping else None
    bounds = [(0.0, 1.0)] * len(axes) if region is None else region.reshape(2, -1).T.tolist()
    if node.attribute("mode", "nearest") != "nearest" and "float" not in node.dtype:
        raise node.refuse("mode")
    if node.attribute("mode", "nearest") != "nearest" and node.dtype != "float64":
        x = node.emit(cast(x, "float32"))
    outside = np.array(False)
    for axis, scale, (start, end) in zip(axes, _scales(node, axes), bounds, strict=True):
        size, trailing = sizes[axis], (1,) * (len(sizes) - axis - 1)
        centres = _source_positions(node, size, node.shape[axis], scale, start, end)
        if np.array_equal(centres, np.arange(size)):
            continue
        outside = outside | (cropping & ((centres < 0) | (centres > size - 1))).reshape(-1, *trailing)
        positions, weights = _taps(node, centres, size, scale)
        terms = [take(x, constant(column.clip(0, size - 1).astype(np.int64)), axis) for column in positions.T]
        if len(terms) > 1:
            terms = [op.multiply(t, like(w.reshape(-1, *trailing), x)) for t, w in zip(terms, weights.T, strict=True)]
        x = node.emit(functools.reduce(op.add, terms))
    if outside.any():
        x = node.emit(op.where(constant(outside), like(node.attribute("extrapolation_value", 0.0), x), x))
    return cast(x, node.dtype)


def _scales(node: Node, axes: list[int]) -> list[float]:
    scales, wanted = node.known(2, "scales"), node.known(3, "sizes")
    if scales is not None and scales.size:
        return [float(scale) for scale in scales]
    assert wanted is not None
    ratios = [int(size) / shape_of(node.inputs[0])[axis] for axis, size in zip(axes, wanted, strict=True)]
    policy = node.attribute("keep_aspect_ratio_policy", "stretch")
    return ratios if policy == "stretch" else [min(ratios) if policy == "not_larger" else max(ratios)] * len(axes)


def _source_positions(node: Node, size: int, count: int, scale: float, start: float, end: float) -> Array:
    """Return where in the input each of the `count` outputs lies."""
    index = np.arange(count)
    centred = (index + 0.5) / scale - 0.5
    match node.attribute("coordinate_transformation_mode", "half_pixel"):
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            return centred + size / 2 * (1 - count / (scale * size))
        case "pytorch_half_pixel":
            return centred if count > 1 else np.zeros(1)
        case "tf_half_pixel_for_nn":
            return centred + 0.5
        case "asymmetric":
            return index / scale
        case "align_corners":
            if not math.isclose(scale * size, count, rel_tol=1e-6) and node.attribute("mode", "nearest") != "nearest":
                raise UnsupportedError(
                    "coordinate_transformation_mode=align_corners is ambiguous with scales that give a fractional "
                    "size, since the standard and ONNX Runtime disagree; give `sizes` instead"
                )
            return index * (size - 1) / max(count - 1, 1)
        case "tf_crop_and_resize":
            return (np.linspace(start, end, count) if count > 1 else np.array([(start + end) / 2])) * (size - 1)
    raise node.refuse("coordinate_transformation_mode")


def _taps(node: Node, centres: Array, size: int, scale: float) -> tuple[Array, Array]:
    """Return the input positions that each output reads, and their weights, with a row for each output."""
    mode = node.attribute("mode", "nearest")
    if mode == "nearest":
        centres = centres.round(5)  # A scale in float32 is inexact, which must not decide a tie.
        nearest = {
            "round_prefer_floor": np.ceil(centres - 0.5),
            "round_prefer_ceil": np.floor(centres + 0.5),
            "floor": np.floor(centres),
            "ceil": np.ceil(centres),
        }[node.attribute("nearest_mode", "round_prefer_floor")]
        return nearest[:, None], np.ones((len(centres), 1))
    if mode not in ("linear", "cubic"):
        raise node.refuse("mode")
    shrink = min(scale, 1.0) if node.attribute("antialias") else 1.0
    reach = math.ceil((1 if mode == "linear" else 2) / shrink)
    positions = np.floor(centres)[:, None] + np.arange(1 - reach, reach + 1)
    distance = abs(positions - centres[:, None]) * shrink
    if mode == "linear":
        weights = np.maximum(1 - distance, 0)
    else:  # This is Keys' cubic kernel.
        a = node.attribute("cubic_coeff_a", -0.75)
        near, far = np.polyval([a + 2, -a - 3, 0, 1], distance), a * np.polyval([1, -5, 8, -4], distance)
        weights = np.select([distance <= 1, distance < 2], [near, far])
    if node.attribute("exclude_outside"):
        weights = weights * ((positions >= 0) & (positions < size))
    return positions, weights / weights.sum(axis=1, keepdims=True)
