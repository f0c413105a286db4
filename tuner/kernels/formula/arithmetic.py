"""The operations of the notation as TIR, on scalars or on a CPU's vectors. A device supplies a few primitives."""

import functools
import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence

from tuner.kernels.cpu.vectors import lanes_of, polynomial, splat, vector_type
from tuner.kernels.program import Expr, Program, cast, const, dtype_of
from tuner.kernels.tir import tirx
from tuner.ops.lib.notation.nodes import COMPARISONS, Node, apply, number, rewrite, walk
from tuner.ops.lib.notation.parser import parse_function
from warmtune._runtime.dtypes import DTYPES

_ERFC_SERIES = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_ERFC_SCALE = 0.3275911
"""Formula 7.1.26 of Abramowitz and Stegun, whose absolute error is under 1.5e-7."""
_NEAR_ZERO = 0.3
_TANH_NEAR_ZERO = [62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0]
_ERF_NEAR_ZERO = [2 / math.sqrt(math.pi) / divisor for divisor in (216, -42, 10, -3, 1)]
"""Taylor series in x², for the small arguments at which the other formulas would cancel."""
_LARGEST_INTEGER = 2**63 - 1
_COMBINERS = {"sum": "add", "max": "maximum", "min": "minimum"}


def is_float(value: Expr) -> bool:
    return dtype_of(value).startswith("float")


def converted(value: Expr, dtype: str) -> Expr:
    return cast(value, vector_type(dtype, lanes_of(value)))


def constant(value: float) -> Expr:
    """A float32 or an int64. An infinity is given by its bits, since CUDA's name for it needs a header."""
    if isinstance(value, int):
        return const(value, "int64")
    bits = struct.pack("f", value)
    if math.isinf(value):
        return tirx.reinterpret("float32", const(struct.unpack("I", bits)[0], "uint32"))
    return const(struct.unpack("f", bits)[0], "float32")


def like(model: Expr, value: float) -> Expr:
    """A number with the type and lanes of another value."""
    return splat(constant(float(value) if is_float(model) else int(value)), lanes_of(model))


def choose(condition: Expr, yes: Expr, no: Expr) -> Expr:
    if isinstance(condition, bool):
        return yes if condition else no
    lanes = max(map(lanes_of, (condition, yes, no)))
    return tirx.Select(condition, *(widened(each, lanes) for each in (yes, no)))


def widened(value: Expr, lanes: int) -> Expr:
    """A scalar in every lane, or a vector as it is."""
    return value if lanes_of(value) == lanes else splat(value, lanes)


def neutral(reduction: Node) -> Expr:
    limit = math.inf if reduction.kind == "float" else _LARGEST_INTEGER
    return constant({"sum": type(limit)(0), "max": -limit, "min": limit}[reduction.op])


