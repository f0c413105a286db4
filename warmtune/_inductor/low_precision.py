"""Finds the products that language models are served with: FP8 with scales, and those of a mixture of experts."""

import math
from typing import Any

from warmtune._inductor.epilogues import with_epilogue
from warmtune._inductor.nodes import Node, Size, arguments_of, is_constant, same, same_shape, shape_of
from warmtune._inductor.swap import Operand, Swap, UnservedError, shared_dtype

_BLOCK = 128


def find_scaled(node: Node, taken: set[Node]) -> Swap:
    """Describe `torch._scaled_mm`, with its epilogue."""
    a, b, a_scale, b_scale = node.args[:4]
    given = arguments_of(node)
    (m, n), k = shape_of(node), shape_of(a)[1]
    if given["scale_result"] is not None:
        raise UnservedError("it scales its result")
    shared_dtype(a, b, allowed=("float8_e4m3fn",))
    shared_dtype(a_scale, b_scale, allowed=("float32",))
    scaling, scales = _scales(a_scale, b_scale, m, n, k)
    workload: dict[str, Any] = {"op": "scaled_matmul", "m": m, "n": n, "k": k, "operands": "float8_e4m3"}
    workload |= {"scaling": scaling, "dtype": shared_dtype(node)}
    if is_constant(b) and is_constant(b_scale):
        workload["constant_weights"] = True
    operands = {"a": Operand(a), "b": Operand(b, order=(1, 0)), **scales}
    if (bias := given["bias"]) is not None:
        shared_dtype(bias, node)
        workload["epilogue"], operands["bias"] = ["bias"], Operand(bias, shape=(n,))
    swap = Swap(workload=workload, operands=operands, shape=(m, n), result=node, rivals=(node,))
    return with_epilogue(swap, -1, taken)


def _scales(a_scale: Node, b_scale: Node, m: Size, n: Size, k: Size) -> tuple[str, dict[str, Operand]]:
    """Tell from the scales' shapes what each scale covers, as PyTorch does."""
    shapes = (*shape_of(a_scale), *shape_of(b_scale))
    if same(math.prod(shapes), 1):
        return "tensor", {"a_scale": Operand(a_scale, shape=(1,)), "b_scale": Operand(b_scale, shape=(1,))}
    if same_shape(shapes, (m, 1, 1, n)):
        return "row", {"a_scale": Operand(a_scale, shape=(m,)), "b_scale": Operand(b_scale, shape=(n,))}
    k_blocks, n_blocks = ((size + _BLOCK - 1) // _BLOCK for size in (k, n))
    if same_shape(shapes, (m, k_blocks, k_blocks, n_blocks)):
        return "block", {"a_scale": Operand(a_scale), "b_scale": Operand(b_scale, order=(1, 0))}
    raise UnservedError("its scales are not for whole tensors, for rows, or for blocks of 1×128 and 128×128")


def find_grouped(node: Node) -> Swap:
    """Describe `torch._grouped_mm`, where the groups share out the rows of its first operand."""
    a, b = node.args[:2]
    given = arguments_of(node)
    if (len(shape_of(a)), len(shape_of(b))) != (2, 3) or given["offs"] is None or given["bias"] is not None:
        raise UnservedError("it is not a matrix of rows times one matrix for each group")
    (m, n), (groups, k, _) = shape_of(node), shape_of(b)
    workload = {"op": "grouped_matmul", "groups": groups, "m": m, "n": n, "k": k, "dtype": shared_dtype(a, b, node)}
    if is_constant(b):
        workload["constant_weights"] = True
    operands = {"a": Operand(a), "b": Operand(b, order=(0, 2, 1)), "ends": Operand(given["offs"])}
    return Swap(workload=workload, operands=operands, shape=(m, n), result=node, rivals=(node,))
