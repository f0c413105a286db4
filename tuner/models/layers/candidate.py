"""One way in which a tuned kernel could compute a part of a graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tuner.models.passes.graph import Expr

Operand = Callable[[], Expr]
"""A function that makes a kernel's argument on demand, since transposing weights for every candidate is too slow."""


class Candidate(NamedTuple):
    fields: dict[str, Any]
    """The request for its workload, which may turn out not to be valid."""
    operands: tuple[Operand, ...]
    """The kernel's inputs, in the operator's order."""
    covered: tuple[Expr, ...]
    """The variables that the kernel computes. The last one is its output."""


def given(expr: Expr) -> Operand:
    return lambda: expr
