"""Rewrites sequences of fixed length as `SequenceConstruct`, which `onnxscript` can then fold away."""

import numpy as np
import onnx_ir as ir


def spell_out_sequence(node: ir.Node) -> bool:
    """Replace a node that makes or measures a sequence whose items are known, and return whether it was replaced."""
    added: list[ir.Node] = []

    def add(operator: str, *inputs: ir.Value | None, **attributes: int | ir.TensorProtocol) -> ir.Value:
        added.append(ir.node(operator, inputs, attributes, name=f"{node.name}/{len(added)}"))
        return added[-1].outputs[0]

    source = node.inputs[0] if node.inputs else None
    rest = [value for value in node.inputs[1:] if value is not None]
    producer = None if source is None else source.producer()
    if node.op_type == "SplitToSequence" and not rest and source is not None and source.shape is not None:
        axis, keep = node.attributes.get_int("axis", 0), node.attributes.get_int("keepdims", 1)
        if not isinstance(size := source.shape[axis], int):
            return False
        places = (add("Constant", value=ir.tensor(np.array([place] if keep else place))) for place in range(size))
        result = add("SequenceConstruct", *(add("Gather", source, place, axis=axis) for place in places))
    elif producer is None or producer.op_type not in ("SequenceConstruct", "SequenceEmpty"):
        return False
    elif node.op_type == "SequenceLength":
        result = add("Constant", value=ir.tensor(np.array(len(producer.inputs))))
    elif node.op_type in ("SequenceInsert", "SequenceErase"):
        items, inserting = list(producer.inputs), node.op_type == "SequenceInsert"
        position = len(items) if inserting else -1
        for given in rest[inserting:]:
            if given.const_value is None:
                return False
            position = given.const_value.numpy().item()
        if inserting:
            items.insert(position, rest[0])
        else:
            del items[position]
        result = add("SequenceConstruct", *items)
    else:
        return False
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], added, node.outputs, [result])
    return True
