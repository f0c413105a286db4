"""The commands with which an owner looks after a store."""

import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, NoReturn
from urllib.parse import quote

import typer

from service.cli.options import DeviceFilter, Json, OpFilter, Server, Token
from service.problems import bad_field, not_found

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


def retune(
    device: DeviceFilter = None,
    op: OpFilter = None,
    limit: Annotated[int, typer.Option(help="Queue at most this many jobs.")] = 1000,
    max_trials: MaxTrials = None,
    max_seconds: MaxSeconds = None,
    priority: Annotated[int, typer.Option(help="From -100 to 100; higher goes first.")] = -100,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what is stale.")] = False,
    server: Server = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Search again whatever a new toolchain or a changed family has made stale."""
    from service.cli.connection import connect

    with connect(server, token) as connection:
        body = _given(device=_tuning_device(connection, server, device), op=op, limit=limit, priority=priority)
        body |= {"budget": _given(max_trials=max_trials, max_seconds=max_seconds), "dry_run": dry_run}
        answer = connection.call("POST", "/v1/retune", json=body)
        if answer["more"]:
            typer.echo("warmtune: more workloads are stale than these; run it again for the next", err=True)
        if server is None and not dry_run and answer["items"]:  # The local store has no worker but this command's.
            jobs = [connection.call("GET", f"/v1/jobs/{item['job_id']}") for item in answer["items"]]
            _follow(connection, jobs, as_json=as_json)
    for item in answer["items"]:
        queued = f"; queued as job {item['job_id']}" if item["job_id"] else ""
        print(json.dumps(item) if as_json else f"{item['label']} on {item['device']}: new {item['reason']}{queued}")
    if not answer["items"] and not as_json:
        print("nothing is stale")


def prune(
    older_than_days: Annotated[float, typer.Option(help="Leave alone anything newer.")] = 30,
    keep_trials: Annotated[int, typer.Option(help="How many old trials stay for each workload and device.")] = 32,
    device: DeviceFilter = None,
    op: OpFilter = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count what would be dropped.")] = False,
    server: Server = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Drop old trials, jobs, models and replaced libraries. It is safe while the service runs."""
    from service.cli.connection import connect
    from warmtune._http import prune_all

    body = _given(older_than_days=older_than_days, keep_trials=keep_trials, device=device, op=op, dry_run=dry_run)
    with connect(server, token) as connection:
        counts = prune_all(lambda cursor: connection.call("POST", "/v1/prune", json=body | {"cursor": cursor}))
    listed = ", ".join(f"{name} {count:,}" for name, count in counts.items())
    verb = "would drop" if dry_run else "dropped"
    print(json.dumps({"dry_run": dry_run, **counts}) if as_json else f"{verb}: {listed}")


def _change_pin(action: str, schedule_id: str, server: str | None, token: str | None, *, as_json: bool) -> None:
    from service.cli.connection import connect

    if not schedule_id.strip("."):
        raise not_found("schedule", schedule_id)
    with connect(server, token) as connection:
        if action == "pin":
            connection.built_schedule(schedule_id)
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
    """Return the options that have a value, as fields of a request."""
    for name, value in values.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise bad_field(f"--{name.replace('_', '-')}", "should be a finite number")
    return {name: value for name, value in values.items() if value is not None}
