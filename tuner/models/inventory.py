"""Lists what a network needs tuned, and what no workload covers."""

import itertools
import math
from collections import Counter
from typing import Any, NamedTuple

import tvm
from tvm import relax

from tuner.models.compile.fusing import fuse_untuned
from tuner.models.compile.linking import call_library
from tuner.models.compile.weights import WeightsFile
from tuner.models.layers import Layer, find_formulas, find_layers, replace_layers
from tuner.models.layers.candidate import given
from tuner.models.passes.attention import ATTENTION
from tuner.models.passes.graph import Expr, Graph, dtype_of, main_graph, name_of, shape_of, static_shape
from tuner.ops import Workload


class Inventory(NamedTuple):
    workloads: Counter[Workload]
    """The number of layers that have each workload. Formulas come last, and each part is in the order of running."""
    untuned: Counter[str]
    """The number of other kernels, by name, shape and dtype."""


def take_inventory(module: Any) -> Inventory:
    """Rehearse compilation, with a stand-in for every tuned kernel, to see how the remaining operators fuse."""
    layers = find_layers(module)
    module, _ = fuse_untuned(_with_stand_ins(module, layers), tvm.target.Target("llvm"), WeightsFile())
    formulas = find_formulas(module)
    covered = {formula.covered[0] for formula in formulas}
    others = [
        _describe(var, call)
        for var, call in main_graph(module).calls.items()
        if name_of(call) == "call_tir" and var not in covered
    ]
    return Inventory(Counter(layer.workload for layer in layers + formulas), Counter(others))


def _with_stand_ins(module: Any, layers: list[Layer]) -> Any:
    """Each stand-in is called as its kernel will be, or other formulas might be tuned than are compiled."""
    names = (f"layer {number}" for number in itertools.count())

    def stand_in(workload: Workload, inputs: list[Expr]) -> Expr:
        return call_library(next(names), workload.signature(1, 1), inputs, lambda *_: _placeholder((1,), "uint8"))

    def without_weights(layer: Layer) -> Layer:
        """Constant weights do not affect the fusing, and turning and hashing them would take seconds."""
        pairs = zip(layer.operands, layer.workload.inputs, strict=True)
        operands = (given(_placeholder(each.shape, each.dtype)) if each.constant else read for read, each in pairs)
        return layer._replace(operands=tuple(operands))

    return replace_layers(module, list(map(without_weights, layers)), stand_in)


def _placeholder(shape: tuple[int, ...], dtype: str) -> Expr:
    return relax.call_dps_packed("weights", [], relax.TensorType(shape, dtype))


def _describe(var: Expr, call: Expr) -> str:
    steps = (step.rstrip("0123456789") for step in call.args[0].name_hint.removeprefix("fused_").split("_"))
    return " ".join(filter(None, ("_".join(steps), "×".join(map(str, static_shape(var) or ())), dtype_of(var))))


def product_flops(module: Any) -> int:
    """Count the FLOPs of the matmuls, convolutions and attention in the module that no tuned kernel has replaced."""
    total = 0
    for block in module["main"].body.blocks:
        for var, call in Graph(block).calls.items():
            if name_of(call) == "matmul":
                total += 2 * math.prod(shape_of(var)) * shape_of(call.args[0])[-1]
            elif name_of(call) in ATTENTION:
                total += 4 * math.prod(shape_of(var)) * shape_of(call.args[1])[1]
            elif name_of(call).startswith("nn.conv"):
                many = call.args[0] if name_of(call).endswith("transpose") else var
                total += 2 * math.prod(shape_of(many)) * math.prod(shape_of(call.args[1])[1:])
    return total
