"""Lets a family be written once for both kinds of build, against one NamedTuple of parameters.

The planner splits that tuple into what is compiled in and the sizes that a generic build takes as arguments. The
kernel joins them again. In an exact build it gets back the same numbers, and in a generic one 64-bit expressions.
"""

from typing import Any, NamedTuple, TypeVar

from tuner.kernels.cpu.loops import index
from tuner.ops.lib.symbolic import Symbolic, cached_unless_tracing

Params = TypeVar("Params", bound=tuple[Any, ...])


class CompiledIn(NamedTuple):
    """The integers that are not arguments, by paths such as `problem.a.channel`. A path covers all that lies within."""

    always: tuple[str, ...]
    if_one: tuple[str, ...] = ()
    """These are compiled in only where they are 1, which saves a loop or a gather."""


class _Argument(NamedTuple):
    name: str


def split(params: Params, compiled_in: CompiledIn) -> tuple[Params, dict[str, int]]:
    """A plan's static and runtime parameters. Flags, names and floats are always static."""
    static, sizes = _split(params, compiled_in, "", if_one=False)
    return static, dict(sizes)


def join(static: Params, sizes: Any) -> Params:
    """The tuple that was split, given the runtime parameters as attributes."""

    def joined(value: Any) -> Any:
        if isinstance(value, _Argument):
            return index(getattr(sizes, value.name))
        return _like(value, list(map(joined, value))) if isinstance(value, tuple) else value

    params: Params = joined(static)
    return params


@cached_unless_tracing
def _split(
    params: tuple[Any, ...], compiled_in: CompiledIn, prefix: str, *, if_one: bool
) -> tuple[Any, tuple[tuple[str, int], ...]]:
    """It is cached because all the plans of a workload hold the same description of it."""
    static, sizes = list(params), list[tuple[str, int]]()
    names = getattr(params, "_fields", None)
    for place, value in enumerate(params):
        path = f"{prefix}{names[place] if names else place}"
        if path in compiled_in.always:
            continue
        keeps_one = if_one or path in compiled_in.if_one
        if isinstance(value, tuple):
            static[place], inner = _split(value, compiled_in, f"{path}.", if_one=keeps_one)
            sizes += inner
        elif type(value) in (int, Symbolic) and not (keeps_one and value == 1):
            static[place] = _Argument(name := path.replace(".", "_"))
            sizes.append((name, value))
    return _like(params, static), tuple(sizes)


def _like(model: Any, items: list[Any]) -> Any:
    return model._make(items) if hasattr(model, "_fields") else tuple(items)
