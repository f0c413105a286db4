"""The commands with which an owner looks after a store."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, NoReturn
from urllib.parse import quote

import typer

from service.cli.options import DeviceFilter, Json, OpFilter, Server, Token
from service.problems import not_found

if TYPE_CHECKING:
    from service.cli.connection import Connection

ScheduleId = Annotated[str, typer.Argument(metavar="SCHEDULE", help="A schedule's id.")]
MaxTrials = Annotated[int | None, typer.Option(help="For each job.  [default: 512]", show_default=False)]
MaxSeconds = Annotated[float | None, typer.Option(help="For each job.  [default: 120]", show_default=False)]


def pin(schedule: ScheduleId, server: Server = None, token: Token = None, as_json: Json = False) -> None:
    """Serve this schedule, whatever later searches find. Pin an earlier winner to go back to it."""
    _change_pin("pin", schedule, server, token, as_json=as_json)


def unpin(schedule: ScheduleId, server: Server = None, token: Token = None, as_json: Json = False) -> None:
    """Undo a pin, and serve the best that has been found."""
    _change_pin("unpin", schedule, server, token, as_json=as_json)


def wanted(
    device: DeviceFilter = None,
    op: OpFilter = None,
    limit: Annotated[int, typer.Option(help="Take this many of the most asked, up to 1,000.")] = 100,
    tune: Annotated[bool, typer.Option("--tune", help="Tune those that have no job yet.")] = False,
    max_trials: MaxTrials = None,
    max_seconds: MaxSeconds = None,
    server: Server = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """List the workloads that were looked up and have no winner, most asked first."""
    from service.cli.connection import connect

    with connect(server, token) as connection:
        if tune:
            body = _given(device=_tuning_device(connection, server, device), op=op, limit=limit)
            body["budget"] = _given(max_trials=max_trials, max_seconds=max_seconds)
            jobs = connection.call("POST", "/v1/wanted/tune", json=body)["items"]
            _follow(connection, jobs, as_json=as_json)
        entries = connection.call("GET", "/v1/wanted", params=_given(device=device, op=op, limit=limit))["items"]
    for entry in entries:
        print(json.dumps(entry) if as_json else f"{entry['lookups']:,} × {entry['label']} on {entry['device']}")
    if not entries and not as_json:
        print("nothing is wanted")


def _change_pin(action: str, schedule_id: str, server: str | None, token: str | None, *, as_json: bool) -> None:
    from service.cli.connection import connect

    if not schedule_id.strip("."):
        raise not_found("schedule", schedule_id)
    with connect(server, token) as connection:
        schedule = connection.call("POST", f"/v1/schedules/{quote(schedule_id, safe='')}/{action}")
    state = "is pinned" if schedule["pinned"] else "is not pinned"
    found = f"schedule {schedule['id']} ({schedule['latency_us']:,.2f} µs on {schedule['device']})"
    print(json.dumps(schedule) if as_json else f"{schedule['label']}: {found} {state}")


def _tuning_device(connection: "Connection", server: str | None, device: str | None) -> str | None:
    """Return the device filter of a request that adds jobs. On the local store, only a local device can run them."""
    return device if server else connection.offer(device or "auto")


def _follow(connection: "Connection", jobs: Sequence[Any], *, as_json: bool) -> NoReturn:
    from service.cli.batch import Batch

    if not jobs and not as_json:
        print("there is nothing to tune")
    raise typer.Exit(Batch(connection, {}, as_json=as_json).follow(jobs))


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
