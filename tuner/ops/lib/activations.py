"""Activations, in an epilogue or a gate: one of a few names, or a formula of `x` such as `x * sigmoid(1.702 * x)`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator

from tuner.arrays import Array
from tuner.ops.lib.notation import estimates
from tuner.ops.lib.notation.estimates import Estimate
from tuner.ops.lib.notation.parser import parse_function

ActivationName = Literal["relu", "relu6", "gelu", "silu"]
NAMED_ACTIVATIONS: tuple[str, ...] = get_args(ActivationName)
_NAMED_FORMULAS = {f"{name}(x)": name for name in NAMED_ACTIVATIONS} | {
    "x * sigmoid(x)": "silu",
    "sigmoid(x) * x": "silu",
}


def canonical_step(value: Any, names: Sequence[str] = NAMED_ACTIVATIONS) -> str:
    """One of the names, or the one spelling of a formula. A formula that spells out a named activation is that name."""
    if isinstance(value, str) and value.strip().lower() in names:
        return value.strip().lower()
    if not isinstance(value, str) or "x" not in value or (value.strip().isidentifier() and value.strip() != "x"):
        raise ValueError(f"should be one of {', '.join(map(repr, names))}, or a formula of x, not {str(value)[:40]!r}")
    node, spelling = parse_function(value)
    return next((name for text, name in _NAMED_FORMULAS.items() if parse_function(text)[0] == node), spelling)


Activation = Annotated[ActivationName | str, BeforeValidator(canonical_step)]


def activate_estimate(activation: str, x: Estimate) -> Estimate:
    """The reference for an activation, with a bound on the error of its result, given one on that of `x`."""
    node, _ = parse_function(f"{activation}(x)" if activation in NAMED_ACTIVATIONS else activation)
    return estimates.evaluate(node, lambda read, subscripts: x)


def activate(activation: str, x: Array) -> Array:
    """The reference for an activation."""
    return activate_estimate(activation, Estimate(x)).value
