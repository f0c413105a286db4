"""`warmtune lookup`."""

import json
from typing import TYPE_CHECKING, Any

import typer

from service.cli.options import Device, File, Json, Server, Token

if TYPE_CHECKING:
    from service.cli.connection import Connection


def lookup(
    file: File, device: Device = "auto", server: Server = None, token: Token = None, as_json: Json = False
) -> None:
    """Show the stored winner, or the nearest, for each workload in FILE."""
    from service.cli.connection import connect
    from service.reader import read_workloads

    workloads = read_workloads(file)
    listed = [workload.model_dump(mode="json") for workload in workloads]
    with connect(server, token) as connection:
        matches = _find(connection, listed, device)
    for workload, fields, match in zip(workloads, listed, matches, strict=True):
        answer = {"workload": fields} | (match or {"match": None, "schedule": None})
        print(json.dumps(answer) if as_json else f"{workload.label}: {_describe(answer)}")
    raise typer.Exit(int(None in matches))


def _find(connection: "Connection", workloads: list[dict[str, Any]], device: str) -> list[Any]:
    from warmtune._http import in_batches

    if not connection.call("GET", "/v1/devices", params={"limit": 1})["items"]:
        return [None] * len(workloads)
    bodies = ({"workloads": batch, "device": device} for batch in in_batches(workloads))
    return [match for body in bodies for match in connection.call("POST", "/v1/schedules/lookups", json=body)["items"]]


def _describe(answer: dict[str, Any]) -> str:
    schedule = answer["schedule"]
    if schedule is None:
        return "nothing like it has been tuned"
    found = f"{schedule['latency_us']:,.2f} µs on {schedule['device']}, schedule {schedule['id']}"
    found += " (pinned)" if schedule["pinned"] else ""
    if answer["match"] == "exact":
        logged = (f"; {o['tuner']} logged {o['latency_us']:,.2f} µs on {o['device']}" for o in answer["outside"])
        return found + "".join(logged)
    if covering := answer.get("range"):
        return f"served by the range {covering['label']} on {covering['device']}, schedule {covering['id']}"
    return f"not tuned; the nearest, at distance {answer['distance']:.2f}, is {schedule['label']}: {found}"
