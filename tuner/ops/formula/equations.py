"""A whole formula, parsed and checked: its tensors, its definitions and the extent of each index."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tuner.ops.lib.notation.nodes import Node, index, is_reduction, walk
from tuner.ops.lib.notation.parser import Known, Line, NotationError, parse_line
from warmtune._runtime.dtypes import DTYPES
from warmtune._runtime.signature import Tensor

MAX_OPERATIONS = 1024
MAX_REDUCTIONS = 32
MAX_WORK = 2**44
"""The operations that a formula may take, counted for every element that its lines define or reduce."""
_RESERVED = ("workspace", "packed")


class FormulaError(ValueError):
    """A fault in a formula, and the request's field that holds it."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class Definition(NamedTuple):
    indices: tuple[str, ...]
    value: Node


@dataclass(frozen=True, eq=False)
class Equations:
    inputs: Mapping[str, Tensor]
    """In the order in which they are passed."""
    definitions: Mapping[str, Definition]
    outputs: tuple[Tensor, ...]
    extents: Mapping[str, int]
    stated_extents: dict[str, int]
    """Those that the inputs' shapes do not imply."""
    fill: Mapping[str, float]
    """The value outside each tensor for which it is not 0. It is an `int` for a tensor of integers."""
    lines: tuple[str, ...]
    """The one spelling of each line."""

    def shape(self, tensor: str) -> tuple[int, ...]:
        if tensor in self.inputs:
            return self.inputs[tensor].shape
        return tuple(self.extents[name] for name in self.definitions[tensor].indices)

    def count(self, indices: Sequence[str]) -> int:
        """How many values these indices take together."""
        return math.prod(self.extents[name] for name in indices)

    @property
    def work(self) -> int:
        """The operations that it takes, if each is done once for every value of the indices on which it depends."""
        every = walk(definition.value for definition in self.definitions.values())
        operations = (node.args[0] if is_reduction(node) else node for node in every if node.args)
        written = sum(self.count(definition.indices) for definition in self.definitions.values())
        return max(written, sum(self.count(node.indices) for node in operations if node.indices))


def parse_equations(
    inputs: Sequence[Tensor],
    define: Sequence[str],
    outputs: Sequence[tuple[str | None, str]],
    extents: Mapping[str, int],
    fill: Mapping[str, float],
) -> Equations:
    """Raises `FormulaError`. An output is a name and a type, and the name None stands for the last tensor defined."""
    given = {tensor.name: tensor for tensor in inputs}
    known = {name: Known(len(t.shape), "float" if DTYPES[t.dtype].is_float else "int") for name, t in given.items()}
    lines = _parse_lines(define, known)
    read = dict.fromkeys(tensor for line in lines for tensor in line.tensors_read)
    if unused := [name for name in given if name not in read]:
        raise FormulaError("inputs", f"{unused[0]} is not read by any line")
    definitions = {line.tensor: Definition(line.indices, line.value) for line in lines}
    all_extents = _extents(lines, given, extents)
    results = _outputs(outputs, definitions, all_extents)
    for field, names in (("inputs", given), ("outputs", [tensor.name for tensor in results])):
        if taken := [name for name in names if name in _RESERVED]:
            raise FormulaError(field, f"the name {taken[0]} is kept for an argument of the library")
    in_order = {name: given[name] for name in read if name in given}
    spelling = tuple(line.text for line in lines)
    stated = _stated_extents(lines, given, all_extents)
    equations = Equations(in_order, definitions, results, all_extents, stated, _fill(fill, known), spelling)
    if equations.work > MAX_WORK:
        raise FormulaError("define", f"it takes {float(equations.work):.2g} operations; the limit is {MAX_WORK:.2g}")
    return equations


def _parse_lines(define: Sequence[str], known: dict[str, Known]) -> list[Line]:
    """Adds each defined tensor to `known`."""
    lines: list[Line] = []
    operations = reductions = 0
    for text in define:
        try:
            line = parse_line(text, known)
            nodes = walk([line.value])
            operations += sum(bool(node.args) for node in nodes)
            reductions += sum(map(is_reduction, nodes))
            if operations > MAX_OPERATIONS or reductions > MAX_REDUCTIONS:
                raise NotationError(
                    1, f"a formula may have {MAX_OPERATIONS:,} operations and {MAX_REDUCTIONS} reductions"
                )
        except NotationError as error:
            raise FormulaError("define", f"line {len(lines) + 1}, {error}") from None
        known[line.tensor] = Known(len(line.indices), line.value.kind)
        lines.append(line)
    return lines


