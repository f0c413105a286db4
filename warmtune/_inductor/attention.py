"""Finds a graph's attention, with the copies around it that a kernel makes needless."""

import math
from dataclasses import replace
from typing import Any

from warmtune._inductor.nodes import (
    RESHAPES,
    Node,
    Size,
    arguments_of,
    aten,
    dtype_of,
    example_of,
    is_constant,
    is_tensor,
    is_view,
    lies_in,
    only_user,
    same,
    same_shape,
    shape_of,
    value_of,
)
from warmtune._inductor.swap import Operand, Swap, UnservedError, shared_dtype

OPERATORS = tuple(
    f"aten::_scaled_dot_product_{name}"
    for name in ("flash_attention", "efficient_attention", "cudnn_attention", "flash_attention_for_cpu")
)
_ORDERS = {"BHSD": (0, 1, 2, 3), "BSHD": (0, 2, 1, 3)}


def find_attention(node: Node) -> Swap:
    """Describe one of PyTorch's fused attention operators."""
    given = arguments_of(node)
    q, k, v = node.args[:3]
    results = [user for user in node.users if user.users]
    if len(results) != 1 or results[0].args[1] != 0:
        raise UnservedError("its backward pass needs the sums of its softmax")
    if given["dropout_p"]:
        raise UnservedError("it has dropout")
    if not _are_alike(k, v):
        raise UnservedError("its keys and values differ in shape")

    copies: tuple[Node, ...] = ()
    if (keys := _before_repeat(k)) and (values := _before_repeat(v)) and _are_alike(keys[0], values[0]):
        k, v, copies = keys[0], values[0], (*keys[1], *values[1])
    copies += tuple(each for each in dict.fromkeys((q, k, v)) if _is_own_copy(each))
    q, k, v = (each.args[0] if each in copies else each for each in (q, k, v))
    (batch, heads, q_len, head_dim), (kv_batch, kv_heads, kv_len, _) = shape_of(q), shape_of(k)
    if not same(batch, kv_batch):
        raise UnservedError("its keys are shared along the batch")
    workload: dict[str, Any] = {"op": "attention", "batch": batch, "heads": heads, "kv_heads": kv_heads, "q_len": q_len}
    workload |= {"head_dim": head_dim, "dtype": shared_dtype(q, k, v)}
    if not same(q_len, kv_len):
        workload["kv_len"] = kv_len
    if given["scale"] is not None:
        workload["scale"] = given["scale"]
    if given["is_causal"]:
        if not same(q_len, kv_len):
            raise UnservedError("it is causal from the first key, and has more or fewer keys than queries")
        workload["causal"] = True

    if (joint := _joint_projection(q, k, v)) is not None:
        layout, operands = "BSHD", {"qkv": joint}
        workload["joint_qkv"] = True
    else:
        layout = min(_ORDERS, key=lambda name: _copied_elements((q, k, v, results[0]), _ORDERS[name]))
        operands = {name: Operand(each, order=_ORDERS[layout]) for name, each in zip("qkv", (q, k, v), strict=True)}
    workload["layout"] = layout
    if (mask := given.get("attn_bias") or given.get("attn_mask")) is not None:
        operands["mask"], workload["mask"] = _mask(mask, kv_len)
        if shared_dtype(mask, allowed=(dtype_of(q), "float32")) != dtype_of(q):
            workload["float32_mask"] = True
    order = _ORDERS[layout]
    shape = tuple(shape_of(q)[axis] for axis in order)
    result, copy = results[0], _copy_in(results[0], order)
    swap = Swap(workload=workload, operands=operands, shape=shape, order=order, result=result, rivals=(*copies, node))
    return swap if copy is None else replace(swap, order=None, result=copy, rivals=(*copies, copy, node))


def _are_alike(k: Node, v: Node) -> bool:
    """Tell whether keys and values have one shape. Their counts are equal, even if PyTorch gives them two symbols."""
    return all(same(shape_of(k)[axis], shape_of(v)[axis]) for axis in (0, 1, 3))