class Arithmetic(ABC):
    """Floats are float32 and integers int64. A comparison gives a boolean, which turns into 0 or 1 where it is used."""

    def __init__(self, p: Program) -> None:
        self._p = p

    @abstractmethod
    def exp(self, x: Expr) -> Expr: ...

    def decay(self, x: Expr) -> Expr:
        """`exp` of a number that is not positive."""
        return self.exp(x)

    @abstractmethod
    def sigmoid(self, x: Expr) -> Expr: ...

    @abstractmethod
    def reciprocal(self, x: Expr) -> Expr:
        """Of a number from 1 up, within two units in the last place."""

    @abstractmethod
    def library(self, function: str, *args: Expr) -> Expr:
        """`log`, `sqrt`, `rsqrt`, `sin`, `cos`, `floor`, `pow` or `fmod`, for any argument."""

    def keep(self, value: Expr) -> Expr:
        """Compute a value here, once. TVM would look through a `let`, at a cost exponential in a formula's depth."""
        return self._p.variable(value, "value")[0]

    def activate(self, activation: str, x: Expr) -> Expr:
        """A named activation, or a formula of `x`. Only `relu` takes an integer."""
        x = self._p.let(x, "x")
        if activation in ("relu", "relu6"):
            positive = self.limit("maximum", splat(0, lanes_of(x), "float32" if is_float(x) else "int32"), x)
            return positive if activation == "relu" else self.limit("minimum", like(x, 6), positive)
        if activation in ("gelu", "silu"):
            return self.gelu(x) if activation == "gelu" else self.silu(x)
        root, values = rewrite(parse_function(activation)[0], _without_shifted_tanh), dict[Node, Expr]()
        for node in walk([root]):
            values[node] = self.keep(x) if node.op == "read" else self.apply(node, [values[a] for a in node.args])
        return widened(values[root], lanes_of(x))

    def apply(self, node: Node, args: Sequence[Expr]) -> Expr:
        """The value of an operation or a number."""
        if node.op == "number":
            return constant(node.detail)
        if node.op == "where":
            return self.keep(choose(self._truth(args[0]), *map(self._numeric, args[1:])))
        lanes = max(map(lanes_of, args))
        args = [widened(self._numeric(arg), lanes) for arg in args]
        if node.op in COMPARISONS:
            return compare(node.op, *args)
        return self.keep(self._unary(node.op, *args) if len(args) == 1 else self._binary(node.op, *args))

    def combine(self, reduction: Node, *values: Expr) -> Expr:
        """Some terms or partial results of a reduction as one, pairwise."""
        if len(values) == 1:
            return self._numeric(values[0])
        a, b = (self.combine(reduction, *half) for half in (values[: len(values) // 2], values[len(values) // 2 :]))
        lanes = max(lanes_of(a), lanes_of(b))
        return self.keep(self._binary(_COMBINERS[reduction.op], widened(a, lanes), widened(b, lanes)))

    def for_storing(self, value: Expr, dtype: str) -> Expr:
        """A value as float32 for a float type, and otherwise as `dtype`. A bool is 0 or 1 in uint8."""
        if dtype == "bool":
            return converted(self._truth(value), "uint8")
        if DTYPES[dtype].is_float or not is_float(value):
            return converted(self._numeric(value), "float32" if DTYPES[dtype].is_float else dtype)
        limit, lanes = 2 ** (DTYPES[dtype].bits - 1), lanes_of(value)
        inside = converted(choose(tirx.abs(value) < like(value, limit), value, like(value, 0)), dtype)
        largest = splat(limit - 1, lanes, dtype)
        return choose(value >= like(value, limit), largest, choose(value <= like(value, -limit), ~largest, inside))

    def _numeric(self, value: Expr) -> Expr:
        return converted(value, "int64") if dtype_of(value).startswith("bool") else value

    def _truth(self, value: Expr) -> Expr:
        return value if dtype_of(value).startswith("bool") else compare("ne", value, like(value, 0))

    def _binary(self, op: str, a: Expr, b: Expr) -> Expr:
        if op in ("maximum", "minimum"):
            return self.extreme(op, a, b)
        if op == "pow":
            return self.library(op, a, b)
        if op not in ("floordiv", "mod"):
            return getattr(tirx, op.title())(a, b)  # Python's operators would turn inf * 0 into 0.
        if is_float(a):
            return self._divide_floats(op, self.keep(a), self.keep(b))
        # Dividing by 0 gives 0. Both 0 and -1 can stop a processor, so neither reaches the division.
        is_special = tirx.And(tirx.LE(like(b, -1), b), tirx.LE(b, like(b, 0)))
        divisor = self.keep(choose(is_special, like(b, 1), b))
        return tirx.FloorMod(a, divisor) if op == "mod" else choose(is_special, a * b, tirx.FloorDiv(a, divisor))

    def _divide_floats(self, op: str, a: Expr, b: Expr) -> Expr:
        """Python's `//` or `%`. Both start from C's remainder, which is exact where a - floor(a / b) b is not."""
        zero, rest = like(a, 0), self.keep(self.library("fmod", a, b))
        has_wrong_sign = tirx.Or(tirx.And(rest < zero, zero < b), tirx.And(zero < rest, b < zero))
        if op == "mod":
            return choose(has_wrong_sign, rest + b, rest)
        nearly_whole = (a - rest) / b + choose(has_wrong_sign, like(a, -0.5), like(a, 0.5))
        return choose(tirx.EQ(b, zero), a / b, self.library("floor", nearly_whole))

    def extreme(self, op: str, a: Expr, b: Expr) -> Expr:
        """`maximum` or `minimum`, which gives NaN if either is."""
        wins = tirx.GT(a, b) if op == "maximum" else tirx.LT(a, b)
        return choose(tirx.Or(wins, compare("ne", a, a)) if is_float(a) else wins, a, b)

    def limit(self, op: str, bound: Expr, x: Expr) -> Expr:
        """`extreme`, where the bound is known not to be NaN."""
        return self.extreme(op, bound, x)

    def _unary(self, op: str, x: Expr) -> Expr:
        if op == "float":
            return converted(x, "float32")
        if op == "neg":
            return tirx.Mul(x, like(x, -1))
        if op == "abs":
            return tirx.abs(x) if is_float(x) else choose(tirx.LT(x, like(x, 0)), x * like(x, -1), x)
        functions = {"exp": self.exp, "sigmoid": self.sigmoid, "tanh": self._tanh, "erf": self._erf}
        functions |= {"gelu": self.gelu, "silu": self.silu}
        return functions.get(op, functools.partial(self.library, op))(self.keep(x))

    def silu(self, x: Expr) -> Expr:
        return x * self.sigmoid(x)

    def gelu(self, x: Expr) -> Expr:
        """gelu(x) = max(x, 0) - |x| erfc(|x| / √2) / 2, which needs no branch, unlike the library's erf."""
        size = self._p.let(tirx.abs(x), "size")
        return tirx.max(like(x, 0), x) - size * self._erfc(size, math.sqrt(0.5), 0.5)

    def _erfc(self, size: Expr, scale: float = 1.0, weight: float = 1.0) -> Expr:
        """`weight * erfc(scale * size)`, for a size that is not negative."""
        t = self._p.let(self.reciprocal(size * like(size, _ERFC_SCALE * scale) + like(size, 1)), "t")
        series = polynomial(t, [weight * coefficient for coefficient in _ERFC_SERIES])
        return series * t * self.decay(size * size * like(size, -scale * scale))

    def _erf(self, x: Expr) -> Expr:
        return self._odd(x, _ERF_NEAR_ZERO, like(x, 1) - self._erfc(tirx.abs(x)))

    def _tanh(self, x: Expr) -> Expr:
        return self._odd(x, _TANH_NEAR_ZERO, like(x, 1) - like(x, 2) * self.sigmoid(tirx.abs(x) * like(x, -2)))

    def _odd(self, x: Expr, series: list[float], of_size: Expr) -> Expr:
        """An odd function, from its series near zero and its value at |x| elsewhere."""
        of_size = self.keep(of_size)
        far = choose(x < like(x, 0), of_size * like(x, -1), of_size)
        return choose(tirx.abs(x) < like(x, _NEAR_ZERO), x * polynomial(self._p.let(x * x), series), far)


def _without_shifted_tanh(node: Node) -> Node:
    """Write 1 + tanh z, as in the usual GELU, as 2 sigmoid 2z, which takes far fewer instructions."""
    for one, other in (node.args, node.args[::-1]) if node.op == "add" else ():
        if other.op == "tanh" and one.op == "number" and one.detail == 1:
            return apply("mul", number(2.0), apply("sigmoid", apply("mul", number(2.0), other.args[0])))
    return node


def compare(op: str, a: Expr, b: Expr) -> Expr:
    """LLVM's `!=` is false for a NaN, where Python's is true."""
    return tirx.Not(tirx.EQ(a, b)) if op == "ne" else getattr(tirx, op.upper())(a, b)
