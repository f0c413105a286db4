"""`warmtune lookup`."""

import json
from typing import TYPE_CHECKING, Any

import typer

from service.cli.options import Device, File, Json, Server, Token
from service.problems import ProblemError

if TYPE_CHECKING:
    from service.cli.connection import Connection


def lookup(
    file: File, device: Device = "auto", server: Server = None, token: Token = None, as_json: Json = False
) -> None:
    """Show the stored winner, or the nearest, for each workload in FILE."""
    from service.cli.connection import connect
    from service.reader import read_workloads

    workloads, missed = read_workloads(file), False
    with connect(server, token) as connection:
        empty = not connection.call("GET", "/v1/devices", params={"limit": 1})["items"]
        for workload in workloads:
            fields = workload.model_dump(mode="json")
            found = None if empty else _find(connection, {"workload": fields, "device": device})
            missed = missed or found is None
            answer = {"workload": fields} | (found or {"match": None, "schedule": None})
            print(json.dumps(answer) if as_json else f"{workload.label}: {_describe(answer)}")
    raise typer.Exit(int(missed))


def _find(connection: "Connection", request: dict[str, Any]) -> dict[str, Any] | None:
    try:
        return dict(connection.call("POST", "/v1/schedules/lookup", json=request))
    except ProblemError as problem:
        if problem.status != 404:
            raise
        return None


def _describe(answer: dict[str, Any]) -> str:
    schedule = answer["schedule"]
    if schedule is None:
        return "nothing like it has been tuned"
    found = f"{schedule['latency_us']:,.2f} µs on {schedule['device']}, schedule {schedule['id']}"
    if answer["match"] == "exact":
        logged = (f"; {o['tuner']} logged {o['latency_us']:,.2f} µs on {o['device']}" for o in answer["outside"])
        return found + "".join(logged)
    return f"not tuned; the nearest, at distance {answer['distance']:.2f}, is {schedule['label']}: {found}"
