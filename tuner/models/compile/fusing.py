"""Fuses the operators that have no tuned kernel into TIR functions, and takes the large constants out of the module."""

import hashlib
import math
from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax
from tvm.relax.backend.cpu_generic import pipeline as stages

from tuner.models import ModelError, first_line
from tuner.models.compile.grouping import group_formulas
from tuner.models.compile.lowering import lower_untuned
from tuner.models.passes.folding import rearrangements
from tuner.models.passes.graph import (
    LARGEST_BUILT_IN,
    Expr,
    array_of,
    dtype_of,
    is_constant,
    rewrite,
    settle,
    shape_of,
    without_repeats,
)
from tuner.models.passes.sharing import remove_markers
from warmtune._runtime.signature import Tensor


def fuse_untuned(module: Any, target: Any, write: Callable[[memoryview], object]) -> tuple[Any, list[Tensor]]:
    """Return the fused module, and the weights that it takes after its inputs. `write` gets their bytes in order."""
    module = lower_untuned(settle(module, rearrangements))
    module, weights = _lift_weights(module, write)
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


def _lift_weights(module: Any, write: Callable[[memoryview], object]) -> tuple[Any, list[Tensor]]:
    """Turn large constants into parameters of `main`, and write each distinct one once."""
    parameters: dict[tuple[Any, ...], Expr] = {}

    @relax.expr_functor.mutator
    class Lift(relax.PyExprMutator):  # type: ignore[misc]
        def visit_call_(self, call: Expr) -> Expr:
            call = self.visit_expr_post_order(call)
            return relax.Call(call.op, [lifted(arg) for arg in call.args], call.attrs, call.ty_args)

    def lifted(expr: Expr) -> Expr:
        if isinstance(expr, relax.Tuple):
            return relax.Tuple([lifted(field) for field in expr.fields])
        # An empty constant is lifted too, since TVM cannot load a library that holds one.
        if not is_constant(expr) or 0 < math.prod(shape_of(expr)) <= LARGEST_BUILT_IN:
            return expr
        content = array_of(expr).reshape(-1).view("uint8").data
        key = (shape_of(expr), dtype_of(expr), hashlib.sha256(content).digest())
        if key not in parameters:
            parameters[key] = relax.Var(f"weight{len(parameters)}", expr.ty)
            write(content)
        return parameters[key]

    main = Lift(module).visit_expr(module["main"])
    module = module.clone()
    module["main"] = relax.Function([*main.params, *parameters.values()], main.body, main.ret_ty, attrs=main.attrs)
    return module, [Tensor(var.name, shape_of(var), dtype_of(var)) for var in parameters.values()]
