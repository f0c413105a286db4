"""Sizes that record what is done with them, so that a planner's arithmetic can be repeated without Python.

A `Symbolic` has an ordinary value, and ordinary code runs on it. Each operation adds a step to its `Trace`, and each
comparison adds a guard. For any other size at which the guards hold, that code would take the same branches, so the
steps give its results there too. Whatever needs a real number, such as `range` or `hash`, adds the guard that the value
is what it is now. That is always right, and only makes the trace hold for fewer sizes.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar

Operand = str | int | float
"""A number, or the name of a size or of an earlier step."""

ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "gcd": math.gcd,
}
COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}
ROUNDINGS: dict[str, Callable[[Any], int]] = {"ceil": math.ceil, "floor": math.floor, "rint": round}
_OPPOSITES = dict(zip(COMPARISONS, (">=", ">", "!=", "==", "<", "<="), strict=True))
_MOST_STEPS = 600

_tracing = ContextVar("tracing", default=False)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class TooLongError(Exception):
    """The code searches among many choices, so that its trace would hold for hardly any other size."""


class Step(NamedTuple):
    """One operation or, if `operation` is a comparison, one guard."""

    operation: str
    left: Operand
    right: Operand = 0
    is_float: bool = False


class Trace:
    """The steps and guards of one run, in order, each with its name."""

    def __init__(self) -> None:
        self.steps: dict[Step, str] = {}

    def add(self, step: Step) -> str:
        if len(self.steps) >= _MOST_STEPS:
            raise TooLongError
        return self.steps.setdefault(step, f"t{len(self.steps)}")


class Symbolic:
    """A number that follows from the traced sizes. It is no real `int`, so nothing can read it without a guard."""

    __array_ufunc__ = None

    def __init__(self, trace: Trace, name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """With this, `isinstance` takes the same branch as it would for the plain value."""
        return type(self.value)

    def apply(self, operation: str, left: Any, right: Any) -> Any:
        if not (isinstance(left, int | float | Symbolic) and isinstance(right, int | float | Symbolic)):
            return NotImplemented
        if type(right) is int and (operation, right) in (("+", 0), ("-", 0), ("*", 1), ("//", 1)):
            return left
        if type(left) is int and (operation, left) in (("+", 0), ("*", 1)):
            return right
        value = ARITHMETIC[operation](value_of(left), value_of(right))
        if isinstance(value, float) and operation in ("//", "%"):
            return ARITHMETIC[operation](float(left), float(right))
        if operation in ("/", "//", "%") and isinstance(right, Symbolic):
            right.compare("!=", 0)
        step = Step(operation, operand_of(left), operand_of(right), isinstance(value, float))
        return Symbolic(self.trace, self.trace.add(step), value)

    def compare(self, comparison: str, other: Any) -> Any:
        if not isinstance(other, int | float | Symbolic):
            return NotImplemented
        holds = COMPARISONS[comparison](self.value, value_of(other))
        if self.name != operand_of(other):
            self.trace.add(Step(comparison if holds else _OPPOSITES[comparison], self.name, operand_of(other)))
        return holds

    def rounded(self, rounding: str) -> "Symbolic":
        if isinstance(self.value, int):
            return self
        return Symbolic(self.trace, self.trace.add(Step(rounding, self.name)), ROUNDINGS[rounding](self.value))

    def fixed(self) -> Any:
        """Give the plain value, and limit the trace to the sizes that have it."""
        self.compare("==", self.value)
        return self.value

    def __bool__(self) -> bool:
        return bool(self.compare("!=", 0))

    def __index__(self) -> int:
        return operator.index(self.fixed())

    def __int__(self) -> int:
        return int(self.fixed())

    def __float__(self) -> float:
        return float(self.fixed())

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __repr__(self) -> str:
        return repr(self.fixed())

    def __neg__(self) -> Any:
        return self.apply("-", 0, self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self.apply("//", self, other), self.apply("%", self, other)

    def __ceil__(self) -> "Symbolic":
        return self.rounded("ceil")

    def __floor__(self) -> "Symbolic":
        return self.rounded("floor")

    def __round__(self) -> "Symbolic":
        return self.rounded("rint")


def _define_operators() -> None:
    for symbol, function in ARITHMETIC.items():
        if symbol != "gcd":
            setattr(Symbolic, f"__{function.__name__}__", lambda a, b, symbol=symbol: a.apply(symbol, a, b))
            setattr(Symbolic, f"__r{function.__name__}__", lambda b, a, symbol=symbol: b.apply(symbol, a, b))
    for symbol, function in COMPARISONS.items():
        setattr(Symbolic, f"__{function.__name__}__", lambda a, b, symbol=symbol: a.compare(symbol, b))


_define_operators()


def value_of(number: Any) -> Any:
    return number.value if isinstance(number, Symbolic) else number


def operand_of(number: Any) -> Operand:
    return number.name if isinstance(number, Symbolic) else number + 0  # The sum makes an integer of a bool.


@contextmanager
def tracing(sizes: Mapping[str, int]) -> Iterator[tuple[Trace, dict[str, Any]]]:
    """Give a new trace, and a `Symbolic` for each of the sizes."""
    trace, token = Trace(), _tracing.set(True)
    try:
        yield trace, {name: Symbolic(trace, name, size) for name, size in sizes.items()}
    finally:
        _tracing.reset(token)


def gcd(a: Any, b: Any) -> int:
    """`math.gcd`, for a planner whose operands may follow from a ranged size."""
    symbolic = a if isinstance(a, Symbolic) else b
    return symbolic.apply("gcd", a, b) if isinstance(symbolic, Symbolic) else math.gcd(a, b)


def cached_unless_tracing(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`functools.lru_cache`, for a function of sizes. Hashing them would limit a trace to their present values."""
    cached: Any = functools.lru_cache(maxsize=256, typed=True)(function)

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        return (function if _tracing.get() else cached)(*arguments, **options)

    return call
