"""Copies the operands into the words that the micro-kernel multiplies."""

from collections.abc import Iterator
from contextlib import contextmanager

from tuner.kernels.cpu import vectors
from tuner.kernels.cpu.linear.plan import Operand, Params
from tuner.kernels.cpu.loops import loop, shared_loop, sweep
from tuner.kernels.cpu.vectors import splat
from tuner.kernels.family import ceil_div
from tuner.kernels.program import Array, Expr, Program, cast, minimum, select
from tuner.kernels.tir import tirx
from warmtune._runtime.dtypes import FP8


class Decoder:
    """Reads the rows of one operand. Create it outside any loop."""

    def __init__(self, p: Program, f: Params, operand: Operand) -> None:
        self._p, self._f, (name, self._encoding, self._layout) = p, f, operand
        self.stored = p.tensor(name)
        names = (self._encoding.scale, self._encoding.zero)
        self._inputs = {name: p.tensor(name) for name in names if isinstance(name, str)}

    def scale(self, row: Expr, span: Expr = 0) -> Expr:
        """The scale of one of the spans into which the scales divide a row."""
        return self._of_span(self._encoding.scale, row, span) if self._encoding.scale else 1.0

    def zero(self, row: Expr, span: Expr) -> Expr:
        zero = self._encoding.zero
        return self._of_span(zero, row, span) if isinstance(zero, str) else float(zero)

    @contextmanager
    def values(self, row: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loop over a row, and yield each term's number and real value."""
        p, k, terms = self._p, self._f.k, self._layout.scale_terms
        with loop(p, ceil_div(k, terms), "span") as span:
            scale = p.let(self.scale(row, span), "scale")
            offset = p.let(self.zero(row, span), "zero")
            with loop(p, minimum(terms, k - span * terms), "term", rolled=False) as at:
                term = p.let(span * terms + at, "term")
                yield term, (self._stored_value(row * k + term) - offset) * scale

    def _of_span(self, name: str, row: Expr, span: Expr) -> Expr:
        place = row // self._layout.scale_rows * self._layout.scale_pitch + span
        return vectors.load(self._inputs[name], place, 1, self._encoding.scale_dtype)

    def _stored_value(self, place: Expr) -> Expr:
        stored = self._encoding.stored
        if stored == "int4":
            return cast(cast(self.stored[place >> 1], "int32") >> cast(place & 1, "int32") * 4 & 15, "float32")
        if stored != FP8:
            return cast(vectors.load(self.stored, place, 1, stored), "float32")
        bits = self._p.let(cast(self.stored[place], "int32"), "bits")
        magnitude = self._p.let(bits & 0x7F, "magnitude")
        normal = tirx.reinterpret("float32", select(magnitude == 0x7F, 0x7FC00000, (magnitude << 20) + (120 << 23)))
        return select(magnitude < 8, cast(magnitude, "float32") * 2.0**-9, normal) * cast(
            1 - (bits >> 7) * 2, "float32"
        )


def stage_input(p: Program, f: Params) -> None:
    """Write `a` at the start of the workspace."""
    a, staged = Decoder(p, f, f.a), p.tensor("workspace", "int16" if f.integers else "float32")
    with shared_loop(p, f.staging_threads, f.m) as (_, (row,)):
        if f.integers:
            staged[(row + 1) * f.depth * 2 - 1] = 0  # an odd k leaves half a word
            for at, lanes in sweep(p, f.k, 2 * f.lanes):
                values = cast(a.stored[vectors.span(row * f.k + at, lanes)], vectors.vector_type("int16", lanes))
                staged[vectors.span(row * f.depth * 2 + at, lanes)] = values
        else:
            with a.values(row) as (term, value):
                staged[row * f.depth + term] = value


class PanelWriter:
    """Writes panels of weights as [word of k, column]. Create it outside any loop."""

    def __init__(self, p: Program, f: Params, target: str, byte_offset: Expr = 0) -> None:
        self._p, self._f, self._b = p, f, Decoder(p, f, f.b)
        self._floats: Array = p.tensor(target, "float32", byte_offset)
        self._halves: Array = p.tensor(target, "int16", byte_offset)
        self._words, self._stored_words = p.tensor(target, "int32", byte_offset), p.tensor("b", "int32")

    def write(self, start: Expr, group: Expr, panel: Expr) -> None:
        """Write one panel from the word `start` on. Columns past the end repeat the last one."""
        p, f, b = self._p, self._f, self._b
        with loop(p, f.width, "column") as column:
            row, first = p.let(group * f.n + minimum(panel * f.width + column, f.n - 1), "row"), start + column
            if f.integers:
                self._floats[first + f.depth * f.width] = b.scale(row)
                self._floats[first + (f.depth - 1) * f.width] = 0  # an odd k leaves half a word
                with loop(p, f.k, "term", rolled=False) as term:
                    place = (first + (term >> 1) * f.width) * 2 + (term & 1)
                    self._halves[place] = cast(b.stored[row * f.k + term], "int16")
            elif f.per_word:
                self._copy_words(first, row)
            else:
                with b.values(row) as (term, value):
                    self._floats[first + term * f.width] = value

    def _copy_words(self, first: Expr, row: Expr) -> None:
        p, f, b = self._p, self._f, self._b
        groups, words = f.b.layout.scale_pitch, f.group_lines - 2
        with loop(p, groups, "group") as group:
            start, scale = p.let(first + group * f.group_lines * f.width, "start"), p.let(b.scale(row, group), "scale")
            self._floats[start], self._floats[start + f.width] = scale, scale * (0.0 - b.zero(row, group))
            with loop(p, words, "word") as word:
                self._words[start + (2 + word) * f.width] = self._stored_words[(row * groups + group) * words + word]


def decode_lanes(words: Expr, place: Expr, f: Params) -> Expr:
    """The narrow weight at one place of each word, as a float32 that is yet to be scaled."""
    bits = 32 // f.per_word
    if f.b.encoding.stored == "int4":
        stored = words >> splat(place * bits, f.lanes, "int32") & splat(15, f.lanes, "int32")
    else:
        stored = words << splat(24 - place * bits, f.lanes, "int32") >> splat(24, f.lanes, "int32")
    return cast(stored, vectors.vector_type("float32", f.lanes))
