"""The list of schedules, and the page of one."""

import json
from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

import sqlalchemy as sa
from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from history_db.jobs import jobs
from history_db.pages import Page
from history_db.search import outside
from history_db.winners import rebuilds, schedules
from history_db.winners.schedules import Schedule, Standing
from service.http.api.parameters import MAX_PAGE, Caller, TheService
from service.http.api.schedules import get_schedule, pin_schedule, unpin_schedule
from service.http.dashboard import ranges, snippets, spreadsheet
from service.http.dashboard.parameters import OPS, ROWS, ListFilters, devices_by_id
from service.http.dashboard.rendering import PageRoute, render
from service.http.dashboard.roofline import Speed, speed
from service.http.prefix import see_other
from service.workload_fields import FIELDS
from warmtune._runtime.device import Device

SOURCE_SHOWN = 200_000
"""The page shows this many bytes of a kernel's source. The download is always whole."""
PEERS = 200
if TYPE_CHECKING:
    Dtype = str
else:
    Dtype = Literal[*FIELDS["dtype"].choices]

router = APIRouter(route_class=PageRoute)


class ScheduleFilters(ListFilters):
    search: str = Field(default="", max_length=200, pattern=r"^[^\x00]*$")
    dtype: Dtype | None = None
    standing: Literal[Standing, "any"] = "current"

    def read(self, connection: sa.Connection, limit: int, cursor: str | None) -> Page[Schedule]:
        wanted: dict[str, Any] = self.model_dump() | ({"standing": None} if self.standing == "any" else {})
        return schedules.page(connection, limit, cursor, **wanted)


@router.get("/schedules")
def schedules_page(request: Request, service: TheService, filters: Annotated[ScheduleFilters, Query()]) -> Response:
    filters = filters.resolved(service)
    with service.database.read() as connection:
        page, devices = filters.read(connection, ROWS, filters.cursor), devices_by_id(connection)
    rows = [(schedule, _speed(schedule, devices)) for schedule in page.items]
    choices = {"ops": OPS, "dtypes": get_args(Dtype), "devices": devices}
    return render(request, "schedules.html", page=page, rows=rows, filters=filters, **choices)


@router.get("/schedules.csv")
def schedules_csv(service: TheService, filters: Annotated[ScheduleFilters, Query()]) -> Response:
    filters = filters.resolved(service)
    devices: dict[str, Device] = {}

    def read(cursor: str | None) -> Page[Schedule]:
        with service.database.read() as connection:
            page = filters.read(connection, MAX_PAGE, cursor)
            devices.update(devices_by_id(connection))
        return page

    columns: dict[str, Callable[[Schedule], object]] = {
        **{name: attrgetter(name) for name in ("id", "label", "device", "toolchain", "standing", "latency_us")},
        "tflops": lambda schedule: getattr(_speed(schedule, devices), "tflops", None),
        "gbps": lambda schedule: getattr(_speed(schedule, devices), "gbps", None),
        "roofline_share": lambda schedule: getattr(_speed(schedule, devices), "share", None),
        **{name: attrgetter(name) for name in ("workspace_bytes", "created_at")},
        "workload": attrgetter("workload.key"),
        "config": lambda schedule: json.dumps(schedule.config),
    }
    return spreadsheet.download("schedules", columns, read)


@router.get("/schedules/{id}")
def schedule_page(id: str, request: Request, service: TheService, token: Caller) -> Response:
    schedule = get_schedule(id, service)
    same: dict[str, Any] = {"device": schedule.device, "workload": schedule.workload}
    with service.database.read() as connection:
        devices = devices_by_id(connection)
        source = schedules.part(connection, id, "source") or b""
        winners = schedules.page(connection, ROWS, standing=None, **same).items
        searches = jobs.page(connection, 10, **same).items
        logged = outside.figures(connection, schedule.workload)
        peers = schedules.page(connection, PEERS, device=schedule.device, dtype=schedule.workload.dtype).items
        curve = ranges.latency_against_size(connection, schedule.workload, schedule.config, devices[schedule.device])
        rebuilding = schedule.pruned and rebuilds.is_asked_for(connection, id)
    own, server = _speed(schedule, devices), str(request.base_url).rstrip("/")
    return render(
        request,
        "schedule.html",
        schedule=schedule,
        devices=devices,
        speed=own,
        curve=curve,
        rebuilding=rebuilding,
        roofline=own and _roofline(own, [peer for peer in peers if peer.id != id]),
        source=source[:SOURCE_SHOWN].decode(errors="replace"),
        source_bytes=len(source),
        source_cut=len(source) > SOURCE_SHOWN,
        winners=winners,
        logged=logged,
        searches=searches,
        command=snippets.download_command(schedule, server, with_token=token is not None),
        client_program=snippets.client_program(schedule, server, with_token=token is not None),
        tvm_program=snippets.tvm_program(schedule, devices[schedule.device]),
    )


@router.post("/schedules/{id}/pin")
def pin_form(id: str, request: Request, service: TheService) -> Response:
    return see_other(request, f"/schedules/{pin_schedule(id, service).id}")


@router.post("/schedules/{id}/unpin")
def unpin_form(id: str, request: Request, service: TheService) -> Response:
    return see_other(request, f"/schedules/{unpin_schedule(id, service).id}")


@router.post("/schedules/{id}/rebuild")
def rebuild_form(id: str, request: Request, service: TheService) -> Response:
    schedule = get_schedule(id, service)
    with service.database.write() as connection:
        rebuilds.ask_for(connection, schedule.id)
    return see_other(request, f"/schedules/{schedule.id}")


def _speed(schedule: Schedule, devices: dict[str, Device]) -> Speed | None:
    return speed(schedule.workload, devices[schedule.device], schedule.latency_us)


def _roofline(own: Speed, peers: list[Schedule]) -> dict[str, Any]:
    """Return the figures for the roofline chart: this kernel, and the others that run under the same ceilings."""

    def point(kernel: Speed) -> dict[str, Any]:
        return {
            "intensity": kernel.intensity,
            "tflops": kernel.tflops,
            "text": f"{kernel.workload.label}\n{kernel.rate}",
        }

    others = ((peer.id, speed(peer.workload, own.device, peer.latency_us)) for peer in peers)
    return {
        "peak_tflops": own.peak_tflops,
        "peak_gbps": own.device.peak_gbps,
        "own": point(own),
        "peers": [
            point(other) | {"href": f"/schedules/{peer_id}"}
            for peer_id, other in others
            if other and other.peak_tflops == own.peak_tflops
        ],
    }
