"""Chooses the test inputs of a formula, so that its outputs are finite and its gathers hit their tables."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tuner.arrays import Array
from tuner.ops.formula.equations import Equations
from tuner.ops.formula.ranges import Ranges
from tuner.ops.formula.reference import Reference
from tuner.ops.lib.draws import Between, Draw, Uniform
from tuner.ops.lib.notation.estimates import stored
from tuner.ops.lib.notation.nodes import COMPARISONS, Node, reads, walk
from tuner.ops.lib.sampling import Block, Sampler
from warmtune._runtime.dtypes import DTYPES

_FLOAT_DRAWS: tuple[Draw, ...] = (
    Uniform(),
    Between(0.25, 2),
    Between(0.05, 0.95),
    Uniform(0.1),
    Between(2, 10),
    Between(-2, -0.25),
    Between(0.001, 0.01),
    Between(100, 1000),
)
"""In the order in which they are preferred."""
_TRIAL_VALUES = 1021
_TRIAL_TERMS, _THOROUGH_TERMS = 2**8, 2**18
_TRIAL_WORK = 2**16
_CLEAR_GAIN = 0.02
_MOST_TRIALS = 64


@dataclass(frozen=True)
class ChosenDraw:
    """The draw of one input. It is chosen when values are first wanted, since that takes trial evaluations."""

    equations: Equations
    tensor: str
    repeats: ClassVar[bool] = True

    def __call__(self, dtype: str, count: int, rng: np.random.Generator) -> Array:
        return choose_draws(self.equations)[0][self.tensor](dtype, count, rng)


@functools.lru_cache(maxsize=64)
def choose_draws(equations: Equations) -> tuple[Mapping[str, Draw], bool]:
    """A draw for each input, and whether any output is finite with them."""
    draws, share = _search(equations, _TRIAL_TERMS)
    if not share:  # The terms that were skipped may be the ones that matter.
        draws, share = _search(equations, _THOROUGH_TERMS)
    return draws, share > 0


def _search(equations: Equations, most_terms: float) -> tuple[dict[str, Draw], float]:
    """Try each draw for all the float inputs at once, and then for each of them alone."""
    floats = [name for name, tensor in equations.inputs.items() if DTYPES[tensor.dtype].is_float]
    best = dict.fromkeys(floats, _FLOAT_DRAWS[0]) | _integer_draws(equations)
    best_share = _finite_share(equations, best, most_terms)
    groups = [floats, *([name] for name in floats if len(floats) > 1)]
    changes = [dict.fromkeys(group, draw) for group in groups for draw in _FLOAT_DRAWS]
    for change in changes[:_MOST_TRIALS]:
        if best_share > 1 - _CLEAR_GAIN:
            break
        if best | change != best:
            share = _finite_share(equations, best | change, most_terms)
            if share > best_share + min(best_share, _CLEAR_GAIN):
                best, best_share = best | change, share
    return best, best_share


def _finite_share(equations: Equations, draws: Mapping[str, Draw], most_terms: float) -> float:
    """The share of sampled outputs that are finite. One that has no bound counts for little."""
    rng = np.random.default_rng(0)
    blocks = {name: Block(draws[name](t.dtype, _TRIAL_VALUES, rng)) for name, t in equations.inputs.items()}
    reference, shares = Reference(equations, blocks, most_terms), []
    for output in equations.outputs:
        answers = reference.answers(output, Sampler(rng), _TRIAL_WORK)
        finite = np.isfinite(answers.values) & np.isfinite(stored(answers.values, output.dtype))
        shares.append(np.mean(finite * np.where(np.isfinite(answers.errors), 1, 0.1)))
    return float(np.mean(shares))


def _integer_draws(equations: Equations) -> dict[str, Draw]:
    """An integer input spans the axes that it subscripts and the indices that it is compared with, and a step more."""
    spans: dict[str, int] = {}
    ranges = Ranges(equations.extents)

    def note(expression: Node, span: int) -> None:
        for read in filter(lambda node: node.op == "read", walk([expression], lambda node: node.op == "read")):
            spans[read.detail] = max(spans.get(read.detail, 0), span)

    for tensor, definition in reversed(list(equations.definitions.items())):
        if tensor in spans:
            note(definition.value, spans[tensor])
        for node in walk([definition.value]):
            if node.op == "read":
                for subscript, size in zip(node.args, equations.shape(node.detail), strict=True):
                    note(subscript, size)
            elif node.op in COMPARISONS and node.args[0].kind == "int":
                for side, other in (node.args, node.args[::-1]):
                    if other.indices and not reads(other):
                        note(side, min(max(ranges[other][1] + 1, 1), 2**30))
    draws: dict[str, Draw] = {}
    for name, given in equations.inputs.items():
        if given.dtype == "bool":
            draws[name] = Between(0, 1)
        elif not DTYPES[given.dtype].is_float:
            span = spans.get(name)
            # In a small input, a value outside the table would leave little to check.
            draws[name] = (
                Between(-3, 12) if span is None else Between(-1, span) if given.size > 8 else Between(0, span - 1)
            )
    return draws
