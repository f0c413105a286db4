"""The products and the softmax of a tile, with a vector's lanes along its rows or within one row."""

from collections.abc import Callable

from tuner.kernels.cpu import vectors
from tuner.kernels.cpu.attention.tile import Reader, Tile
from tuner.kernels.cpu.loops import loop, sweep
from tuner.kernels.cpu.vectors import span, splat, vector_type
from tuner.kernels.program import Expr
from tuner.kernels.tir import tirx


class StripTile(Tile):
    """Lanes run along the rows. Both products then broadcast k and v, and the softmax does nothing across lanes."""

    def _product(
        self,
        lines: Expr,
        depth: Expr,
        left: Callable[[Expr, Expr], Expr],
        right: Expr,
        target: Expr,
        factor: Expr | None,
    ) -> None:
        """`target[line] = target[line] * factor + Σ left(line, k) * right[k]`. Both are strips in scratch."""
        p, lanes, scratch = self._p, self._params.lanes, self._scratch
        for first, height in sweep(p, lines, self._params.register_m):
            held = p.filled(vector_type("float32", lanes), height, "held", splat(0.0, lanes))
            with loop(p, depth, "k") as k:
                strip = p.let(scratch[span(right + k * lanes, lanes)], "strip")
                for line in range(height):
                    held[line] = splat(left(first + line, k), lanes) * strip + held[line]
            for line in range(height):
                place = span(target + (first + line) * lanes, lanes)
                scratch[place] = held[line] if factor is None else scratch[place] * factor + held[line]

    def _score(self, row: Expr, keys: Reader, count: Expr) -> None:
        queries = self._p.let(self._starts["queries"] + row * self._w.head_dim)
        self._product(
            count, self._w.head_dim, lambda at, column: keys(at, column, 1), queries, self._starts["scores"], None
        )

    def _add_values(self, row: Expr, values: Reader, count: Expr, factor: Expr) -> None:
        sums = self._p.let(self._starts["sums"] + row * self._w.head_dim)
        self._product(
            self._w.head_dim, count, lambda column, at: values(at, column, 1), self._starts["scores"], sums, factor
        )

    def _softmax(self, row: Expr, count: Expr) -> Expr:
        p, lanes, scratch, strip = self._p, self._params.lanes, self._scratch, span(row, self._params.lanes)
        top = p.variable(self._tops[strip], "top")
        with loop(p, count, "at") as at:
            top[0] = tirx.Max(scratch[span(self._starts["scores"] + at * lanes, lanes)], top[0])
        factor = p.let(vectors.exp(p, self._tops[strip] - top[0]), "factor")
        total = p.variable(splat(0.0, lanes), "total")
        with loop(p, count, "at") as at:
            place = span(self._starts["scores"] + at * lanes, lanes)
            weight = p.let(vectors.exp(p, scratch[place] - top[0]), "weight")
            scratch[place], total[0] = weight, total[0] + weight
        self._tops[strip], self._totals[strip] = top[0], self._totals[strip] * factor + total[0]
        return factor


class RowTile(Tile):
    """For the few rows of decoding, which would leave most lanes idle. Lanes run along the head, or along the keys."""

    def _score(self, row: Expr, keys: Reader, count: Expr) -> None:
        p, scratch, vector = self._p, self._scratch, self._params.vector
        query = p.let(self._starts["queries"] + row * self._w.head_dim, "query")
        with loop(p, count, "at") as at:
            partial = {lanes: p.variable(splat(0.0, lanes), "partial") for lanes in (vector, 1)}
            for column, lanes in sweep(p, self._w.head_dim, vector):
                partial[lanes][0] += keys(at, column, lanes) * scratch[span(query + column, lanes)]
            scratch[self._starts["scores"] + at] = vectors.fold(p, partial[vector][0]) + partial[1][0]

    def _softmax(self, row: Expr, count: Expr) -> Expr:
        p, scratch, vector, scores = self._p, self._scratch, self._params.vector, self._starts["scores"]
        tops = {lanes: p.variable(splat(self._tops[row], lanes), "tops") for lanes in (vector, 1)}
        for at, lanes in sweep(p, count, vector):
            tops[lanes][0] = tirx.Max(scratch[span(scores + at, lanes)], tops[lanes][0])
        top = p.let(tirx.Max(vectors.fold(p, tops[vector][0], tirx.Max), tops[1][0]), "top")
        totals = {lanes: p.variable(splat(0.0, lanes), "totals") for lanes in (vector, 1)}
        for at, lanes in sweep(p, count, vector):
            weights = p.let(vectors.exp(p, scratch[span(scores + at, lanes)] - splat(top, lanes)), "weights")
            scratch[span(scores + at, lanes)], totals[lanes][0] = weights, totals[lanes][0] + weights
        factor = p.let(vectors.exp(p, self._tops[row] - top), "factor")
        total = vectors.fold(p, totals[vector][0]) + totals[1][0]
        self._tops[row], self._totals[row] = top, self._totals[row] * factor + total
        return factor

    def _add_values(self, row: Expr, values: Reader, count: Expr, factor: Expr) -> None:
        p, scratch = self._p, self._scratch
        sums = p.let(self._starts["sums"] + row * self._w.head_dim, "sums")
        for column, lanes in sweep(p, self._w.head_dim, self._params.vector):
            held = p.variable(scratch[span(sums + column, lanes)] * splat(factor, lanes), "held")
            with loop(p, count, "at") as at:
                held[0] += values(at, column, lanes) * splat(scratch[self._starts["scores"] + at], lanes)
            scratch[span(sums + column, lanes)] = held[0]
