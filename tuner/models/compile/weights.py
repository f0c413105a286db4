"""Takes the large constants out of a module, and stores each distinct one once."""

import hashlib
import math
from collections.abc import Callable
from typing import Any

from tvm import relax

from tuner.models.passes.graph import LARGEST_BUILT_IN, Expr, array_of, dtype_of, is_constant, name_of, shape_of
from warmtune._runtime.bundle import Packed
from warmtune._runtime.signature import Tensor

_PACKING = "pack with "


class WeightsFile:
    """The weights of a folder, which all its programs share. `write` gets the bytes of each new one."""

    def __init__(self, write: Callable[[memoryview], object] = len) -> None:
        self._write = write
        self._places: dict[tuple[Any, ...], int] = {}
        self.tensors: list[Tensor] = []

    def add(self, weights: Expr) -> int:
        """Store a constant unless an equal one is stored, and return its place."""
        content = array_of(weights).reshape(-1).view("uint8").data
        key = (shape_of(weights), dtype_of(weights), hashlib.sha256(content).digest())
        if key not in self._places:
            self._places[key] = len(self.tensors)
            self.tensors.append(Tensor(f"weight{len(self.tensors)}", *key[:2]))
            self._write(content)
        return self._places[key]


def packed_on_loading(library: str, weights: list[Expr], nbytes: int) -> Expr:
    """Stand in for what a library's `prepare` makes of these constants, until `lift_weights` makes it a parameter."""
    return relax.call_dps_packed(_PACKING + library, weights, relax.TensorType((nbytes,), "uint8"))


def lift_weights(module: Any, file: WeightsFile) -> tuple[Any, list[int | Packed]]:
    """Turn large constants and packed weights into parameters of `main`, and say what to pass for each."""
    parameters: dict[int | Packed, Expr] = {}

    def parameter(argument: int | Packed, like: Expr) -> Expr:
        return parameters.setdefault(argument, relax.Var(f"weight{len(parameters)}", like.ty))

    @relax.expr_functor.mutator
    class Lift(relax.PyExprMutator):  # type: ignore[misc]
        def visit_call_(self, call: Expr) -> Expr:
            function = getattr(call.args[0], "global_symbol", "") if name_of(call) == "call_dps_packed" else ""
            if function.startswith(_PACKING):
                library, places = function.removeprefix(_PACKING), tuple(map(file.add, call.args[1].fields))
                return parameter(Packed(library=library, weights=places, nbytes=shape_of(call)[0]), call)
            call = self.visit_expr_post_order(call)
            return relax.Call(call.op, [lifted(arg) for arg in call.args], call.attrs, call.ty_args)

    def lifted(expr: Expr) -> Expr:
        if isinstance(expr, relax.Tuple):
            return relax.Tuple([lifted(field) for field in expr.fields])
        # An empty constant is lifted too, since TVM cannot load a library that holds one.
        if not is_constant(expr) or 0 < math.prod(shape_of(expr)) <= LARGEST_BUILT_IN:
            return expr
        return parameter(file.add(expr), expr)

    main = Lift(module).visit_expr(module["main"])
    module = module.clone()
    module["main"] = relax.Function([*main.params, *parameters.values()], main.body, main.ret_ty, attrs=main.attrs)
    return module, list(parameters)
