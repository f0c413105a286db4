"""A workload in which some sizes are ranges. It stands for all the ordinary workloads, or points, that lie in them."""

import functools
import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import ValidationError, model_serializer

from tuner.ops.lib.fields import MAX_DIMENSION
from tuner.ops.lib.workload import Arithmetic, Input, Workload
from warmtune._runtime.signature import (
    ALIGNMENT,
    RANGE_AS_TEXT,
    RANGED_FIELDS,
    RangedAxis,
    Signature,
    SizeRange,
    Tensor,
)

MOST_RANGES = 2
_PROBES = (200_000_033, 200_000_039)
"""Sizes that nothing else in a workload equals. They show where its tensors and its label hold a ranged size."""
_SPELLING = 'a range is {"min": 1, "max": 8192} or "1..8192"'

Sizes = tuple[int, ...]
"""A value for each range of a workload, in their order."""


class Span(NamedTuple):
    """The range of one field. Both ends are included."""

    name: str
    min: int
    max: int

    def __str__(self) -> str:
        return f"{self.min}..{self.max}"


class Ranged(Workload):
    """Any operator's fields, with `{"min", "max"}` for up to two of `m`, `rows`, `batch`, `q_len` and `kv_len`."""

    largest: Workload
    """The point at the end of every range. It gives this workload its tensors, arithmetic and coordinates."""
    spans: tuple[Span, ...]
    followers: tuple[tuple[str, str], ...] = ()
    """The fields that were left out and equal a ranged one on each call, each with that field."""

    @model_serializer
    def _as_request(self, info: Any) -> dict[str, Any]:
        fields = self.largest.model_dump(mode=info.mode, exclude_defaults=info.exclude_defaults)
        ranges = {span.name: {"min": span.min, "max": span.max} for span in self.spans}
        return {name: value for name, value in (fields | ranges).items() if name not in dict(self.followers)}

    @property
    def op(self) -> str:
        return self.largest.op

    @property
    def dtype(self) -> str:
        return self.largest.dtype

    @property
    def range_names(self) -> tuple[str, ...]:
        return tuple(span.name for span in self.spans)

    @property
    def least(self) -> Sizes:
        return tuple(span.min for span in self.spans)

    @property
    def most(self) -> Sizes:
        return tuple(span.max for span in self.spans)

    def named(self, sizes: Sizes) -> dict[str, int]:
        return dict(zip(self.range_names, sizes, strict=True))

    def at(self, sizes: Sizes) -> Workload:
        """The point with these sizes."""
        given = self.named(sizes)
        given |= {follower: given[leader] for follower, leader in self.followers}
        return type(self.largest).model_validate(self.largest.with_sizes(given))

    def corners(self) -> Iterator[Workload]:
        return map(self.at, itertools.product(*((span.min, span.max) for span in self.spans)))

    def covers(self, other: Workload) -> bool:
        """Whether the other workload, or every point of it if it has ranges too, is a point of this one."""
        if isinstance(other, Ranged):
            return all(map(self.covers, other.corners()))
        sizes = tuple(getattr(other, name, 0) for name in self.range_names)
        return self.holds(sizes) and self.at(sizes) == other

    def holds(self, sizes: Sizes) -> bool:
        return all(span.min <= size <= span.max for span, size in zip(self.spans, sizes, strict=True))

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self.largest.inputs

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.largest.outputs

    @property
    def flops(self) -> int:
        return self.largest.flops

    @property
    def moved_bytes(self) -> int:
        return self.largest.moved_bytes

    @property
    def arithmetic(self) -> Arithmetic:
        return self.largest.arithmetic

    @property
    def group(self) -> str:
        return self.largest.group

    @property
    def coordinates(self) -> tuple[float, ...]:
        return self.largest.coordinates

    @property
    def why_untestable(self) -> str | None:
        return self.largest.why_untestable

    @property
    def label(self) -> str:
        label = _probe(self).label
        for span, size in zip(self.spans, _PROBES, strict=False):
            label = label.replace(str(size), str(span))
        return label

    @property
    def size_ranges(self) -> tuple[SizeRange, ...]:
        """Each range, with the axes of the tensors that follow it."""
        probe, found = _probe(self), []
        free = {each.name for each in probe.inputs if each.any_count}
        for span, size in zip(self.spans, _PROBES, strict=False):
            names = (span.name, *(follower for follower, leader in self.followers if leader == span.name))
            steps = {-(-size // step): step for step in (*map(probe.step_of, names), 1)}
            axes = [
                RangedAxis(tensor.name, axis, steps[extent])
                for tensor in probe.tensors
                for axis, extent in enumerate(tensor.shape)
                if extent in steps and (axis or tensor.name not in free)
            ]
            found.append(SizeRange(*span, tuple(sorted(axes, key=lambda axis: axis.step))))
        return tuple(found)

    def signature(self, workspace_bytes: int, packed_bytes: int, alignment: int = ALIGNMENT) -> Signature:
        return replace(self.largest.signature(workspace_bytes, packed_bytes, alignment), ranges=self.size_ranges)


@functools.lru_cache(maxsize=1024)
def _probe(ranged: Ranged) -> Workload:
    return ranged.at(_PROBES[: len(ranged.spans)])


def largest_point(workload: Workload) -> Workload:
    return workload.largest if isinstance(workload, Ranged) else workload


def outline(workload: Workload) -> str:
    """A digest of all that no range can change. A range has the same outline as each workload that it covers."""
    point = largest_point(workload)
    fields = point.model_dump(mode="json", exclude_defaults=True, exclude={*RANGED_FIELDS, *point.follows_sizes})
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:32]


def is_range(value: object) -> bool:
    return isinstance(value, dict) or (isinstance(value, str) and ".." in value)


def parse_with_ranges(fields: Any, parse_point: Any) -> Any:
    """Parse a request's workload, which may have ranges. `parse_point` parses one that has none."""
    if isinstance(fields, Ranged):
        return fields
    if not isinstance(fields, dict) or not any(map(is_range, map(fields.get, RANGED_FIELDS))):
        return parse_point(fields)
    given = [_span(name, fields[name]) for name in RANGED_FIELDS if is_range(fields.get(name))]
    spans = tuple(span for span in given if span.min < span.max)
    if len(spans) > MOST_RANGES:
        raise _refusal(spans[-1].name, f"at most {MOST_RANGES} sizes may be ranges, not {len(spans)}")
    fields = {name: _with_ends(value, given) for name, value in fields.items()} | {
        span.name: span.max for span in given
    }
    largest = parse_point(fields)
    if not spans:
        return largest
    leaders = largest.default_sizes.items()
    names = [span.name for span in spans]
    followers = tuple((name, leader) for name, leader in leaders if fields.get(name) is None and leader in names)
    ranged = Ranged(largest=largest, spans=spans, followers=followers)
    _check(ranged)
    return ranged


def _span(name: str, value: Any) -> Span:
    if isinstance(value, str):
        ends: tuple[Any, ...] = tuple(map(int, found.groups())) if (found := RANGE_AS_TEXT.fullmatch(value)) else ()
    else:
        ends = (value["min"], value["max"]) if value.keys() == {"min", "max"} else ()
    if not ends or not all(type(end) in (int, float) and end % 1 == 0 for end in ends):
        raise _refusal(name, _SPELLING)
    if not 1 <= ends[0] <= ends[1] <= MAX_DIMENSION:
        raise _refusal(name, f"a range needs 1 ≤ min ≤ max ≤ {MAX_DIMENSION:,}")
    return Span(name, int(ends[0]), int(ends[1]))


def _with_ends(value: Any, spans: Sequence[Span]) -> Any:
    """A list of sizes, such as a mask's, may repeat a field's range. That means the same as the range's end."""
    if not isinstance(value, list | tuple):
        return value
    spellings = [(text, span.max) for span in spans for text in (str(span), {"min": span.min, "max": span.max})]
    return [next((end for spelling, end in spellings if item == spelling), item) for item in value]


def _check(ranged: Ranged) -> None:
    for span in ranged.spans:
        if reason := ranged.largest.why_not_ranged(span.name):
            raise _refusal(span.name, reason)
    list(ranged.corners())  # Each is validated as it is made.
    for size in ranged.size_ranges:
        for each in ranged.inputs:
            if each.constant and any(axis.argument == each.name for axis in size.axes):
                raise _refusal(size.name, f"it cannot be a range, since it is an axis of the constant {each.name}")


def _refusal(name: str, message: str) -> ValidationError:
    error: Any = {"type": "value_error", "loc": (name,), "input": None, "ctx": {"error": message}}
    return ValidationError.from_exception_data("Ranged", [error])


_END = {"type": "integer", "minimum": 1, "maximum": MAX_DIMENSION}
_RANGE = {"type": "object", "properties": {"min": _END, "max": _END}, "required": ["min", "max"]}
JSON_SCHEMA = {
    "title": "Ranged",
    "description": Ranged.__doc__,
    "type": "object",
    "properties": {"op": {"type": "string"}} | {name: {"anyOf": [_END, _RANGE]} for name in RANGED_FIELDS},
    "anyOf": [{"properties": {name: {"type": "object"}}, "required": [name]} for name in RANGED_FIELDS],
    "required": ["op"],
}
