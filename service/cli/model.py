"""`warmtune model`."""

import json
import re
from pathlib import Path
from typing import Annotated

import typer

from service.cli.options import Device, Json, Server, Token
from service.problems import ProblemError, bad_field

_FLOAT16 = ("float16", "fp16", "f16", "half")


def model(
    file: Annotated[Path, typer.Argument(metavar="MODEL.onnx", show_default=False)],
    out: Annotated[Path | None, typer.Option("-o", "--out", metavar="OUT", help="The folder to write.")] = None,
    shape: Annotated[
        list[str] | None, typer.Option(metavar="NAME=1,3,224,224", help="An input's sizes; give it once for each.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(metavar="float16", help="Convert a float32 model.")] = None,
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
    if dtype is not None and dtype.lower() not in _FLOAT16:
        raise bad_field("--dtype", f"a model can be converted to float16 only, not {dtype}")
    shapes = dict(map(_parse_shape, shape or ()))

    from tuner.models import ModelError
    from warmtune._runtime.libraries import load_runtime

    load_runtime()
    from service.cli.model_build import Order, build
    from tuner.models.network import read_network

    try:
        if out is None or dry_run:
            for workload, count in read_network(file, shapes, float16=dtype is not None).workloads.items():
                fields = {"op": workload.op} | workload.model_dump(mode="json")
                print(json.dumps(fields))
                if not as_json:
                    typer.echo(f"{count} × {workload.label}", err=True)
            return
        budget = {"max_seconds": max_seconds, "max_trials": max_trials}
        build(Order(file, shapes, dtype is not None, out, budget, device, check, as_json), server, token)
    except ModelError as error:
        raise ProblemError(400, str(error)) from None


def _parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    match = re.fullmatch(r"(.+)=\[?((?:[1-9][0-9]{0,8}(?:[,x] ?[1-9][0-9]{0,8})*)?)\]?", text)
    if match is None:
        raise bad_field("--shape", f"expected a name and positive sizes, as in input=1,3,224,224, not {text!r}")
    return match[1], tuple(map(int, re.findall("[0-9]+", match[2])))
