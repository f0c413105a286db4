"""Typical formulas, and random ones for property tests."""

import math
import random
from collections.abc import Sequence
from typing import Any

EXAMPLES = (
    {
        "op": "formula",
        "inputs": {"x": [4096, 1024], "g": [1024]},
        "define": ["s[i] = mean(x[i,c] ** 2)", "y[i,c] = x[i,c] * rsqrt(s[i] + 1e-6) * g[c]"],
    },
    {
        "op": "formula",
        "inputs": {"x": [8, 112, 112, 64]},
        "define": ["y[n,p,q,c] = max(x[n, 2*p+i-1, 2*q+j-1, c])"],
        "extents": {"p": 56, "q": 56, "i": 3, "j": 3},
        "fill": {"x": "-inf"},
    },
)

_EXTENTS = (1, 1, 2, 3, 3, 4, 5, 7, 8, 8, 12, 13, 16, 16, 24, 31, 32, 64, 67, 96, 128, 257, 1024, 2053)
_FLOAT_TYPES = ("float32", "float16", "bfloat16")
_MOST_POINTS = 40_000
_FORMS = (
    *("{} + {}", "{} - {}", "{} * {}", "{} * {}", "maximum({}, {})", "minimum({}, {})", "{} / (1 + abs({}))"),
    *("where({} < {}, {}, {})", "where({} >= 0 and not {} > 1, {}, 0.5)", "({} != {}) + ({} <= 0 or {} == 1)"),
    *("-{}", "{} ** 2", "{} ** 3", "(abs({}) + 0.5) ** -1.5", "{} // 3", "{} % 3", "floor({} * 2)", "{} / {}"),
    *("exp(minimum({}, 4))", "log(abs({}) + 0.1)", "sqrt(abs({}))", "rsqrt({} ** 2 + 1)", "log({} + 5)"),
    *(f"{name}({{}})" for name in ("tanh", "erf", "sin", "cos", "sigmoid", "relu", "relu6", "gelu", "silu")),
)
_SUBSCRIPTS = (
    *("{i} + 1", "{i} - 2", "2 * {i}", "{i} // 2", "{i} % 4", "{n} - 1 - {i}", "({i} + 8) % {n}", "abs({i} - 3)", "0"),
    *("{i} + {j} - 1", "2 * {i} + {j}", "{i} - 8", "({i} - {j}) // 3", "minimum({i} * {j}, 5)"),
)


def random_formula(rng: random.Random) -> dict[str, Any]:
    """A request that mixes maps, transposes, gathers, windows, reductions and contractions."""
    return _Writer(rng).request()


