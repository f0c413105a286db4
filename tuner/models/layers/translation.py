"""Translates TIR functions to formulas."""

import contextlib
import math
import re
from typing import Any, NamedTuple

import tvm
from tvm import relax, s_tir, tirx
from tvm.s_tir import dlight

from tuner.models.layers.spelling import SPELLINGS
from tuner.models.passes.graph import Expr, Graph, dtype_of
from tuner.ops.lib.notation.parser import MAX_AXES

_REDUCTIONS = {"Add": "sum", "Max": "max", "Min": "min"}
_FLOAT_TYPES = ("float32", "float16", "bfloat16")
_NUMBERS = ("IntImm", "FloatImm")
_STORED_TYPES = (*_FLOAT_TYPES, "int32", "int64", "bool")


class _UnsayableError(Exception):
    """The function does something that a formula cannot, such as a sort or a scatter."""


class Translation(NamedTuple):
    """A function as a formula, and what grouping needs to know of it."""

    fields: dict[str, Any]
    """The request for its workload."""
    places: list[int]
    """The place among the function's parameters of each of the formula's inputs."""
    reduces: bool
    only_moves: bool
    """Whether it only copies or casts elements."""
    is_view: bool
    steps: int
    """The iterations of its longest loop nest."""


class Translator:
    """Translates each function of one module once, however often it is called."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._known: dict[str, Translation | None] = {}

    def translate(self, graph: Graph, var: Expr) -> Translation | None:
        """Return the translation of the function that computes `var`, or None if a formula cannot say it."""
        call = graph.call(var, "call_tir")
        if call is None or len(call.args) != 2:
            return None
        if any(dtype_of(x) not in _STORED_TYPES or x.ty.ndim > MAX_AXES for x in (var, *call.args[1].fields)):
            return None
        if (name := call.args[0].name_hint) not in self._known:
            try:
                self._known[name] = _Formula(self._module[name]).translation()
            except _UnsayableError:
                self._known[name] = None
        return self._known[name]


def _inlined_blocks(schedule: Any) -> list[Any]:
    """Inline the blocks that only move elements or are read once. Inlining the others would repeat their text."""
    if (found := dlight.normalize_prim_func(schedule)) is None:
        raise _UnsayableError
    kept = [found[-1].block_rv]
    for each in reversed(found[:-1]):
        store = schedule.get(each.block_rv).body
        if not isinstance(store, tirx.BufferStore):
            raise _UnsayableError
        reads = sum(load.source.same_as(store.buffer) for block in kept for load in _loads(schedule.get(block).body))
        if each.is_injective() and (reads == 1 or _is_move(store.value)):
            with contextlib.suppress(s_tir.ScheduleError):
                schedule.compute_inline(each.block_rv)
                continue
        kept.insert(0, each.block_rv)
    return [schedule.get(block) for block in kept]


def _loads(statement: Any) -> list[Expr]:
    """List a statement's loads, once for each time that its text has them."""
    if isinstance(statement, tirx.BufferStore):
        return _loads(statement.value)
    own = [statement] if isinstance(statement, tvm.ir.TensorLoad) else []
    return own + [load for part in _parts(statement) for load in _loads(part)]


def _parts(expr: Expr) -> list[Expr]:
    """Return an expression's operands, in order."""
    match type(expr).__name__:
        case "TensorLoad":
            return list(expr.indices)
        case "Call":
            return list(expr.args)
        case "Cast":
            return [expr.value]
        case "Select":
            return [expr.condition, expr.true_value, expr.false_value]
    return [getattr(expr, side) for side in "ab" if hasattr(expr, side)]


def _is_move(expr: Expr) -> bool:
    """Return whether an expression is an element or a number, or a choice among those by the indices alone."""
    if _operation(expr) in ("Select", "if_then_else"):
        condition, *choices = _parts(expr)
        return not _loads(condition) and all(map(_is_move, choices))
    return _is_move(expr.value) if _operation(expr) == "Cast" else _operation(expr) in ("TensorLoad", *_NUMBERS)


def _operation(expr: Expr) -> str:
    kind = type(expr).__name__
    return str(expr.op.name).rpartition(".")[2] if kind == "Call" else kind