def _is_own_copy(node: Node) -> bool:
    """Tell whether the node is a copy with one reader, of heads that a kernel can read where they lie."""
    is_copy = node.target is aten.clone.default and only_user(node) is not None
    return is_copy and any(lies_in(node.args[0], order) for order in _ORDERS.values())


def _copy_in(result: Node, order: tuple[int, ...]) -> Node | None:
    """Find the copy that puts the result's axes in this order, if nothing else reads the result."""
    permuted = only_user(result)
    if permuted is None or permuted.target is not aten.permute.default or tuple(permuted.args[1]) != order:
        return None
    copy = only_user(permuted)
    return copy if copy is not None and copy.target is aten.clone.default else None


def _copied_elements(nodes: tuple[Node, ...], order: tuple[int, ...]) -> int:
    return sum(example_of(math.prod(shape_of(node))) for node in nodes if not lies_in(node, order))


def _before_repeat(node: Node) -> tuple[Node, tuple[Node, ...]] | None:
    """Find the keys or values whose heads this node repeats, one after another, and the copy that doing so takes."""
    if node.target not in RESHAPES:
        return None
    source, copies = node.args[0], ()
    if source.target is aten.clone.default:
        source, copies = source.args[0], (source,)  # type: ignore[assignment]
    if source.target is not aten.expand.default or source.args[0].target is not aten.unsqueeze.default:
        return None
    unsqueezed, expanded = source.args[0], shape_of(source)
    if unsqueezed.args[1] not in (2, -3) or len(expanded) != 5 or len(shape_of(unsqueezed)) != 5:
        return None
    batch, kv_heads, repeats, length, head_dim = expanded
    is_repeat = same_shape(shape_of(unsqueezed.args[0]), (batch, kv_heads, length, head_dim))
    if is_repeat and same_shape(shape_of(node), (batch, kv_heads * repeats, length, head_dim)):
        return unsqueezed.args[0], copies
    return None


def _joint_projection(q: Node, k: Node, v: Node) -> Operand | None:
    """Find the tensor in which the queries, keys and values of each token lie side by side."""
    (batch, heads, length, head_dim), kv_heads = shape_of(q), shape_of(k)[1]
    base, width = _viewed(q), (heads + 2 * kv_heads) * head_dim
    if base is not _viewed(k) or base is not _viewed(v) or not is_tensor(base) or is_constant(base):
        return None
    whole = value_of(base)
    if not same(shape_of(k)[2], length) or not same(whole.numel(), batch * length * width):
        return None
    shape = shape_of(base)
    if not _has_strides(base, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]):
        return None
    for node, heads_before in ((q, 0), (k, heads), (v, heads + kv_heads)):
        is_in_place = same(value_of(node).storage_offset() - whole.storage_offset(), heads_before * head_dim)
        if not is_in_place or not _has_strides(node, (length * width, head_dim, width, 1)):
            return None
        if value_of(node).untyped_storage()._cdata != whole.untyped_storage()._cdata:  # a reshape may be a copy
            return None
    return Operand(base, shape=(batch, length, heads + 2 * kv_heads, head_dim))


def _viewed(node: Node) -> Node:
    while is_view(node):
        node = node.args[0]
    return node


def _has_strides(node: Node, strides: Any) -> bool:
    axes = zip(shape_of(node), value_of(node).stride(), strides, strict=True)
    return all(same(size, 1) or same(stride, wanted) for size, stride, wanted in axes)


def _mask(node: Node, kv_len: Size) -> tuple[Operand, list[Size]]:
    """Give an additive mask without the axes along which it only repeats, and its three leading sizes."""
    shape = list(shape_of(node))
    if not same(shape[-1], kv_len):
        raise UnservedError("its mask is the same for all keys")
    repeated = [axis for axis, stride in enumerate(value_of(node).stride()[:-1]) if same(stride, 0)]
    leading = [1] * (4 - len(shape)) + [1 if axis in repeated else size for axis, size in enumerate(shape[:-1])]
    return Operand(node, cuts=tuple((axis, 0, 1) for axis in repeated), shape=(*leading, kv_len)), leading