class _Writer:
    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._extents = {name: rng.choice(_EXTENTS) for name in "ijkl"[: rng.randint(1, 4)]}
        while math.prod(self._extents.values()) > _MOST_POINTS:
            self._extents[rng.choice(list(self._extents))] = rng.choice(_EXTENTS)
        self._inputs: dict[str, dict[str, Any]] = {}
        self._floats: list[str] = []
        self._axes: dict[str, list[str]] = {}
        """The indices that the axes of each tensor were made for."""
        self._used: set[str] = set()

    def request(self) -> dict[str, Any]:
        rng, lines, defined = self._rng, [], []
        for number in range(rng.choice((1, 1, 2, 2, 3, 4))):
            left = self._some(list(self._extents))
            lines.append(f"t{number}[{', '.join(left) or '()'}] = {self._right_side(left)}")
            self._axes[f"t{number}"] = left
            self._used.update(left)
            defined.append(f"t{number}")
        types = (None,) * 8 + (*_FLOAT_TYPES, "int32", "int64", "bool")
        outputs = [name for name in defined if name == defined[-1] or rng.random() < 0.3]
        filled = [name for name in (*self._floats, *defined) if rng.random() < 0.3]
        return {
            "op": "formula",
            "dtype": rng.choice(_FLOAT_TYPES),
            "inputs": self._inputs,
            "define": lines,
            "outputs": [{"name": name, "dtype": rng.choice(types)} for name in rng.sample(outputs, len(outputs))],
            "extents": {name: size for name, size in self._extents.items() if name in self._used},
            "fill": {name: rng.choice((1, -2, 0.1, "-inf") if name in self._floats else (1, -2)) for name in filled},
        }

    def _some(self, indices: Sequence[str]) -> list[str]:
        """Most of the indices, usually in their order."""
        kept = [name for name in indices if self._rng.random() < 0.7]
        return self._rng.sample(kept, len(kept)) if self._rng.random() < 0.3 else kept

    def _right_side(self, left: list[str]) -> str:
        rng, others = self._rng, [name for name in self._extents if name not in left]
        if not others or rng.random() < 0.2:
            value = self._expression(left, rng.randint(0, 3))
            if len(left) > 1 and rng.random() < 0.3:
                value += f" + {self._input(left[::-1], None)}[{', '.join(left[::-1])}]"
            return value
        scope = [name for name in self._extents if name in left or name in others[: rng.randint(1, 3)]]
        if len(left) > 1 and rng.random() < 0.5:
            operands = (self._read([name for name in scope if name != lacking], whole=True) for lacking in left[-2:])
            term = rng.choice(("{} * {}", "abs({} - {})")).format(*operands)
        else:
            term = self._expression(scope, rng.randint(0, 2))
        reduction = f"{rng.choice(('sum', 'sum', 'mean', 'max', 'min'))}({term})"
        return reduction if rng.random() < 0.6 else f"{reduction} + {self._expression(left, 1)}"

    def _expression(self, scope: Sequence[str], depth: int) -> str:
        rng = self._rng
        if depth:
            form = rng.choice(_FORMS)
            return form.format(*(f"({self._expression(scope, rng.randrange(depth))})" for _ in range(form.count("{}"))))
        if scope and rng.random() < 0.1:
            self._used.add(name := rng.choice(scope))
            return name
        return rng.choice(("2", "0.25")) if rng.random() < 0.05 else self._read(scope, whole=rng.random() < 0.6)

    def _read(self, scope: Sequence[str], *, whole: bool) -> str:
        rng = self._rng
        known = [name for name, axes in self._axes.items() if set(axes) <= set(scope) or rng.random() < 0.1]
        if known and rng.random() < 0.6:
            tensor = rng.choice((known[-1], rng.choice(known)))
        else:
            dtype = rng.choice((None,) * 10 + (*_FLOAT_TYPES, "int32", "int64", "bool"))
            in_order = whole and rng.random() < 0.8
            axes = list(scope) if in_order else rng.sample(scope, len(scope)) if whole else self._some(scope)
            tensor = self._input(axes, dtype)
        return f"{tensor}[{', '.join(self._subscript(axis, scope) for axis in self._axes[tensor]) or '()'}]"

    def _input(self, axes: list[str], dtype: str | None) -> str:
        name = f"x{len(self._inputs)}"
        self._inputs[name] = {"shape": [self._extents[axis] for axis in axes], "dtype": dtype}
        self._axes[name] = axes
        self._floats += [name] * (dtype in (None, *_FLOAT_TYPES))
        return name

    def _subscript(self, axis: str, scope: Sequence[str]) -> str:
        rng, chance = self._rng, self._rng.random()
        if not scope:
            return "0"
        i, j = axis if axis in scope else rng.choice(scope), rng.choice(scope)
        form = "{i}" if chance < 0.8 else rng.choice(_SUBSCRIPTS)
        if chance > 0.97:
            form = self._input([j], rng.choice(("int32", "int64"))) + "[{j}]"
        self._used.update(name for name, mark in ((i, "{i}"), (j, "{j}")) if mark in form)
        return form.format(i=i, j=j, n=self._extents[axis])
