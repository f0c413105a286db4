"""The options of `warmtune model`, and its dry run."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from service.cli.options import Device, Json, Server, Token
from service.problems import ProblemError, bad_field

MAX_SHAPES = 16


def model(
    file: Annotated[Path, typer.Argument(metavar="MODEL.onnx", show_default=False)],
    out: Annotated[Path | None, typer.Option("-o", "--out", metavar="OUT", help="The folder to write.")] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=1,3,224,224", help="An input's sizes. Repeat it for other inputs, or other sizes."),
    ] = None,
    dtype: Annotated[str | None, typer.Option(metavar="TYPE", help="Convert to float16 or bfloat16.")] = None,
    inputs: Annotated[Path | None, typer.Option(metavar="FILE.npz", help="Check on these samples.")] = None,
    schedules: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Tune nothing: use the schedules of this earlier build.")
    ] = None,
    max_seconds: Annotated[float, typer.Option(help="For tuning the whole model.")] = 120.0,
    max_trials: Annotated[int | None, typer.Option(help="For the whole model.  [default: 512 a workload]")] = None,
    device: Device = "auto",
    check: Annotated[bool, typer.Option(help="Compare the result with ONNX Runtime's.")] = True,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the workloads and tune nothing.")] = False,
    server: Server = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Tune an ONNX model's layers under one budget, and compile it with the winners."""
    if out is None and not dry_run:
        raise bad_field("-o", "name the folder to write the compiled model to")
    if inputs is not None and not check:
        raise bad_field("--inputs", "the samples are for the check, which --no-check turns off")
    half, shapes = None if dtype is None else _half_type(dtype), _parse_shapes(shape or [])

    from tuner.execution.child import skip_idle_imports
    from tuner.models import ModelError

    skip_idle_imports()
    try:
        if out is None or dry_run:
            _print_workloads(file, shapes, half, quiet=as_json)
            return
        from service.cli.model_build import BuildOptions, build

        budget = {"max_seconds": max_seconds, "max_trials": max_trials}
        build(BuildOptions(file, shapes, half, out, budget, device, check, inputs, as_json, schedules), server, token)
    except ModelError as error:
        raise ProblemError(400, str(error)) from None


def _print_workloads(file: Path, shapes: list[dict[str, tuple[int, ...]]], half: str | None, *, quiet: bool) -> None:
    from warmtune._runtime.libraries import load_runtime

    load_runtime()
    from tuner.models.network import read_network

    inventories = [read_network(file, each, dtype=half).inventory for each in shapes]
    for workload, count in sum((each.workloads for each in inventories), Counter[Any]()).items():
        print(json.dumps({"op": workload.op} | workload.model_dump(mode="json")))
        if not quiet:
            typer.echo(f"{count} × {workload.label}", err=True)
    for label, count in () if quiet else sum((each.untuned for each in inventories), Counter[str]()).items():
        typer.echo(f"not tuned: {count} × {label}", err=True)


def _half_type(spelling: str) -> str:
    from warmtune._runtime.dtypes import DTYPES

    for name in ("float16", "bfloat16"):
        if spelling.lower() in (name, *DTYPES[name].spellings):
            return name
    raise bad_field("--dtype", f"a model can be converted to float16 or bfloat16 only, not {spelling}")


def _parse_shapes(texts: list[str]) -> list[dict[str, tuple[int, ...]]]:
    """Return each distinct set of shapes. The inputs' first shapes go together, then their second ones, and so on."""
    given: dict[str, list[tuple[int, ...]]] = {}
    for name, sizes in map(_parse_shape, texts):
        given.setdefault(name, []).append(sizes)
    count = max(map(len, given.values()), default=1)
    if count > MAX_SHAPES:
        raise bad_field("--shape", f"an input is given {count} shapes; a folder holds up to {MAX_SHAPES}")
    for name, shapes in given.items():
        if len(shapes) not in (1, count):
            counts = f"{name} is given {len(shapes)} shapes and another input {count}"
            raise bad_field("--shape", f"{counts}, so which go together is unclear; give it {count}, or one for all")
    sets = (tuple((name, shapes[place % len(shapes)]) for name, shapes in given.items()) for place in range(count))
    return [dict(each) for each in dict.fromkeys(sets)]


def _parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    match = re.fullmatch(r"(.+)=\[?((?:[1-9][0-9]{0,8}(?:[,x] ?[1-9][0-9]{0,8})*)?)\]?", text)
    if match is None:
        raise bad_field("--shape", f"expected a name and positive sizes, as in input=1,3,224,224, not {text!r}")
    return match[1], tuple(map(int, re.findall("[0-9]+", match[2])))