def _fault(lines: Sequence[Line], line: Line, node: Node, cause: str) -> FormulaError:
    return FormulaError("define", f"line {lines.index(line) + 1}, column {line.columns[node]}: {cause}")


def _extents(lines: Sequence[Line], inputs: Mapping[str, Tensor], given: Mapping[str, int]) -> dict[str, int]:
    """An index that subscripts no input alone takes the extent of the defined axes that it subscripts alone."""
    used = {node.detail: line for line in reversed(lines) for node in line.columns if node.op == "index"}
    if unknown := [name for name in given if name not in used]:
        raise FormulaError("extents", f"{unknown[0]} is not an index of the formula")
    extents = dict(given)
    extents |= _implied(lines, {name: tensor.shape for name, tensor in inputs.items()}, extents)
    for line in lines:
        if all(name in extents for name in line.indices):
            extents |= _implied(lines, {line.tensor: tuple(extents[name] for name in line.indices)}, extents)
    for name, line in reversed(used.items()):
        if name not in extents:
            cause = (
                f"{name} is a tensor, so it needs subscripts" if name in inputs else f"the index {name} has no extent"
            )
            raise _fault(lines, line, index(name), f"{cause}; an index that subscripts no input alone needs `extents`")
    return extents


def _implied(
    lines: Sequence[Line], shapes: Mapping[str, tuple[int, ...]], settled: Mapping[str, int]
) -> dict[str, int]:
    """The extents of the indices, other than the settled ones, that subscript an axis of these tensors alone."""
    found: dict[str, tuple[int, str]] = {}
    reads = ((line, node) for line in lines for node in line.columns if node.op == "read" and node.detail in shapes)
    for line, read in reads:
        for subscript, size in zip(read.args, shapes[read.detail], strict=True):
            if subscript.op == "index" and (name := subscript.detail) not in settled:
                first_size, first_tensor = found.setdefault(name, (size, read.detail))
                if size != first_size:
                    cause = (
                        f"the index {name} runs over {first_size} in {first_tensor}, but over {size} in {read.detail}"
                    )
                    raise _fault(lines, line, read, cause)
    return {name: size for name, (size, _) in found.items()}


def _stated_extents(lines: Sequence[Line], inputs: Mapping[str, Tensor], extents: Mapping[str, int]) -> dict[str, int]:
    seen: dict[Node, set[int]] = {}
    for read in (node for line in lines for node in line.columns if node.op == "read" and node.detail in inputs):
        for subscript, size in zip(read.args, inputs[read.detail].shape, strict=True):
            seen.setdefault(subscript, set()).add(size)
    return {name: extent for name, extent in sorted(extents.items()) if seen.get(index(name)) != {extent}}


def _outputs(
    outputs: Sequence[tuple[str | None, str]], definitions: Mapping[str, Definition], extents: Mapping[str, int]
) -> tuple[Tensor, ...]:
    tensors: dict[str, Tensor] = {}
    for given, dtype in outputs:
        name = given or list(definitions)[-1]
        if name not in definitions or name in tensors:
            raise FormulaError("outputs", f"{name} is {'listed twice' if name in tensors else 'not defined by a line'}")
        tensors[name] = Tensor(name, tuple(extents[each] for each in definitions[name].indices), dtype)
    return tuple(tensors.values())


def _fill(fill: Mapping[str, float], known: Mapping[str, Known]) -> dict[str, float]:
    for name, value in fill.items():
        if name not in known:
            raise FormulaError("fill", f"{name} is not a tensor of the formula")
        if known[name].kind == "int" and not (abs(value) < 2**53 and value == int(value)):
            raise FormulaError("fill", f"{name} holds integers, so its fill should be a whole number below 2**53")
    return {name: int(value) if known[name].kind == "int" else float(value) for name, value in fill.items() if value}
