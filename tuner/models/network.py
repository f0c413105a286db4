"""Turns an ONNX file into a Relax module that is ready for tuned kernels, and lists the workloads in it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx_ir as ir
from tvm import relax

from tuner.models import ModelError, first_line
from tuner.models.inventory import Inventory, take_inventory
from tuner.models.onnx.importer import import_graph, translates
from tuner.models.onnx.onnx_file import OnnxFile, Shapes, read_onnx
from tuner.models.onnx.simplify import simplify
from tuner.models.passes import folding, idioms, precision
from tuner.models.passes.attention import fuse_attention
from tuner.models.passes.graph import CONVOLUTIONS, main_graph, name_of, rewrite, settle, without_repeats
from tuner.models.passes.heads import join_projections
from tuner.models.passes.patches import patch_products
from tuner.models.passes.rounding import mark_round_trips
from tuner.models.passes.sharing import share_tied_weights
from tuner.ops import Workload


@dataclass(frozen=True)
class Network:
    file: OnnxFile
    simplified: ir.Model
    dtype: str | None
    """The half type that the float32 layers were converted to, if any."""
    output_names: list[str]
    imported: Any
    """The module as it was translated, before any rewriting."""

    @cached_property
    def module(self) -> Any:
        """The rewritten module. It takes seconds for a large model, in which another thread can prepare the check."""
        try:
            return _rewritten(self.imported, self.dtype)
        except Exception as error:  # TVM's exceptions have no common base class.
            raise ModelError(f"TVM could not rewrite {self.file.path}: {first_line(error)}") from error

    @cached_property
    def inventory(self) -> Inventory:
        return take_inventory(self.module)

    @property
    def workloads(self) -> Counter[Workload]:
        return self.inventory.workloads


def read_network(path: Path, shapes: Shapes, *, dtype: str | None = None) -> Network:
    """Read an ONNX file. `dtype` is the half type to convert its float32 layers to."""
    file = read_onnx(path, shapes)
    return prepare_network(file, simplify(file, translates), dtype)


def prepare_network(file: OnnxFile, model: ir.Model, dtype: str | None, outputs: Sequence[ir.Value] = ()) -> Network:
    """Translate a simplified model. With `outputs`, the network computes those values and no others."""
    names = [str(value.name) for value in outputs] or file.output_names
    return Network(file, model, dtype, names, import_graph(model, outputs or model.graph.outputs))


def _rewritten(module: Any, dtype: str | None) -> Any:
    module = relax.transform.CanonicalizeBindings()(module)
    module = settle(
        without_repeats(module),
        folding.rearrangements,
        precision.needless_casts,
        idioms.activations,
        idioms.norms,
        idioms.group_norms,
    )
    module = without_repeats(rewrite(module, fuse_attention))
    module = rewrite(rewrite(module, idioms.unscaled_norms), folding.broadcast_constants)
    module = rewrite(settle(module, folding.affine, folding.rearrangements), patch_products)
    if any(name_of(call) in CONVOLUTIONS for call in main_graph(module).calls.values()):
        # Every family is fastest with channels last.
        module = relax.transform.ConvertLayout({f"relax.{name}": each for name, each in CONVOLUTIONS.items()})(module)
        module = settle(without_repeats(module), folding.rearrangements, folding.late_permutations, folding.affine)
    else:
        module = settle(module, folding.late_permutations, folding.rearrangements, folding.affine)
    if dtype is not None:
        module = without_repeats(precision.to_half(precision.narrow_masks(module, dtype), dtype))
    else:
        module = rewrite(module, mark_round_trips)
    return share_tied_weights(settle(module, join_projections, folding.rearrangements))