class _Formula:
    """One function's blocks as lines. Its tensors and indices are numbered, so equal functions are one workload."""

    def __init__(self, function: Any) -> None:
        schedule = s_tir.Schedule(function)
        self._function, self._blocks = function, _inlined_blocks(schedule)
        *self._parameters, self._output = schedule.mod["main"].params
        self._tensors: dict[Any, str] = {}
        self._inputs: dict[str, int] = {}
        self._indices: dict[Any, str] = {}
        self._extents: dict[str, int] = {}
        self._analyzer = tvm.sym.Analyzer()
        self._lines = [self._line(block) for block in self._blocks]

    def translation(self) -> Translation:
        buffers = {name: self._parameters[place] for name, place in self._inputs.items()}
        if self._output not in self._tensors or not buffers:
            raise _UnsayableError
        dtypes = [str(buffer.dtype) for buffer in (self._output, *buffers.values())]
        fields = {
            "op": "formula",
            "dtype": next((dtype for dtype in dtypes if dtype in _FLOAT_TYPES), "float32"),
            "inputs": {
                name: {"shape": [int(size) for size in buffer.shape] or [1], "dtype": str(buffer.dtype)}
                for name, buffer in buffers.items()
            },
            "define": self._lines,
            "outputs": [{"name": self._tensors[self._output], "dtype": dtypes[0]}],
            "extents": self._extents,
        }
        only_moves = all(_is_move(block.body.value) for block in self._blocks)
        kinds = {(str(each.dtype), math.prod(map(int, each.shape))) for each in (self._output, *buffers.values())}
        return Translation(
            fields,
            list(self._inputs.values()),
            reduces=any(block.init is not None for block in self._blocks),
            only_moves=only_moves,
            is_view=only_moves and len(kinds) == 1 and relax.analysis.has_reshape_pattern(self._function),
            steps=max(math.prod(int(axis.dom.extent) for axis in block.iter_vars) for block in self._blocks),
        )

    def _line(self, block: Any) -> str:
        store = block.body
        if not isinstance(store, tirx.BufferStore) or store.buffer in self._tensors:
            raise _UnsayableError
        for axis in block.iter_vars:
            self._analyzer.bind(axis.var, axis.dom)
        left = [
            self._stored_index(block, index, int(size))
            for index, size in zip(store.indices, store.buffer.shape, strict=True)
        ]
        summed = [axis for axis in block.iter_vars if axis.var not in self._indices and int(axis.dom.extent) > 1]
        self._indices |= {axis.var: self._new_index(int(axis.dom.extent)) for axis in summed}
        if block.init is None and not summed:
            right = self._spell(store.value)
        else:
            right = self._reduction(store, [self._indices[axis.var] for axis in summed])
        name = self._tensors[store.buffer] = f"y{len(self._tensors) - len(self._inputs)}"
        return f"{name}[{', '.join(left or [self._new_index(1)])}] = {right}"

    def _stored_index(self, block: Any, index: Expr, size: int) -> str:
        """A line defines a whole tensor, so each axis longer than 1 must be written by a loop of its own."""
        name = self._new_index(size)
        if size > 1:
            axis = next((axis for axis in block.iter_vars if axis.var.same_as(index)), None)
            if axis is None or int(axis.dom.extent) != size or index in self._indices:
                raise _UnsayableError
            self._indices[index] = name
        return name

    def _new_index(self, extent: int) -> str:
        name = f"i{len(self._extents)}"
        self._extents[name] = extent
        return name

    def _reduction(self, store: Any, summed: list[str]) -> str:
        kind, so_far = _REDUCTIONS.get(type(store.value).__name__), getattr(store.value, "a", None)
        if kind is None or not isinstance(so_far, tvm.ir.TensorLoad) or not so_far.source.same_as(store.buffer):
            raise _UnsayableError
        term = self._spell(store.value.b)
        if not set(summed) <= set(re.findall(r"i\d+", term)):
            raise _UnsayableError
        return f"{kind}({term})" if summed else term

    def _spell(self, expr: Expr) -> str:
        operation = _operation(expr)
        if operation == "TensorLoad":
            name = self._tensor(expr.source)
            return f"{name}[{', '.join(self._spell(self._analyzer.simplify(each)) for each in expr.indices) or '0'}]"
        if operation == "Var":
            return self._indices.get(expr, "0")  # The loops that have no name have one step.
        if operation in _NUMBERS:
            return _spell_number(expr)
        if operation == "Cast":
            return self._cast(expr.value, _type_of(expr))
        if operation not in SPELLINGS or (operation == "Div" and _type_of(expr) not in _FLOAT_TYPES):
            raise _UnsayableError
        return SPELLINGS[operation].format(*map(self._spell, _parts(expr)))

    def _cast(self, value: Expr, dtype: str) -> str:
        """A formula computes in float32 and rounds only its outputs, so a cast between float types is dropped."""
        source, text = _type_of(value), self._spell(value)
        if dtype == "bool":
            return f"({text} != 0)"
        if source == "bool":
            return f"where({text}, 1.0, 0.0)" if dtype in _FLOAT_TYPES else f"where({text}, 1, 0)"
        if dtype in _FLOAT_TYPES:
            return text if source in _FLOAT_TYPES else f"(1.0 * {text})"
        if (source, dtype) == ("int32", "int64"):
            return text
        raise _UnsayableError

    def _tensor(self, buffer: Any) -> str:
        if buffer not in self._tensors:
            places = [place for place, each in enumerate(self._parameters) if each.same_as(buffer)]
            if not places:
                raise _UnsayableError
            name = self._tensors[buffer] = f"x{len(self._inputs)}"
            self._inputs[name] = places[0]
        return self._tensors[buffer]


def _type_of(expr: Expr) -> str:
    return str(expr.ty.dtype)


def _spell_number(number: Expr) -> str:
    value = number.value
    if _type_of(number) == "bool":
        return "(0 == 0)" if value else "(0 != 0)"
    if _type_of(number) == "float64" or value != value:
        raise _UnsayableError
    return f"({value!r})"
