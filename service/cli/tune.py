"""`warmtune tune`."""

import json
import time
from enum import StrEnum
from typing import Annotated, Any

import typer

from service.cli.options import Device, File, Json, Server, Token


class Strategy(StrEnum):
    xgboost = "xgboost"
    genetic = "genetic"


def tune(
    file: File,
    strategy: Annotated[Strategy, typer.Option(help="How candidates are chosen.")] = Strategy.xgboost,
    max_trials: Annotated[int, typer.Option(help="For each workload.")] = 512,
    max_seconds: Annotated[float, typer.Option(help="For each workload.")] = 120.0,
    device: Device = "auto",
    history: Annotated[bool, typer.Option(help="Start from the nearest past workloads.")] = True,
    force: Annotated[bool, typer.Option("--force", help="Search even if the store has the answer.")] = False,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also search without history, to measure the saving.")
    ] = False,
    seed: Annotated[int, typer.Option(help="For the search's random choices.")] = 0,
    priority: Annotated[int, typer.Option(help="From -100 to 100; higher goes first.")] = 0,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the canonical workloads and tune nothing.")] = False,
    server: Server = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Tune each workload in FILE, and store the winners."""
    began = time.time()
    from service.reader import read_workloads

    workloads = read_workloads(file)
    if dry_run:
        for workload in workloads:
            print(json.dumps({"op": workload.op} | workload.model_dump(mode="json")))
        return

    from service.cli.connection import connect

    options: dict[str, Any] = {
        "strategy": strategy.value,
        "budget": {"max_trials": max_trials, "max_seconds": max_seconds},
        "history": history,
        "force": force,
        "compare": compare,
        "seed": seed,
        "priority": priority,
    }
    with connect(server, token, tuning_on=device if workloads else None) as connection:
        from service.cli.batch import Batch

        batch = Batch(
            connection, options | {"device": connection.offer(device)}, as_json=as_json, began=None if server else began
        )
        status = batch.run(workloads)
    raise typer.Exit(status)
