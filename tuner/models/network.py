"""Turns an ONNX file into a Relax module that is ready for tuned kernels, and lists the workloads in it."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm import relax

from tuner.models import ModelError, first_line
from tuner.models.onnx.importer import import_onnx
from tuner.models.onnx.onnx_file import OnnxFile, Shapes, read_onnx
from tuner.models.passes import folding, idioms, precision
from tuner.models.passes.graph import Graph, name_of, rewrite, settle, shape_of
from tuner.models.passes.heads import join_projections
from tuner.models.passes.layers import find_layers
from tuner.ops import Workload

_LAYOUTS = {"relax.nn.conv2d": ["NHWC", "OHWI"], "relax.nn.conv2d_transpose": ["NCHW", "IOHW"]}
"""The layouts to convert to. Every family is fastest with channels last, but TVM's transposed convolution lacks it."""


@dataclass(frozen=True)
class Network:
    file: OnnxFile
    module: Any
    workloads: dict[Workload, int]
    """The number of layers that have each workload, in the order in which the workloads first run."""


def read_network(path: Path, shapes: Shapes, *, float16: bool = False) -> Network:
    file = read_onnx(path, shapes)
    module = import_onnx(file)
    try:
        module = _prepared(module, float16=float16)
    except Exception as error:  # TVM's exceptions have no common base class.
        raise ModelError(f"TVM could not rewrite {path}: {first_line(error)}") from error
    return Network(file, module, Counter(layer.workload for layer in find_layers(module)))


def _prepared(module: Any, *, float16: bool) -> Any:
    module = relax.transform.CanonicalizeBindings()(module)
    module = settle(
        without_repeats(module), folding.rearrangements, precision.needless_casts, idioms.activations, idioms.norms
    )
    module = settle(rewrite(module, idioms.unscaled_norms), folding.affine, folding.rearrangements)
    module = relax.transform.ConvertLayout(_LAYOUTS)(module)
    module = settle(without_repeats(module), folding.rearrangements, folding.late_permutations, folding.affine)
    if float16:
        module = rewrite(module, precision.to_float16)
    module = without_repeats(settle(rewrite(module, precision.widen_sums), precision.needless_casts))
    return settle(join_projections(module), folding.rearrangements)


def without_repeats(module: Any) -> Any:
    passes = relax.transform
    return passes.DeadCodeElimination()(passes.CanonicalizeBindings()(passes.EliminateCommonSubexpr(True)(module)))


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
