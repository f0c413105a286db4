"""Writes the C code of a range's `main` and `prepare`. No user's text reaches it."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path as FilePath
from typing import NamedTuple

from tuner.ops.lib.symbolic import COMPARISONS, ROUNDINGS, Operand, Step
from tuner.ranges.covering import Covering
from tuner.ranges.paths import Path
from warmtune._runtime.signature import Argument, Signature

_FUNCTIONS = {"//": "floor_div", "%": "floor_mod", "gcd": "gcd"}
_ENTRY = "int __tvm_ffi_{name}(void* self, const TVMFFIAny* given, int32_t count, TVMFFIAny* result)"


class Linked(NamedTuple):
    """One binary, as the dispatcher calls it."""

    name: str
    params: tuple[str, ...]
    """The runtime parameters that it takes. The others are compiled in."""
    packed_at: int
    packed_bytes: int
    prepares: bool


def write(covering: Covering, signature: Signature, binaries: Mapping[Hashable, Linked]) -> str:
    """`binaries` has an entry for the `binary` of each of the covering's paths."""
    most_params = max(1, *(len(binary.params) for binary in binaries.values()))
    parts = [
        f"enum {{ MOST_ARGUMENTS = {len(signature.main) + len(signature.prepare)}, MOST_PARAMS = {most_params} }};",
        FilePath(__file__).with_suffix(".h").read_text(),
        *_binaries(list(binaries.values())),
        *_paths(covering, signature.workspace.nbytes, binaries),
        *_library(signature, len(binaries), len(covering.paths)),
    ]
    return "\n".join(parts) + "\n"


def _table(kind: str, name: str, rows: Sequence[str]) -> str:
    return "\n".join((f"static const {kind} {name}[] = {{", *(f"  {row}," for row in rows), "};\n"))


def _braces(*values: object) -> str:
    return f"{{{', '.join(map(str, values))}}}"


def _binaries(binaries: Sequence[Linked]) -> Iterator[str]:
    rows = []
    for binary in binaries:
        functions = [f"{binary.name}_{name}" for name in ("main", "prepare")[: 1 + binary.prepares]]
        yield from (_ENTRY.format(name=name) + ";" for name in functions)
        main, prepare, *_ = (*(f"__tvm_ffi_{name}" for name in functions), "NULL")
        rows.append(_braces(main, prepare, binary.packed_at, binary.packed_bytes, len(binary.params)))
    yield _table("Binary", "BINARIES", rows)


def _paths(covering: Covering, workspace_bytes: int, binaries: Mapping[Hashable, Linked]) -> Iterator[str]:
    places, rows = {key: place for place, key in enumerate(binaries)}, list[str]()
    for up_to, _, paths in covering.pieces:
        for path in paths:
            params = [path.params[name] for name in binaries[path.binary].params]
            if path.steps is None:
                ends, plan = (path.first, path.first), ("NULL", f"(const int32_t[]){_braces(*params, 0)}")
            else:
                ends, plan = (covering.ranged.least, up_to), (f"plan_{len(rows)}", "NULL")
                yield _plan(plan[0], covering.ranged.range_names, path, params, workspace_bytes)
            rows.append(_braces(*(_braces(*end) for end in ends), places[path.binary], *plan))
    yield _table("Path", "PATHS", rows)


def _plan(name: str, sizes: Sequence[str], path: Path, params: Sequence[Operand], workspace_bytes: int) -> str:
    """A function that repeats the path's guards, and those of its steps that a guard or a parameter needs."""
    needed = {*params, path.workspace_bytes}
    lines: list[str] = []
    for step, result in reversed(list((path.steps or {}).items())):
        if step.operation in COMPARISONS:
            lines.append(f"if (!({_expression(step)})) return 0;")
        elif result in needed:
            lines.append(f"const {'double' if step.is_float else 'int64_t'} {result} = {_expression(step)};")
        else:
            continue
        needed |= {step.left, step.right}
    body = [
        *(f"const int64_t {size} = sizes[{place}];" for place, size in enumerate(sizes)),
        *reversed(lines),
        *(f"params[{place}] = {value};" for place, value in enumerate(params)),
        f"return {path.workspace_bytes} <= {workspace_bytes};",
    ]
    head = f"static int {name}(const int64_t* sizes, int64_t* params) {{"
    return "\n".join((head, *(f"  {line}" for line in body), "}\n"))


def _expression(step: Step) -> str:
    operation, left, right, _ = step
    if operation in ROUNDINGS:
        return f"{operation}({left})"
    if operation in _FUNCTIONS:
        return f"{_FUNCTIONS[operation]}({left}, {right})"
    return f"{'(double)' * (operation == '/')}{left} {operation} {right}"


def _library(signature: Signature, binary_count: int, path_count: int) -> Iterator[str]:
    functions = {"main": signature.main, "prepare": signature.prepare}
    described = []
    for name, arguments in functions.items():
        packed = next((place for place, each in enumerate(arguments) if each.role == "packed"), -1)
        described.append(_braces(name.upper() if arguments else "NULL", len(arguments), packed))
        if arguments:
            yield _table("Argument", name.upper(), [_argument(each, signature) for each in arguments])
    places = {argument.name: place for place, argument in enumerate(signature.main)}
    ranges = [
        _braces(f'"{each.name}"', each.min, each.max, places[each.axes[0].argument], each.axes[0].axis)
        for each in signature.ranges
    ]
    yield _table("Range", "RANGES", ranges)
    tables = ("RANGES", len(ranges), "BINARIES", binary_count, "PATHS", path_count)
    yield f"static const Library LIBRARY = {_braces(*described, *tables)};\n"
    for name in filter(functions.get, functions):
        yield f"{_ENTRY.format(name=name)} {{\n  return run_{name}(&LIBRARY, given, count, result);\n}}"


def _argument(argument: Argument, signature: Signature) -> str:
    axes = [_braces(0 if argument.any_count and not axis else extent) for axis, extent in enumerate(argument.shape)]
    for place, ranged in enumerate(signature.ranges):
        for each in ranged.axes:
            if each.argument == argument.name:
                axes[each.axis] = _braces(0, each.step, place)
    return _braces(f'"{argument.name}"', len(axes), _braces(*axes))
