"""Identifies the epilogue that the blocks after a matmul or convolution compute.

Front ends spell gelu or relu6 in many ways, over several blocks. So the blocks are evaluated at some sample points, and
the result is compared with that of each possible epilogue.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from service.reader.metaschedule.graph import Block, Node, UnsupportedError, linear

_SUMS = np.linspace(-9.0, 9.0, 37)
_ADDED = {"bias": np.sin(7 * _SUMS + 1), "residual": np.cos(3 * _SUMS)}
_erf = np.vectorize(math.erf)
_STEPS: dict[str, Callable[[Any], Any]] = {
    "bias": lambda x: x + _ADDED["bias"],
    "residual": lambda x: x + _ADDED["residual"],
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
}
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": np.divide,
    "Max": np.maximum,
    "Min": np.minimum,
}
_CALLS: dict[str, Callable[[Any], Any]] = {"erf": _erf, "exp": np.exp, "sigmoid": lambda x: 1 / (1 + np.exp(-x))}
_MOST_STEPS = 4


def epilogue_of(sums: Node, channel_axis: int, blocks: Sequence[Block]) -> tuple[str, ...]:
    """Return the epilogue's steps. `sums` is the buffer that the matmul or convolution writes."""
    refusal = UnsupportedError(f"what follows its product ({', '.join(b.name for b in blocks[:6])}) is no epilogue")
    values: dict[Node, Any] = {sums: _SUMS}
    unused = dict(_ADDED)

    def load(node: Node, block: Block) -> Any:
        buffer, shape = node.buffer, node.buffer.shape
        # Axes align at the right, as in broadcasting. Each one longer than 1 must be indexed as the output's is.
        places = {axis - len(shape) for axis, size in enumerate(shape) if size > 1}
        indices = list(node["indices"])
        if any(linear(indices[place]) != linear(block.indices[place]) for place in places):
            raise refusal
        if buffer not in values:
            per_channel = places <= {channel_axis - len(sums.shape)} and math.prod(shape) == sums.shape[channel_axis]
            name = "bias" if per_channel and "bias" in unused else "residual"
            if name not in unused or (name == "residual" and math.prod(shape) != math.prod(sums.shape)):
                raise refusal
            values[buffer] = unused.pop(name)
        return values[buffer]

    def evaluate(node: Node, block: Block) -> Any:
        if node.kind in _OPERATORS:
            return _OPERATORS[node.kind](evaluate(node["a"], block), evaluate(node["b"], block))
        if node.kind == "Call" and (function := _CALLS.get(node["op"].text.rpartition(".")[2])):
            return function(evaluate(next(iter(node["args"])), block))
        if node.kind == "Cast":
            return evaluate(node["value"], block)
        if node.kind == "BufferLoad":
            return load(node, block)
        if node.kind in ("IntImm", "FloatImm"):
            return node.number()
        raise refusal

    result = _SUMS
    with np.errstate(all="ignore"):
        for block in blocks:
            if block.reduced or block.buffer.shape != sums.shape:
                raise refusal
            result = values[block.buffer] = evaluate(block.value, block)
    names = [name for name in _STEPS if name not in unused]
    for steps in (steps for count in range(_MOST_STEPS + 1) for steps in itertools.permutations(names, count)):
        expected = _SUMS
        for step in steps:
            expected = _STEPS[step](expected)
        if np.allclose(result, expected, rtol=0, atol=1e-3):  # The tolerance allows for gelu's constant in float16.
            return steps
    raise refusal
