"""Finds the workloads in a Relax module, with their epilogues, and replaces them with calls to tuned kernels."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pydantic import ValidationError
from tvm import relax

from tuner.models.layers import attention, formulas, norms, products, quantised
from tuner.models.layers.candidate import Candidate, Operand
from tuner.models.layers.translation import Translator
from tuner.models.passes.graph import Emit, Expr, Graph, dtype_of, is_constant, is_open, reshaped, rewrite, shape_of
from tuner.ops import Workload, parse_workload

Accept = Callable[[Workload], bool]


class Layer(NamedTuple):
    workload: Workload
    operands: tuple[Operand, ...]
    """The kernel's inputs, in the order in which its `main` takes them."""
    covered: tuple[Expr, ...]
    """The variables that the kernel computes. The last one is its output."""


Finder = Callable[[Any, Accept], list[Layer]]


def find_layers(module: Any, accept: Accept = lambda _: True) -> list[Layer]:
    """Find the operators that can be tuned, and give each the most fused workload that `accept` allows."""

    def candidates(graph: Graph, var: Expr, taken: set[Expr]) -> Iterator[Candidate]:
        yield from quantised.candidates(graph, var, taken)
        yield from products.candidates(graph, var, taken)
        yield from attention.candidates(graph, var)
        yield from norms.candidates(graph, var)

    return _choose(module, candidates, accept)


def find_formulas(module: Any, accept: Accept = lambda _: True) -> list[Layer]:
    """In a module whose other operators have been fused into TIR functions, find those that a formula can say."""
    translator = Translator(module)
    return _choose(module, lambda graph, var, _taken: formulas.candidates(translator, graph, var), accept)


def _choose(
    module: Any, candidates: Callable[[Graph, Expr, set[Expr]], Iterator[Candidate]], accept: Accept
) -> list[Layer]:
    """Take each variable's first candidate that is a valid workload and is accepted."""
    layers = []
    taken: set[Expr] = set()
    functions = filter(is_open, module.functions.values())
    for block in (block for function in functions for block in function.body.blocks):
        graph = Graph(block)
        for var in graph.calls if isinstance(block, relax.DataflowBlock) else ():
            for fields, operands, covered in () if var in taken else candidates(graph, var, taken):
                try:
                    workload = parse_workload(fields)
                except ValidationError:  # No kernel takes this dtype or size.
                    continue
                if workload.outputs[0].dtype == dtype_of(covered[-1]) and accept(workload) and _is_testable(workload):
                    layers.append(Layer(workload, operands, covered))
                    taken.update(covered)
                    break
    return layers


@functools.lru_cache(maxsize=1024)
def _is_testable(workload: Workload) -> bool:
    """A search fails if no test input gives a finite output, although the model's own values may."""
    return workload.why_untestable is None


def replace_layers(module: Any, layers: list[Layer], call: Callable[[Workload, list[Expr]], Expr]) -> Any:
    """Replace each layer with the expression that `call` builds from its workload and its inputs."""
    by_output = {layer.covered[-1]: layer for layer in layers}

    def rule(_graph: Graph, var: Expr, emit: Emit) -> Expr:
        if (layer := by_output.get(var)) is None:
            return None
        inputs = []
        for operand, tensor in zip(layer.operands, layer.workload.inputs, strict=True):
            value = operand()
            inputs.append(reshaped(value if is_constant(value) else emit(value), tensor.shape))
        return reshaped(emit(call(layer.workload, inputs)), shape_of(var))

    return rewrite(module, rule)
