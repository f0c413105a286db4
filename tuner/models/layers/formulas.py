"""Reads the TIR functions that Relax has fused as formulas, so that they are tuned like any other workload."""

import math
import re
from collections.abc import Iterator
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.s_tir import dlight

from tuner.models.layers.candidate import Candidate, given
from tuner.models.passes.graph import Expr, Graph, dtype_of, shape_of

_FEWEST_ELEMENTS = 2048
"""A function that touches fewer elements than this takes a launch's time however it is scheduled."""
_BINARY = {
    **{"Add": "({} + {})", "Sub": "({} - {})", "Mul": "({} * {})", "FloorDiv": "({} // {})", "FloorMod": "({} % {})"},
    **{
        "EQ": "({} == {})",
        "NE": "({} != {})",
        "LT": "({} < {})",
        "LE": "({} <= {})",
        "GT": "({} > {})",
        "GE": "({} >= {})",
    },
    **{"And": "({} and {})", "Or": "({} or {})", "Min": "minimum({}, {})", "Max": "maximum({}, {})"},
}
_CALLS = {
    **{
        name: name + "({})" for name in ("exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sin", "cos", "floor", "sigmoid")
    },
    **{"fabs": "abs({})", "pow": "({} ** {})", "isnan": "({0} != {0})", "if_then_else": "where({}, {}, {})"},
}
_REDUCTIONS = {"Add": "sum", "Max": "max", "Min": "min"}
_FLOAT_TYPES = ("float32", "float16", "bfloat16")


class _UnsayableError(Exception):
    """The function does something that a formula cannot, such as a sort or a scatter."""


class Translator:
    """Translates each function of one module once, however often it is called."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._known: dict[str, tuple[dict[str, Any], list[int]] | None] = {}

    def candidates(self, graph: Graph, var: Expr) -> Iterator[Candidate]:
        call = graph.call(var, "call_tir")
        if call is None or not dtype_of(var) or len(call.args) != 2:
            return
        name, arguments = call.args[0].name_hint, list(call.args[1].fields)
        if (
            not all(map(dtype_of, arguments))
            or sum(math.prod(shape_of(each)) for each in (var, *arguments)) < _FEWEST_ELEMENTS
        ):
            return
        if name not in self._known:
            try:
                self._known[name] = _Formula(self._module[name]).request()
            except _UnsayableError:
                self._known[name] = None
        if found := self._known[name]:
            yield Candidate(found[0], tuple(given(arguments[place]) for place in found[1]), (var,))


class _Formula:
    """One function's blocks as lines. Its tensors and indices are numbered, so equal functions are one workload."""

    def __init__(self, function: Any) -> None:
        schedule = s_tir.Schedule(function)
        if (blocks := dlight.normalize_prim_func(schedule)) is None:
            raise _UnsayableError
        blocks = [schedule.get(each.block_rv) for each in dlight.try_inline(schedule, blocks)]
        *self._parameters, self._output = schedule.mod["main"].params
        self._tensors: dict[Any, str] = {}
        self._inputs: dict[str, int] = {}
        self._indices: dict[Any, str] = {}
        self._extents: dict[str, int] = {}
        self._analyzer = tvm.sym.Analyzer()
        self._lines = [self._line(block) for block in blocks]

    def request(self) -> tuple[dict[str, Any], list[int]]:
        """Return the fields of the workload, and the place among the function's parameters of each of its inputs."""
        buffers = {name: self._parameters[place] for name, place in self._inputs.items()}
        if self._output not in self._tensors:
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
        return fields, list(self._inputs.values())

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
        kind = type(expr).__name__
        if kind == "TensorLoad":
            name = self._tensor(expr.source)
            return f"{name}[{', '.join(self._spell(self._analyzer.simplify(each)) for each in expr.indices) or '0'}]"
        if kind == "Var":
            return self._indices.get(expr, "0")  # The loops that have no name have one step.
        if kind in ("IntImm", "FloatImm"):
            return _spell_number(expr)
        if kind in _BINARY or (kind == "Div" and _type_of(expr) in _FLOAT_TYPES):
            return _BINARY.get(kind, "({} / {})").format(self._spell(expr.a), self._spell(expr.b))
        if kind == "Cast":
            return self._cast(expr.value, _type_of(expr))
        if kind == "Not":
            return f"(not {self._spell(expr.a)})"
        if kind == "Select":
            return f"where({', '.join(map(self._spell, (expr.condition, expr.true_value, expr.false_value)))})"
        if kind == "Call" and (spelling := _CALLS.get(str(expr.op.name).rpartition(".")[2])):
            return spelling.format(*map(self._spell, expr.args))
        raise _UnsayableError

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
