"""Every field that some operator has, described for the file readers and the dashboard's form.

Operators that share a field's name mean the same kind of value by it, so a table's column or a form's input serves all.
"""

import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from tuner.ops import OPERATORS

Kind = Literal["size", "sizes", "number", "flag", "choice", "words", "json"]


@dataclass(frozen=True)
class WorkloadFieldInfo:
    name: str
    kind: Kind
    ops: tuple[str, ...]
    """The operators that have it."""
    choices: tuple[str, ...]
    """Empty unless they are all that it takes. An activation may also be a formula."""
    description: str
    default: Any
    """None where it is required, or where the operators differ."""

    @property
    def hint(self) -> str:
        """What an empty input shows: the default if there is one, and otherwise the description."""
        default = self.default[0] if self.kind == "sizes" and self.default else self.default
        return self.description if default in (None, (), {}) else str(default)


def _plain_types(annotation: Any) -> Iterator[Any]:
    """The members of a union other than None, without their annotations."""
    if get_origin(annotation) is Annotated:
        yield from _plain_types(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, types.UnionType):
        for member in get_args(annotation):
            yield from _plain_types(member)
    elif annotation is not types.NoneType:
        yield annotation


def _kind(annotation: Any) -> Kind:
    first = next(_plain_types(annotation))
    if get_origin(first) is tuple:
        of_items: dict[Kind, Kind] = {"size": "sizes", "choice": "words"}
        return of_items.get(_kind(get_args(first)[0]), "json")
    simple: dict[Any, Kind] = {int: "size", float: "number", bool: "flag", Literal: "choice"}
    return simple.get(get_origin(first) or first, "json")


def _describe(name: str) -> WorkloadFieldInfo:
    ops = tuple(op for op, operator in OPERATORS.items() if name in operator.field_names(op))
    fields = [OPERATORS[op].request_fields()[name] for op in ops]
    kinds = {_kind(field.annotation) for field in fields}
    # One operator may take a single number where another takes one for each axis.
    (kind,) = kinds - {"size"} if "sizes" in kinds else kinds
    members = [each for field in fields for each in _plain_types(field.annotation)]
    literals = [each for each in members if get_origin(each) is Literal and str not in members]
    defaults = [None if field.is_required() else field.default for field in fields]
    if kind == "sizes":  # Operators with different numbers of axes share a default for each axis.
        defaults = [default[:1] if isinstance(default, tuple) else default for default in defaults]
    return WorkloadFieldInfo(
        name=name,
        kind=kind,
        ops=ops,
        choices=tuple(dict.fromkeys(choice for literal in literals for choice in get_args(literal))),
        description=fields[0].description or "",
        default=defaults[0] if defaults.count(defaults[0]) == len(defaults) else None,
    )


FIELDS = {name: _describe(name) for operator in OPERATORS.values() for name in operator.request_fields()}
OPS = tuple(OPERATORS)
