"""Translates ONNX to Relax with TVM's importer, and computes every value that does not depend on the inputs."""

import contextlib
import io
import warnings
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from tvm import relax
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter, _get_convert_map

from tuner.models import ModelError, first_line
from tuner.models.onnx.onnx_file import OnnxFile
from tuner.models.passes.graph import Expr, array_of, constant, dtype_of, is_constant, scalar_of, shape_of, static_shape

_STANDARD = ("", "ai.onnx")
_RANDOM = ("Random", "Multinomial", "Bernoulli")


def import_onnx(file: OnnxFile) -> Any:
    known = _get_convert_map()
    nodes = file.proto.graph.node
    unknown = [n for n in nodes if n.op_type not in known or n.domain not in (*_STANDARD, "com.microsoft")]
    if unknown:
        names = sorted({f"{node.domain}.{node.op_type}".lstrip(".") for node in unknown})
        raise ModelError(f"unsupported operator {', '.join(names)} (first at node {_label(unknown[0])})")
    opset = max((entry.version for entry in file.proto.opset_import if entry.domain in _STANDARD), default=1)
    importer = _Importer(file)
    # TVM prints whole weights when a node fails, and warns of each input that it renames.
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        try:
            return importer.from_onnx(file.proto.graph, opset)
        except ModelError:
            raise
        except Exception as error:
            where = f" at {importer.node.op_type} node {_label(importer.node)}" if importer.node else ""
            cause = f"nothing makes {error}" if isinstance(error, KeyError) else first_line(error)
            raise ModelError(f"cannot import {file.path}{where}: {cause}") from error


def _label(node: onnx.NodeProto) -> str:
    return repr(node.name or "".join(node.output[:1]))


class _Importer(ONNXGraphImporter):  # type: ignore[misc]
    def __init__(self, file: OnnxFile) -> None:
        super().__init__({t.name: list(t.shape) for t in file.inputs}, {t.name: t.dtype for t in file.inputs})
        self._pending = iter(file.proto.graph.node)
        self.node: onnx.NodeProto | None = None

    def _convert_operator(self, op_name: str, inputs: list[Expr], attrs: dict[str, Any], opset: int) -> Expr:
        node = self.node = next(self._pending)
        result = _evaluate(node, inputs, opset)
        if result is None and op_name in _PLAINER:
            result = _PLAINER[op_name](inputs, attrs)
        if result is None:
            result = super()._convert_operator(op_name, inputs, attrs, opset)
        result = self.bb.normalize(result)
        if isinstance(result.ty, relax.TensorType) and static_shape(result) is None:
            raise ModelError(f"unsupported operator {op_name} at node {_label(node)}: its size depends on the data")
        return result


def _evaluate(node: onnx.NodeProto, inputs: list[Expr], opset: int) -> Expr:
    """The node's value, if it does not depend on the model's inputs."""
    given = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
    if node.op_type in ("Shape", "Size"):
        feeds = {name: np.broadcast_to(0, shape_of(value)) for name, value in given.items()}
    elif all(map(is_constant, given.values())) and node.domain in _STANDARD and not node.op_type.startswith(_RANDOM):
        feeds = {name: array_of(value) for name, value in given.items()}
    else:
        return None
    ins, outs = ([onnx.helper.make_empty_tensor_value_info(name) for name in names] for names in (feeds, node.output))
    try:
        evaluator = ReferenceEvaluator(onnx.helper.make_graph([node], "node", ins, outs), opsets={node.domain: opset})
        results = [constant(np.asarray(out)) for out in evaluator.run(None, feeds)]
    except Exception:  # the evaluator has gaps, mostly in old operator sets; TVM may still know the node
        return None
    return results[0] if len(results) == 1 else relax.Tuple(results)


def _batch_norm(inputs: list[Expr], attrs: dict[str, Any]) -> Expr:
    """As a product and a sum, which fold into the layer before."""
    x = inputs[0]
    if attrs["tvm_custom"]["num_outputs"] > 1 or not all(map(is_constant, inputs[1:5])):
        return None
    shape = (1, -1) + (1,) * (x.ty.ndim - 2)
    gamma, beta, mean, variance = (array_of(part).astype(np.float64).reshape(shape) for part in inputs[1:5])
    scale = gamma / np.sqrt(variance + attrs.get("epsilon", 1e-5))
    return relax.op.add(relax.op.multiply(x, constant(scale, dtype_of(x))), constant(beta - mean * scale, dtype_of(x)))


def _clip(inputs: list[Expr], attrs: dict[str, Any]) -> Expr:
    low, high = (
        attrs.get(name) if bound is None else scalar_of(bound)
        for name, bound in (("min", inputs[1]), ("max", inputs[2]))
    )
    return relax.op.clip(inputs[0], 0.0, 6.0) if (low, high) == (0, 6) and "float" in dtype_of(inputs[0]) else None


def _gather(inputs: list[Expr], attrs: dict[str, Any]) -> Expr:
    """Wrapping serves negative indices, and keeps a wild one inside the table."""
    return relax.op.take(inputs[0], inputs[1], attrs.get("axis", 0), mode="wrap")


def _cast(inputs: list[Expr], attrs: dict[str, Any]) -> Expr:
    return inputs[0] if onnx.helper.tensor_dtype_to_np_dtype(attrs["to"]).name == dtype_of(inputs[0]) else None


def _concat(inputs: list[Expr], _attrs: dict[str, Any]) -> None:
    """Leave out empty tensors: TVM cannot load a library that holds one."""
    inputs[:] = [part for part in list(inputs) if 0 not in (static_shape(part) or ())] or list(inputs)


def _dropout(inputs: list[Expr], attrs: dict[str, Any]) -> Expr:
    """Outside training it keeps everything."""
    if attrs["tvm_custom"]["num_outputs"] == 1:
        return inputs[0]
    return relax.Tuple([inputs[0], constant(np.ones(shape_of(inputs[0]), bool))])


def _conv(inputs: list[Expr], attrs: dict[str, Any]) -> None:
    """Spell out automatic padding, which TVM would make an operator of its own."""
    if (mode := attrs.get("auto_pad")) in (b"SAME_UPPER", b"SAME_LOWER"):
        sizes, kernel = shape_of(inputs[0])[2:], shape_of(inputs[1])[2:]
        strides, dilations = (attrs.get(name, (1,) * len(sizes)) for name in ("strides", "dilations"))
        totals = [
            max(0, (size - 1) // stride * stride + (taps - 1) * dilation + 1 - size)
            for size, taps, stride, dilation in zip(sizes, kernel, strides, dilations, strict=True)
        ]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        attrs["pads"] = less + more if mode == b"SAME_UPPER" else more + less
        del attrs["auto_pad"]


_PLAINER: dict[str, Any] = {
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Clip": _clip,
    "Concat": _concat,
    "Conv": _conv,
    "Dropout": _dropout,
    "Gather": _gather,
}
"""Where TVM's translation would hide a pattern, or fail later. None leaves the node to TVM."""
