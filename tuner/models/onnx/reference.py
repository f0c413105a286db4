"""Runs a model with ONNX Runtime, for its answers and for its time. It loads no TVM."""

import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from tuner.models import ModelError
from tuner.models.onnx.onnx_file import OnnxFile
from tuner.models.onnx.quantised import make_weights_unsigned
from tuner.models.onnx.samples import Arrays
from warmtune._runtime.detect import LocalDevice

_TIMED_RUNS = 7


class Reference:
    """A model as ONNX Runtime computes it on the CPU, with no graph optimisations."""

    def __init__(self, path: Path, model: ir.Model, outputs: Sequence[str] = ()) -> None:
        """`outputs` names the values to return in place of the model's own outputs."""
        self._path, model = path, model.clone()
        if outputs:
            values = ir.convenience.create_value_mapping(model.graph)
            model.graph.outputs.clear()
            model.graph.outputs.extend(values[name] for name in outputs)
        _make_exact(model)
        options = _options()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with tempfile.TemporaryDirectory() as folder:
            ir.save(model, Path(folder, "model.onnx"), external_data="weights", size_threshold_bytes=2**16)
            try:
                self._session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options, ["CPUExecutionProvider"])
            except Exception as error:  # Its exceptions have no common base class.
                raise self._failure(error) from error

    def __call__(self, inputs: Arrays) -> Arrays:
        feeds = {name: x.astype(np.float32) if x.dtype.name == "bfloat16" else x for name, x in inputs.items()}
        names = [output.name for output in self._session.get_outputs()]
        try:
            return dict(zip(names, self._session.run(names, feeds), strict=True))
        except Exception as error:
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> ModelError:
        return ModelError(f"ONNX Runtime cannot run {self._path}: {' '.join(str(error).split())[:400]}")


def _make_exact(model: ir.Model) -> None:
    """Replace bfloat16, which ONNX Runtime lacks on a CPU, with float32, and avoid its least exact kernels."""

    def widened(tensor: Any) -> Any:
        is_narrow = tensor is not None and tensor.dtype == ir.DataType.BFLOAT16
        return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name) if is_narrow else tensor

    nodes = [*model.graph.all_nodes(), *(node for body in model.functions.values() for node in body.all_nodes())]
    for value in (*model.graph.inputs, *model.graph.initializers.values(), *(v for n in nodes for v in n.outputs)):
        value.const_value = widened(value.const_value)
        if value.dtype == ir.DataType.BFLOAT16:
            value.type = ir.TensorType(ir.DataType.FLOAT)
    for node in nodes:
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                node.attributes[name] = ir.AttrTensor(name, widened(attribute.value))
            elif name in ("to", "dtype", "softmax_precision") and attribute.value == ir.DataType.BFLOAT16:
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
        if node.op_type == "MatMulInteger":
            make_weights_unsigned(node)
        if node.op_type == "MatMulNBits":  # This would let it round the activations to int8.
            node.attributes.pop("accuracy_level", None)
        if node.op_type == "GroupNormalization" and model.opset_imports[""] >= 21:
            node.attributes["stash_type"] = ir.AttrInt64("stash_type", ir.DataType.DOUBLE)


def _options() -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised as well as logged.
    return options


def onnx_runtime_us(file: OnnxFile, local: LocalDevice, inputs: Arrays) -> float | None:
    """Return ONNX Runtime's median time for the file, fully optimised, or None if it cannot use this device."""
    kind, options = local.device.kind, _options()
    provider = "CUDAExecutionProvider" if kind == "cuda" else "CPUExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        return None
    options.intra_op_num_threads = local.device.cores if kind == "cpu" else 0
    try:
        settings = {"device_id": local.ordinal} if kind == "cuda" else {}
        session = onnxruntime.InferenceSession(str(file.path), options, [(provider, settings)], enable_fallback=0)
        binding = session.io_binding()
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        for name in file.output_names:
            binding.bind_output(name, kind, local.ordinal)
        seconds = []
        for _ in range(1 + _TIMED_RUNS):
            start = time.perf_counter()
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            seconds.append(time.perf_counter() - start)
    except Exception:  # It lacks a kernel for this device, as it does for bfloat16 on a CPU.
        return None
    return statistics.median(seconds[1:]) * 1e6 if provider in session.get_providers() else None
