"""Integer algebra on a thread's coordinates, done while the kernel is written.

With `d = 8t + lane`, it finds that `d % 64` is `8 (t % 8) + lane` and that `d < 64` is `t < 8`. The eight addresses
then differ by constants under one condition, which makes them one vector.
"""

import functools
import math
import operator
from collections import Counter
from typing import Any, NamedTuple

from tuner.kernels.program import Expr, Program, cast, const
from tuner.kernels.tir import tirx

Terms = tuple[tuple[tuple[int, ...], int], ...]
"""A sum of products of atoms, each with its coefficient. Atoms are known by their numbers."""


class Index(NamedTuple):
    """A polynomial in values that only the running kernel knows."""

    constant: int = 0
    terms: Terms = ()

    @property
    def factor(self) -> int:
        """The greatest known divisor of the part that is not constant; 0 if there is none."""
        return math.gcd(*(coefficient for _, coefficient in self.terms))

    def plus(self, other: "Index", scale: int = 1) -> "Index":
        if not other.terms:
            return Index(self.constant + scale * other.constant, self.terms)
        sums = dict(self.terms)
        for atoms, coefficient in other.terms:
            sums[atoms] = sums.get(atoms, 0) + scale * coefficient
        return Index(self.constant + scale * other.constant, tuple(sorted(term for term in sums.items() if term[1])))

    def times(self, other: "Index") -> "Index":
        if not other.terms:
            return Index().plus(self, other.constant)
        sums: Counter[tuple[int, ...]] = Counter()
        for left, a in (*self.terms, ((), self.constant)):
            for right, b in (*other.terms, ((), other.constant)):
                sums[tuple(sorted(left + right))] += a * b
        return Index(sums.pop(()), tuple(sorted(term for term in sums.items() if term[1])))

    def shrunk(self, factor: int) -> "Index":
        """The floor of its quotient by a divisor of all its coefficients."""
        return Index(self.constant // factor, tuple((atoms, each // factor) for atoms, each in self.terms))


class _Atom(NamedTuple):
    op: str
    operand: Any
    """An `Index`, or a variable's expression."""
    divisor: int = 1


class Algebra:
    """Makes the atoms of indices, and writes an index as TIR when it is needed."""

    def __init__(self, p: Program, dtype: str) -> None:
        self._p, self.dtype = p, dtype
        self._atoms: list[_Atom] = []
        self._numbers: dict[_Atom, int] = {}
        self.written: dict[object, Any] = {}
        """What has been written in the current scope of the kernel."""

    def variable(self, value: Expr) -> Index:
        if isinstance(value, int):
            return Index(value)
        self._atoms.append(_Atom("variable", cast(value, self.dtype)))
        return Index(0, (((len(self._atoms) - 1,), 1),))

    def _atom(self, *parts: Any) -> Index:
        number = self._numbers.setdefault(_Atom(*parts), len(self._atoms))
        if number == len(self._atoms):
            self._atoms.append(_Atom(*parts))
        return Index(0, (((number,), 1),))

    def divmod(self, index: Index, divisor: int) -> tuple[Index, Index]:
        """Python's quotient and remainder. Whatever the divisor divides is kept out of the new atoms."""
        whole = Index(index.constant - index.constant % divisor, tuple(t for t in index.terms if t[1] % divisor == 0))
        rest = index.plus(whole, -1)
        if not rest.terms:
            return whole.shrunk(divisor), rest
        common = math.gcd(rest.factor, divisor)
        quotient, remainder = (self._atom(op, rest.shrunk(common), divisor // common) for op in ("//", "%"))
        return whole.shrunk(divisor).plus(quotient), Index(rest.constant % common).plus(remainder, common)

    def compare(self, op: str, a: Index, b: Index) -> Index:
        """1 where `lt`, `le`, `eq` or `ne` holds, and 0 elsewhere."""
        difference = a.plus(b, -1)
        if not difference.terms:
            return Index(int(getattr(operator, op)(difference.constant, 0)))
        if op in ("eq", "ne"):
            return self._atom(op, difference)
        return self._atom("lt", difference.plus(Index(op == "le"), -1).shrunk(difference.factor))

    def expression(self, index: Index) -> Expr:
        if not index.terms:
            return self._number(index.constant)
        if index.terms not in self.written:
            products = (
                functools.reduce(operator.mul, map(self._atom_value, atoms)) * self._number(coefficient)
                for atoms, coefficient in index.terms
            )
            self.written[index.terms] = self._p.let(functools.reduce(operator.add, products), "index")
        base = self.written[index.terms]
        return base + self._number(index.constant) if index.constant else base

    def condition(self, index: Index) -> Expr:
        """Whether it is not zero: an expression, or a `bool` where that is known."""
        if not index.terms:
            return index.constant != 0
        ((atoms, _), *others) = index.terms
        if others or index.constant or len(atoms) > 1 or self._atoms[atoms[0]].op not in ("lt", "eq", "ne"):
            return tirx.NE(self.expression(index), self._number(0))
        op, operand, _ = self._atoms[atoms[0]]
        return getattr(tirx, op.upper())(self.expression(Index(0, operand.terms)), self._number(-operand.constant))

    def _atom_value(self, number: int) -> Expr:
        op, operand, divisor = self._atoms[number]
        if op == "variable":
            return operand
        if number not in self.written:
            if op in ("//", "%"):
                value = (tirx.FloorDiv if op == "//" else tirx.FloorMod)(
                    self.expression(operand), self._number(divisor)
                )
            else:
                value = cast(self.condition(Index(0, (((number,), 1),))), self.dtype)
            self.written[number] = self._p.let(value, "atom")
        return self.written[number]

    def _number(self, value: int) -> Expr:
        """A coefficient overflows only in the address of an element that lies outside its tensor, so it may wrap."""
        half = 2**31 if self.dtype == "int32" else 2**63
        return const((value + half) % (2 * half) - half, self.dtype)
