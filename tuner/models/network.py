"""Turns an ONNX file into a Relax module that is ready for tuned kernels, and lists the workloads in it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
from tvm import relax

from tuner.models import ModelError, first_line
from tuner.models.onnx.importer import import_graph, translates
from tuner.models.onnx.onnx_file import OnnxFile, Shapes, read_onnx
from tuner.models.onnx.simplify import simplify
from tuner.models.passes import folding, idioms, precision
from tuner.models.passes.graph import (
    Expr,
    Graph,
    dtype_of,
    main_graph,
    name_of,
    rewrite,
    settle,
    shape_of,
    static_shape,
)
from tuner.models.passes.heads import join_projections
from tuner.models.passes.layers import find_layers, replace_layers
from tuner.models.passes.sharing import share_tied_weights
from tuner.ops import Workload

_LAYOUTS = {"relax.nn.conv2d": ["NHWC", "OHWI"], "relax.nn.conv2d_transpose": ["NCHW", "IOHW"]}
"""The layouts to convert to. Every family is fastest with channels last, but TVM's transposed convolution lacks it."""


@dataclass(frozen=True)
class Network:
    file: OnnxFile
    simplified: ir.Model
    dtype: str | None
    """The half type that the float32 layers were converted to, if any."""
    output_names: list[str]
    module: Any
    workloads: dict[Workload, int]
    """The number of layers that have each workload, in the order in which the workloads first run."""


def read_network(path: Path, shapes: Shapes, *, dtype: str | None = None) -> Network:
    """Read an ONNX file. `dtype` is the half type to convert its float32 layers to."""
    file = read_onnx(path, shapes)
    return prepare_network(file, simplify(file, translates), dtype)


def prepare_network(file: OnnxFile, model: ir.Model, dtype: str | None, outputs: Sequence[ir.Value] = ()) -> Network:
    """Translate and rewrite a simplified model. With `outputs`, the network computes those values and no others."""
    module = import_graph(model, outputs or model.graph.outputs)
    try:
        module = _rewritten(module, dtype)
    except Exception as error:  # TVM's exceptions have no common base class.
        raise ModelError(f"TVM could not rewrite {file.path}: {first_line(error)}") from error
    names = [str(value.name) for value in outputs] or file.output_names
    return Network(file, model, dtype, names, module, Counter(layer.workload for layer in find_layers(module)))


def _rewritten(module: Any, dtype: str | None) -> Any:
    module = relax.transform.CanonicalizeBindings()(module)
    module = settle(
        without_repeats(module), folding.rearrangements, precision.needless_casts, idioms.activations, idioms.norms
    )
    module = settle(rewrite(module, idioms.unscaled_norms), folding.affine, folding.rearrangements)
    if any(name_of(call) == "nn.conv2d" for call in main_graph(module).calls.values()):
        module = relax.transform.ConvertLayout(_LAYOUTS)(module)
        module = settle(without_repeats(module), folding.rearrangements, folding.late_permutations, folding.affine)
    else:
        module = settle(module, folding.late_permutations, folding.rearrangements, folding.affine)
    if dtype is not None:
        module = without_repeats(precision.to_half(precision.narrow_masks(module, dtype), dtype))
    return share_tied_weights(settle(join_projections(module), folding.rearrangements))


def without_repeats(module: Any) -> Any:
    passes = relax.transform
    return passes.DeadCodeElimination()(passes.CanonicalizeBindings()(passes.EliminateCommonSubexpr(True)(module)))


def untuned_operators(module: Any) -> dict[str, int]:
    """Count the operators that no workload covers, by name, shape and dtype. Reshapes are free, and left out."""

    def stand_in(workload: Workload, inputs: list[Expr]) -> Expr:
        output = workload.outputs[0]
        return relax.call_dps_packed("tuned", inputs, relax.TensorType(output.shape, output.dtype))

    labels, linked = [], without_repeats(replace_layers(module, find_layers(module), stand_in))
    for var, call in main_graph(linked).calls.items():
        if name_of(call) not in ("call_dps_packed", "reshape", "builtin.stop_lift_params"):
            name = call.args[0].name_hint.rstrip("0123456789") if name_of(call) == "call_tir" else name_of(call)
            sizes = "×".join(map(str, static_shape(var) or ()))
            labels.append(" ".join(filter(None, (name.rpartition(".")[2], sizes, dtype_of(var)))))
    return Counter(labels)


def product_flops(module: Any) -> int:
    """Count the FLOPs of the matmuls and convolutions in the module that no tuned kernel has replaced."""
    total = 0
    for block in module["main"].body.blocks:
        for var, call in Graph(block).calls.items():
            if name_of(call) == "matmul":
                total += 2 * math.prod(shape_of(var)) * shape_of(call.args[0])[-1]
            elif name_of(call).startswith("nn.conv"):
                many = call.args[0] if name_of(call).endswith("transpose") else var
                total += 2 * math.prod(shape_of(many)) * math.prod(shape_of(call.args[1])[1:])
    return total
