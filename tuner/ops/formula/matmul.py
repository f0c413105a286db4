"""Recognises a formula that is a matmul with an epilogue, however it is spelt, so that tensor cores can serve it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import ValidationError

from tuner.ops.formula.equations import Equations
from tuner.ops.formula.stages import inlined
from tuner.ops.lib.notation.nodes import Node, as_float, number, reads, rewrite, walk
from tuner.ops.lib.notation.printer import function_text
from tuner.ops.matmul import Matmul


class AsMatmul(NamedTuple):
    matmul: Matmul
    names: dict[str, str]
    """The matmul's name for each of the formula's tensors."""


@functools.lru_cache(maxsize=256)
def as_matmul(equations: Equations) -> AsMatmul | None:
    (output, *others), definitions = equations.outputs, inlined(equations)
    if others or any(tensor.dtype != output.dtype for tensor in equations.inputs.values()):
        return None
    indices, value = definitions[output.name]
    defined = [read for read in reads(value) if read.detail in definitions]
    if len(defined) != 1 or (total := definitions[defined[0].detail]).value.op != "sum":
        return None
    (read,), (term,), over = defined, total.value.args, total.value.detail
    if term.op != "mul" or term.kind != "float" or term.args[0].detail == term.args[1].detail:
        return None
    out = tuple(name for name in indices if equations.extents[name] > 1)
    if tuple(arg.detail for arg in read.args if arg.op == "index") != total.indices or set(total.indices) != set(out):
        return None
    a, b = term.args
    found = (_arrange(equations, first, second, out, over) for first, second in ((a, b), (b, a)))
    # A vector times a matrix can be arranged both ways, and is best taken as one row.
    if not (arranged := min(filter(None, found), key=lambda each: each.matmul.m, default=None)):
        return None
    left = a if arranged.names[a.detail] == "a" else b
    columns = tuple(name for name in out if name not in left.indices)
    return _with_epilogue(equations, arranged, value, read, {columns: "bias", out: "residual"})


def _plain_indices(equations: Equations, read: Node) -> tuple[str, ...] | None:
    """The indices of a read of a whole input, without those of axes of size 1. None for any other node."""
    if read.op != "read" or read.detail not in equations.inputs:
        return None
    axes = [axis for axis in zip(read.args, equations.shape(read.detail), strict=True) if axis != (number(0), 1)]
    if all(arg.op == "index" and equations.extents[arg.detail] == size for arg, size in axes):
        return tuple(arg.detail for arg, _ in axes)
    return None


def _arrange(equations: Equations, a: Node, b: Node, out: tuple[str, ...], over: Sequence[str]) -> AsMatmul | None:
    """The matmul that takes these two reads as `a` and `b`, if their axes lie as one of its layouts has them."""
    of_a, of_b = _plain_indices(equations, a), _plain_indices(equations, b)
    if of_a is None or of_b is None:
        return None
    batch = tuple(name for name in out if name in of_a and name in of_b)
    m, n = (tuple(name for name in out if name in own and name not in batch) for own in (of_a, of_b))
    k = tuple(name for name in of_a if name in over)
    if out != batch + m + n or sorted(k) != sorted(over) or not (m or n):
        return None
    if of_a not in (batch + m + k, batch + k + m) or of_b not in (batch + k + n, batch + n + k):
        return None
    sizes = {field: equations.count(names) for field, names in {"batch": batch, "m": m, "n": n, "k": k}.items()}
    layout = {"transpose_a": of_a != batch + m + k, "transpose_b": of_b != batch + k + n}
    (output,) = equations.outputs
    matmul = Matmul.model_validate({"op": "matmul", "dtype": output.dtype, **sizes, **layout})
    return AsMatmul(matmul, {a.detail: "a", b.detail: "b", output.name: "out"})


def _with_epilogue(
    equations: Equations, product: AsMatmul, value: Node, total: Node, addends: dict[tuple[str, ...], str]
) -> AsMatmul | None:
    """Peel steps off the output's expression until the sum is left. `addends` names an input by its indices."""
    steps, names = list[str](), dict(product.names)

    def addend(node: Node) -> Node | None:
        return next((arg for arg in node.args if node.op == "add" and _plain_indices(equations, arg) in addends), None)

    def sized(node: Node) -> Node:
        if node.op == "extent":
            return number(equations.extents[node.detail])
        return as_float(node.args[0]) if node.op == "float" else node

    value = rewrite(value, sized)
    while value != total:
        if read := addend(value):
            if read.detail in names:
                return None
            names[read.detail] = step = addends[_plain_indices(equations, read) or ()]
            value = value.args[1 - value.args.index(read)]
        else:
            inner = next((node for node in reversed(walk([value])) if addend(node)), total)
            if (text := function_text(value, inner)) is None:
                return None
            step, value = text, inner
        steps.insert(0, step)
    try:
        matmul = Matmul.model_validate(product.matmul.model_dump() | {"epilogue": steps})
    except ValidationError:  # There are too many steps, or an addend comes twice.
        return None
    return AsMatmul(matmul, names) if len(names) == len(equations.inputs) + 1 else None
