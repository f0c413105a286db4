"""What quantised models need while they are still ONNX.

The weights of their matmuls must not be folded into floats, so that kernels can read them as they are.
"""

import numpy as np
import onnx_ir as ir

from tuner.arrays import Array

_BYTE_TYPES = {
    ir.DataType.INT4: np.int8,
    ir.DataType.UINT4: np.uint8,
    ir.DataType.INT8: np.int8,
    ir.DataType.UINT8: np.uint8,
}


def summed_axis(node: ir.Node) -> int | None:
    """If the node dequantises constant weights that only matmuls read, return the axis along which they sum them.

    Return None for any other node, and for weights whose scales are neither for blocks of that axis nor constant on it.
    """
    if node.op_type != "DequantizeLinear" or node.domain:
        return None
    weights, scales, *zeros = (ir.convenience.get_const_tensor(value) for value in node.inputs if value is not None)
    if weights is None or scales is None or any(zero is None for zero in zeros):
        return None
    if weights.dtype not in _BYTE_TYPES or len(weights.shape) != 2 or (axis := _axis_summed_by_users(node)) is None:
        return None
    is_scaled_along = node.attributes.get_int("axis", 1) % 2 == axis
    return axis if scales.size == 1 or is_scaled_along == bool(node.attributes.get_int("block_size", 0)) else None


def widen_nibbles(model: ir.Model) -> None:
    """Give each four-bit weight and zero point of such nodes a byte, since a compiled model holds no smaller type."""
    for node in [node for node in model.graph if summed_axis(node) is not None]:
        for position, value in enumerate(node.inputs):
            tensor = None if value is None else ir.convenience.get_const_tensor(value)
            if tensor is not None and tensor.dtype in (ir.DataType.INT4, ir.DataType.UINT4):
                _set_input(node, position, tensor.numpy().astype(_BYTE_TYPES[tensor.dtype]))


def make_weights_unsigned(node: ir.Node) -> None:
    """Shift a `MatMulInteger`'s int8 weights to uint8. Without VNNI, ONNX Runtime's int8 products saturate."""
    weights, zero = (
        None if x is None else ir.convenience.get_const_tensor(x) for x in (*node.inputs, None, None)[1:4:2]
    )
    if weights is None or weights.dtype != ir.DataType.INT8 or (zero is None and any(node.inputs[3:])):
        return
    node.resize_inputs(4)
    _set_input(node, 1, weights.numpy().view(np.uint8) ^ 128)
    _set_input(node, 3, np.array(128, np.uint8) if zero is None else np.asarray(zero.numpy().view(np.uint8) ^ 128))


def quantises_activations(model: ir.Model) -> bool:
    """Return whether a simplified model rounds values that depend on its inputs to integers."""
    return any(node.op_type in ("QuantizeLinear", "DynamicQuantizeLinear") for node in model.graph)


def _set_input(node: ir.Node, position: int, values: Array) -> None:
    node.prepend(holder := ir.node("Constant", [], {"value": ir.tensor(values)}))
    holder.outputs[0].name = f"{node.outputs[0].name}.input{position}"
    node.replace_input_with(position, holder.outputs[0])


def _axis_summed_by_users(node: ir.Node) -> int | None:
    axes: set[int | None] = {None} if node.outputs[0].is_graph_output() else set()
    for user, position in node.outputs[0].uses():
        if user.op_type in ("MatMul", "Gemm") and position == 1:
            axes.add(user.attributes.get_int("transB", 0))
        elif user.op_type == "Transpose" and list(user.attributes.get_ints("perm", [1, 0])) == [1, 0]:
            axes.add(None if (axis := _axis_summed_by_users(user)) is None else 1 - axis)
        else:
            axes.add(None)
    return axes.pop() if len(axes) == 1 else None
