"""The right outputs of a formula, at a sample of places. It follows the lines as written, and knows nothing of stages.

A defined tensor is evaluated only at the elements that the sample needs, and long reductions go piece by piece, so
neither time nor memory follows the size of the tensors.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tuner.arrays import Array
from tuner.ops.formula.equations import Definition, Equations
from tuner.ops.lib.notation import estimates
from tuner.ops.lib.notation.estimates import BoundedAnswers, Estimate
from tuner.ops.lib.notation.nodes import Node, index, is_reduction, reads, rewrite, walk
from tuner.ops.lib.sampling import Block, Sampler
from warmtune._runtime.signature import Tensor

SAMPLE_WORK = 2**23
"""About how many operations the sample of one output may take."""
_SAMPLED_OUTPUTS = 4096
_PIECE = 2**15
"""The terms that are evaluated at once."""
_REMEMBERED = 2**21
"""The most results of one reduction that are kept."""
_REMEMBERED_OF_A_MAP = 4 * _PIECE
"""A map's elements are kept only for the neighbouring reads of one piece. Sorting more costs more than it saves."""


class Reference:
    """Evaluates a formula on some inputs. With `most_terms`, longer reductions are only estimated, from that many."""

    def __init__(self, equations: Equations, inputs: Mapping[str, Block], most_terms: float = math.inf) -> None:
        self._equations, self._inputs, self._most_terms = _with_reductions_apart(equations), inputs, most_terms
        self._remembered: dict[str, tuple[Array, ...]] = {}

    def answers(self, output: Tensor, sampler: Sampler, work: int = SAMPLE_WORK) -> BoundedAnswers:
        counts = _sample_counts(self._equations, output.name, work * (1 + sampler.thorough), self._most_terms)
        picks = [sampler.pick(size, count) for size, count in zip(output.shape, counts, strict=True)]
        places = _flat(np.ix_(*picks), output.shape).reshape(-1)
        return estimates.answers(places, self._elements(output.name, places), output.dtype)

    def _elements(self, tensor: str, places: Array) -> Estimate:
        """Elements of a defined tensor, by their flat places. Each is computed once."""
        known = self._remembered.get(tensor, ())
        missing = _distinct(places)
        if known:
            missing = missing[known[0][np.searchsorted(known[0], missing).clip(max=known[0].size - 1)] != missing]
        if missing.size:
            pieces = [self._compute(tensor, missing[at : at + _PIECE]) for at in range(0, missing.size, _PIECE)]
            merged = [np.concatenate(column) for column in zip(*pieces, *[known] * bool(known), strict=True)]
            order = np.argsort(merged[0], kind="stable")
            known = tuple(column[order] for column in merged)
            most = _REMEMBERED if is_reduction(self._equations.definitions[tensor].value) else _REMEMBERED_OF_A_MAP
            self._remembered[tensor] = known if order.size <= most else ()
        rows = np.searchsorted(known[0], places)
        return Estimate(known[1][rows], known[2][rows])

    def _compute(self, tensor: str, places: Array) -> tuple[Array, ...]:
        """The places, their values and their errors."""
        indices, value = self._equations.definitions[tensor]
        at = self._coordinates(indices, places)
        found = self._reduce(value, at, places.size) if is_reduction(value) else self._evaluate(value, at, {})
        return np.broadcast_arrays(places, *found)

    def _reduce(self, node: Node, at: Mapping[str, Array], size: int) -> Estimate:
        """A reduction at each of `size` places."""
        count = self._equations.count(node.detail)
        taken = int(min(count, self._most_terms))

        def pieces(rows: slice) -> Iterator[Estimate]:
            outer = {name: values[rows, None] for name, values in at.items()}
            for first in range(0, taken, _PIECE):
                terms = np.arange(first, min(first + _PIECE, taken))[None] * (count // taken)
                value, error = self._evaluate(node.args[0], outer | self._coordinates(node.detail, terms), {})
                yield Estimate(np.broadcast_to(value, (len(range(size)[rows]), terms.size)), error)

        step = max(_PIECE // taken, 1)
        bands = (
            estimates.reduce(node, pieces(slice(row, row + step)), count, count / taken) for row in range(0, size, step)
        )
        return Estimate(*map(np.concatenate, zip(*bands, strict=True)))

    def _coordinates(self, indices: Sequence[str], places: Array) -> dict[str, Array]:
        shape = [self._equations.extents[name] for name in indices]
        return dict(zip(indices, np.unravel_index(places, shape), strict=True)) if indices else {}

    def _evaluate(self, root: Node, at: Mapping[str, Array], shared: dict[object, tuple[Estimate, object]]) -> Estimate:
        """`shared` holds the defined tensors that were read at these very indices, so that each is evaluated once."""
        equations = self._equations

        def leaf(node: Node, subscripts: list[Estimate]) -> Estimate:
            if node.op != "read":
                return Estimate(at[node.detail] if node.op == "index" else np.asarray(equations.extents[node.detail]))
            tensor, shape = node.detail, equations.shape(node.detail)
            if not all(_is_surely_inside(a, n, equations.extents) for a, n in zip(node.args, shape, strict=True)):
                return self._guarded_read(node, subscripts)
            coordinates = [subscript.value for subscript in subscripts]
            if tensor in equations.inputs or is_reduction(equations.definitions[tensor].value):
                return self._read(tensor, coordinates)
            key = (tensor, *(arg if arg.op == "number" else id(at[arg.detail]) for arg in node.args))
            if key not in shared:
                indices, value = equations.definitions[tensor]
                inner = dict(zip(indices, coordinates, strict=True))
                shared[key] = self._evaluate(value, inner, shared), inner  # Kept, so that no id is used again.
            return shared[key][0]

        return estimates.evaluate(root, leaf)

    def _guarded_read(self, node: Node, subscripts: Sequence[Estimate]) -> Estimate:
        tensor, shape = node.detail, self._equations.shape(node.detail)
        clipped = [np.clip(subscript.value, 0, size - 1) for subscript, size in zip(subscripts, shape, strict=True)]
        inside = functools.reduce(np.logical_and, map(np.equal, clipped, (each.value for each in subscripts)))
        fill = estimates.constant(self._equations.fill.get(tensor, 0))
        value, error = estimates.choose(Estimate(inside), self._read(tensor, clipped), fill)
        return Estimate(value, np.where(sum(subscript.error for subscript in subscripts), np.inf, error))

    def _read(self, tensor: str, coordinates: Sequence[Array]) -> Estimate:
        places = _flat(coordinates, self._equations.shape(tensor))
        return Estimate(self._inputs[tensor].at(places)) if tensor in self._inputs else self._elements(tensor, places)


@functools.lru_cache(maxsize=256)
def _with_reductions_apart(equations: Equations) -> Equations:
    """The same formula with each reduction on a line of its own, where it is evaluated once for each of its values."""
    definitions: dict[str, Definition] = {}

    def apart(node: Node) -> Node:
        if not is_reduction(node):
            return node
        definitions.setdefault(repr(node), Definition(node.indices, node))
        return Node("read", node.kind, map(index, node.indices), repr(node))

    for tensor, (indices, value) in equations.definitions.items():
        inside = value.with_args(rewrite(arg, apart) for arg in value.args)
        definitions[tensor] = Definition(indices, inside)
    return dataclasses.replace(equations, definitions=definitions)


def _distinct(places: Array) -> Array:
    """The places in order, each once. `np.unique` hashes them, which takes many times as long as sorting."""
    ordered = np.sort(places, axis=None)
    return np.extract(np.diff(ordered, prepend=-1), ordered)


def _is_surely_inside(subscript: Node, size: int, extents: Mapping[str, int]) -> bool:
    if subscript.op == "number":
        return bool(0 <= subscript.detail < size)
    return subscript.op == "index" and extents[subscript.detail] <= size


def _flat(coordinates: Sequence[Array], shape: Sequence[int]) -> Array:
    place = np.zeros((), np.int64)
    for coordinate, size in zip(coordinates, shape, strict=True):
        place = place * size + coordinate
    return np.asarray(place)


def _sample_counts(equations: Equations, output: str, work: int, most_terms: float) -> list[int]:
    """How many places to pick along each axis: at least both ends, and as many more as `work` allows."""
    shape = equations.shape(output)
    counts = [min(size, 2) for size in shape]
    growing = list(range(len(shape)))
    while growing:
        axis = growing.pop()
        wider = [
            min(size, count + (count + 1) // 2 * (at == axis))
            for at, (size, count) in enumerate(zip(shape, counts, strict=True))
        ]
        fits = math.prod(wider) <= _SAMPLED_OUTPUTS and sample_work(equations, output, wider, most_terms) <= work
        if fits and wider != counts:
            counts, growing = wider, [axis, *growing]
    return counts


def sample_work(equations: Equations, output: str, counts: Sequence[int], most_terms: float = math.inf) -> float:
    """About how many operations it takes to evaluate an output at `counts` places along each of its axes."""
    equations = _with_reductions_apart(equations)
    needed, work = {output: list(counts)}, 0.0
    for tensor, definition in reversed(list(equations.definitions.items())):
        if tensor not in needed:
            continue
        taken = {**equations.extents, **dict(zip(definition.indices, needed[tensor], strict=True))}
        operations, all_reads = _outline(definition.value)
        terms = min(equations.count(definition.value.detail), most_terms) if is_reduction(definition.value) else 1
        work += math.prod(needed[tensor]) * terms * operations
        for read in all_reads:
            if read.detail in equations.definitions:
                spans = (math.prod(taken[name] for name in subscript.indices) for subscript in read.args)
                reach = map(min, spans, equations.shape(read.detail))
                needed[read.detail] = list(map(max, reach, needed.get(read.detail, [1] * len(read.args))))
    return work


@functools.lru_cache(maxsize=256)
def _outline(value: Node) -> tuple[int, list[Node]]:
    """The number of operations in an expression, and its reads."""
    return 1 + sum(bool(node.args) for node in walk([value])), reads(value)
