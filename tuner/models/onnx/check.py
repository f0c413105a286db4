"""ONNX Runtime's answers for random inputs, and how far a compiled model is from them. It loads no TVM."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from tuner.models import ModelError
from tuner.models.onnx.onnx_file import OnnxFile
from warmtune._runtime.dtypes import numpy_dtype

Arrays = dict[str, NDArray[Any]]

FLOAT32_TOLERANCE = 1e-3
HALF_TOLERANCE = 3e-2


@dataclass(frozen=True)
class Example:
    inputs: Arrays
    outputs: Arrays

    def errors(self, found: Arrays) -> dict[str, float]:
        """For each output, the norm of the difference over the norm of ONNX Runtime's answer."""
        return {name: _relative_error(found[name], wanted) for name, wanted in self.outputs.items()}


def run_onnx_runtime(file: OnnxFile, seed: int = 0) -> Example:
    inputs = random_inputs(file, seed)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised as well
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        session = onnxruntime.InferenceSession(str(file.path), options, providers=["CPUExecutionProvider"])
        return Example(inputs, dict(zip(file.output_names, session.run(file.output_names, inputs), strict=True)))
    except Exception as error:  # its exceptions share no class
        raise ModelError(f"ONNX Runtime cannot run {file.path}: {str(error).strip()[:400]}") from error


def random_inputs(file: OnnxFile, seed: int) -> Arrays:
    """Integers index the smallest table that they are looked up in, or else are 0 or 1, as in a mask."""
    rng, graph = np.random.default_rng(seed), file.proto.graph
    rows = {table.name: table.dims[0] for table in graph.initializer if table.dims}
    lookups = [node for node in graph.node if node.op_type == "Gather" and not any(a.i for a in node.attribute)]
    inputs = {}
    for tensor in file.inputs:
        if "float" in tensor.dtype:
            values: NDArray[Any] = rng.standard_normal(tensor.shape)
        else:
            sizes = [rows[node.input[0]] for node in lookups if node.input[1] == tensor.name and node.input[0] in rows]
            values = rng.integers(0, min(sizes, default=2), tensor.shape)
            values.flat[0] = min(sizes, default=2) - 1  # a mask that hides everything has no right answer
        inputs[tensor.name] = values.astype(numpy_dtype(tensor.dtype))
    return inputs


def _relative_error(found: NDArray[Any], wanted: NDArray[Any]) -> float:
    if found.shape != wanted.shape:
        return math.inf
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    finite = np.isfinite(wanted)
    if not np.isfinite(found[finite]).all() or not np.array_equal(found[~finite], wanted[~finite], equal_nan=True):
        return math.inf
    return float(np.linalg.norm(found[finite] - wanted[finite]) / max(float(np.linalg.norm(wanted[finite])), 1e-30))
