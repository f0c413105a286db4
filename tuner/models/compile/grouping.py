"""Decides which of the operators that a formula can say share a kernel.

Relax's own `FuseOps` stops at every reduction and gather, and stores any value that two kernels read, even a cast.
Here a value is stored only if something other than a formula reads it, or if computing it again would cost more.
"""

import math
from collections.abc import Mapping
from typing import Any

from tvm import relax

from tuner.models.layers.translation import Translation, Translator
from tuner.models.passes.graph import Emit, Expr, Graph, dtype_of, main_graph, rewrite, shape_of
from tuner.ops.formula.fields import MAX_INPUTS, MAX_LINES
from warmtune._runtime.dtypes import DTYPES

_MOST_REPEATS = 2.5
"""How often the arithmetic for one element may be done. A 3×3 window at stride 2 reads each element 2.25 times."""


def group_formulas(module: Any) -> Any:
    """Make each group of operators a Relax function of its own, which `FuseTIR` turns into one TIR function."""
    graph, translator = main_graph(module), Translator(module)
    sayable = {var: found for var in graph.calls if (found := translator.translate(graph, var)) is not None}
    builder, calls = relax.BlockBuilder(module), {}
    for members in _Groups(graph, sayable).members.values():
        if len(members := _without_leading_views(graph, sayable, members)) > 1:
            arguments = list(dict.fromkeys(x for var in members for x in _operands(graph, var) if x not in members))
            telling = [var for var in members if not sayable[var].only_moves] or members
            name = "_".join(["fused", *dict.fromkeys(graph.calls[var].args[0].name_hint for var in telling)])
            calls[members[-1]] = relax.Call(builder.add_func(_function(graph, members, arguments), name), arguments)

    def rule(_graph: Graph, var: Expr, _emit: Emit) -> Expr:
        return calls.get(var)

    return rewrite(builder.get(), rule)


class _Groups:
    """Places each operator in the kernels of its readers or in one of its own, starting from the model's outputs."""

    def __init__(self, graph: Graph, sayable: Mapping[Expr, Translation]) -> None:
        self._graph, self._sayable = graph, sayable
        self.members: dict[Expr, list[Expr]] = {}
        """The operators of each kernel in the order of running, by the value that the kernel stores."""
        self._kernels: dict[Expr, list[Expr]] = {}
        self._repeats: dict[Expr, float] = {}
        for var in reversed(sayable):
            self._place(var)

    def _place(self, var: Expr) -> None:
        graph, found = self._graph, self._sayable[var]
        readers = [user for user in graph.users(var) if self._kernels.get(user)]
        kernels = list(dict.fromkeys(kernel for user in readers for kernel in self._kernels[user]))
        repeats = max((self._repeats[user] * self._reads_of_each(user, var) for user in readers), default=1.0)
        is_needed_whole = len(readers) < graph.uses(var)
        is_worthwhile = len(kernels) == 1 and not is_needed_whole
        is_worthwhile &= repeats <= _MOST_REPEATS or found.reduces or (found.only_moves and not self._narrows(var))
        if not (is_worthwhile or self._is_free(var)) or not all(self._has_room(kernel, var) for kernel in kernels):
            kernels, repeats, is_needed_whole = [], 1.0, True
        if is_needed_whole and found.is_view and isinstance(var, relax.DataflowVar):
            kernels = []  # A view of a stored tensor costs nothing.
        elif is_needed_whole:
            kernels.append(var)
        self._kernels[var], self._repeats[var] = kernels, 1.0 if found.reduces else repeats
        for kernel in kernels:
            self.members.setdefault(kernel, []).insert(0, var)

    def _reads_of_each(self, user: Expr, var: Expr) -> float:
        """Return how often an operator reads each element of an operand.

        A broadcast counts once, since a formula can compute what many elements share in a stage of its own.
        """
        found, sizes = self._sayable[user], zip(shape_of(var)[::-1], shape_of(user)[::-1], strict=False)
        if not found.reduces and all(own in (1, theirs) for own, theirs in sizes):
            return 1.0
        operands = _operands(self._graph, user) if found.only_moves else [var]
        return max(found.steps / sum(math.prod(shape_of(each)) for each in operands), 1.0)

    def _is_free(self, var: Expr) -> bool:
        """Return whether reading the operator's operand costs no more than reading its result."""
        return self._sayable[var].only_moves and len(_operands(self._graph, var)) == 1 and not self._narrows(var)

    def _narrows(self, var: Expr) -> bool:
        return DTYPES[dtype_of(var)].bits < DTYPES[dtype_of(_operands(self._graph, var)[0])].bits

    def _has_room(self, kernel: Expr, var: Expr) -> bool:
        members = {var, *self.members[kernel]}
        inputs = {x for each in members for x in _operands(self._graph, each)} - members
        return len(members) <= MAX_LINES and len(inputs) <= MAX_INPUTS


def _operands(graph: Graph, var: Expr) -> list[Expr]:
    return list(graph.calls[var].args[1].fields)


def _without_leading_views(graph: Graph, sayable: Mapping[Expr, Translation], members: list[Expr]) -> list[Expr]:
    """Leave out the reshapes of stored tensors, so that the formula reads those with plain subscripts."""
    kept: list[Expr] = []
    for var in members:
        if not sayable[var].is_view or _operands(graph, var)[0] in set(kept):
            kept.append(var)
    return kept


def _function(graph: Graph, members: list[Expr], arguments: list[Expr]) -> Any:
    parameters = [relax.Var(f"x{place}", each.ty) for place, each in enumerate(arguments)]
    builder, values = relax.BlockBuilder(), dict(zip(arguments, parameters, strict=True))
    builder._begin_dataflow_block()
    for var in members:
        call = graph.calls[var]
        operands = relax.Tuple([values[each] for each in _operands(graph, var)])
        values[var] = builder.emit(relax.Call(call.op, [call.args[0], operands], call.attrs, call.ty_args))
    result = builder.emit_output(values[members[-1]])
    body = builder.normalize(relax.SeqExpr([builder._end_block()], result))
    return relax.Function(parameters, body, result.ty).with_attr("Primitive", True)
