"""Follows a tensor back through the operators that only move its elements, however an exporter has spelt them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tvm.relax import op

from tuner.models.passes.graph import Array, Expr, Graph, axes_of, both_ways, name_of, reshaped, scalar_of, shape_of


class View(NamedTuple):
    """A tensor that equals `scale * source.flat[places]`."""

    source: Expr
    places: Array
    scale: float = 1.0

    def moved(self, move: Callable[[Array], Array]) -> "View":
        return self._replace(places=move(self.places))

    def as_permutation(self) -> Expr:
        """The tensor without its scale, as one reshape and one transpose of the whole source, or None if it is not."""
        places = self.places
        if places.size != math.prod(shape_of(self.source)):
            return None
        steps = [places[(0,) * axis + (min(size - 1, 1),)].flat[0] for axis, size in enumerate(places.shape)]
        order = np.argsort(np.negative(steps), kind="stable")
        if not np.array_equal(places.transpose(order).reshape(-1), np.arange(places.size)):
            return None
        return op.permute_dims(reshaped(self.source, places.transpose(order).shape), np.argsort(order).tolist())


def unscaled(graph: Graph, expr: Expr) -> tuple[Expr, float] | None:
    """Return x and c if the expression is x times a constant c, and None otherwise."""
    quotient = graph.call(expr, "divide")
    candidates = [(x, scalar_of(factor)) for x, factor in both_ways(graph.call(expr, "multiply"))]
    if quotient is not None and (divisor := scalar_of(quotient.args[1])):
        candidates.append((quotient.args[0], 1 / divisor))
    return next(((x, factor) for x, factor in candidates if factor and shape_of(x) == shape_of(expr)), None)


def trace(graph: Graph, expr: Expr) -> View:
    """Return the expression as a view of the earliest tensor from which it only takes elements and scales them."""
    if scaled := unscaled(graph, expr):
        view = trace(graph, scaled[0])
        return view._replace(scale=view.scale * scaled[1])
    call, shape = (
        graph.call(expr, "reshape", "permute_dims", "broadcast_to", "repeat", "tile", "strided_slice"),
        shape_of(expr),
    )
    if call is None:
        return View(expr, np.arange(math.prod(shape), dtype=np.int32).reshape(shape))
    return trace(graph, call.args[0]).moved(lambda places: _move(call, places, shape))


def _move(call: Expr, places: Array, shape: tuple[int, ...]) -> Array:
    match name_of(call):
        case "permute_dims":
            return places.transpose(axes_of(call))
        case "broadcast_to":
            return np.broadcast_to(places, shape)
        case "repeat":
            axis = call.attrs.axis
            return np.repeat(places, int(call.attrs.repeats), None if axis is None else int(axis))
        case "tile":
            return np.tile(places, [int(count) for count in call.attrs.repeats])
        case "strided_slice":
            return places[slices_of(call)]
    return places.reshape(shape)


def slices_of(call: Expr) -> tuple[slice, ...]:
    """Return a `strided_slice` as Python's slices, one for each axis."""
    slices = [slice(None)] * call.args[0].ty.ndim
    for axis, *bounds in zip(*([int(field.value) for field in part.fields] for part in call.args[1:]), strict=True):
        slices[axis] = slice(*bounds)
    return tuple(slices)
