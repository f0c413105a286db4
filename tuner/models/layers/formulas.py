"""Finds the fused TIR functions that a formula can say, so that they are tuned like any other workload."""

import math
from collections.abc import Iterator

from tuner.models.layers.candidate import Candidate, given
from tuner.models.layers.translation import Translator
from tuner.models.passes.graph import Expr, Graph, shape_of

_FEWEST_ELEMENTS = 2048
"""A function that touches fewer elements than this takes a launch's time however it is scheduled."""


def candidates(translator: Translator, graph: Graph, var: Expr) -> Iterator[Candidate]:
    if (found := translator.translate(graph, var)) is None:
        return
    arguments = list(graph.calls[var].args[1].fields)
    if sum(math.prod(shape_of(each)) for each in (var, *arguments)) >= _FEWEST_ELEMENTS:
        yield Candidate(found.fields, tuple(given(arguments[place]) for place in found.places), (var,))
