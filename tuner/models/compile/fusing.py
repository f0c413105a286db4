"""Fuses the operators that have no tuned kernel into TIR functions."""

from typing import Any

import tvm
from tvm import relax
from tvm.relax.backend.cpu_generic import pipeline as stages

from tuner.models import ModelError, first_line
from tuner.models.compile.grouping import group_formulas
from tuner.models.compile.lowering import lower_untuned
from tuner.models.compile.weights import WeightsFile, lift_weights
from tuner.models.passes.folding import rearrangements
from tuner.models.passes.graph import (
    rewrite,
    settle,
    without_repeats,
)
from tuner.models.passes.sharing import remove_markers
from warmtune._runtime.bundle import Packed


def fuse_untuned(module: Any, target: Any, file: WeightsFile) -> tuple[Any, list[int | Packed]]:
    """Return the fused module, and the weights that it takes after its inputs. They are added to `file`."""
    module = lower_untuned(settle(module, rearrangements))
    module, weights = lift_weights(module, file)
    passes = relax.transform
    to_tir = [*stages.library_dispatch_passes(target), passes.DecomposeOpsForInference(), passes.LegalizeOps()]
    to_tir += [passes.FoldConstant(), passes.CanonicalizeBindings(), passes.DeadCodeElimination()]
    # Reshapes become views before any schedule, which would hide that a function only reshapes.
    merge = [passes.FuseTIR(), passes.RewriteDataflowReshape(), passes.DeadCodeElimination()]
    try:
        with target:
            module = group_formulas(tvm.transform.Sequential(to_tir)(without_repeats(module)))
            return rewrite(tvm.transform.Sequential(merge)(module), remove_markers), weights
    except Exception as error:  # TVM's exceptions have no common base class.
        raise ModelError(f"TVM could not fuse the operators that have no tuned kernel: {first_line(error)}") from error
