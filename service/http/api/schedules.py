"""The routes that look up, list, pin and download stored winners."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse
from pydantic import BeforeValidator

from history_db.pages import Page
from history_db.winners import pins, rebuilds, schedules
from history_db.winners.schedules import Schedule, Standing
from service.context import Service
from service.http.api.parameters import Cursor, DeviceFilter, Limit, TheService, plain_id
from service.jobs.lookup import Match, Matches, lookup, lookup_many
from service.jobs.requests import LookupRequest, LookupsRequest, Op
from service.problems import ProblemError, not_found
from tuner.ops.lib.fields import canonical_dtype

router = APIRouter(prefix="/v1/schedules", tags=["schedules"])


class Library(Response):
    media_type = "application/octet-stream"


@router.post("/lookup", response_model=Match)
def look_up_schedule(request: LookupRequest, service: TheService) -> Response:
    """Find the winner for this workload, device and toolchain, or else the nearest workload's winner."""
    # If this returned the model, FastAPI would validate it again, in a second call to its thread pool.
    return Response(lookup(service, request).model_dump_json(), media_type="application/json")


@router.post("/lookups", response_model=Matches)
def look_up_schedules(request: LookupsRequest, service: TheService) -> Response:
    """Look up several workloads on one device."""
    return Response(lookup_many(service, request).model_dump_json(), media_type="application/json")


@router.get("")
def list_schedules(
    service: TheService,
    limit: Limit = 100,
    cursor: Cursor = None,
    device: DeviceFilter = None,
    op: Op | None = None,
    dtype: Annotated[Literal["float32", "float16", "bfloat16", "int8"] | None, BeforeValidator(canonical_dtype)] = None,
    standing: Literal[Standing, "any"] = "current",
    search: Annotated[str, Query(max_length=200, pattern=r"^[^\x00]*$", description="Words of the label.")] = "",
    pinned: bool | None = None,
) -> Page[Schedule]:
    """List the schedules, newest first."""
    wanted = None if standing == "any" else standing
    with service.database.read() as connection:
        return schedules.page(
            connection, limit, cursor, device=device, op=op, dtype=dtype, standing=wanted, pinned=pinned, search=search
        )


@router.get("/{id}")
def get_schedule(id: str, service: TheService) -> Schedule:
    with service.database.read() as connection:
        schedule = schedules.get(connection, plain_id("schedule", id))
    if schedule is None:
        raise not_found("schedule", id)
    return schedule


@router.post("/{id}/pin")
def pin_schedule(id: str, service: TheService) -> Schedule:
    """Serve this schedule, whatever later searches or imports find. The answer is 409 while it has no library."""
    with service.database.write() as connection:
        pinned = pins.pin(connection, plain_id("schedule", id))
    if not pinned:
        raise _unbuilt(service, id, "library")
    return get_schedule(id, service)


@router.post("/{id}/unpin")
def unpin_schedule(id: str, service: TheService) -> Schedule:
    """Serve the best that has been found again. A schedule that is not pinned is left as it is."""
    with service.database.write() as connection:
        pins.unpin(connection, plain_id("schedule", id))
    return get_schedule(id, service)


@router.get("/{id}/source", response_class=PlainTextResponse)
def get_source(id: str, service: TheService) -> Response:
    """Download the generated kernel's source."""
    return PlainTextResponse(_part(service, id, "source"))


@router.get("/{id}/library", response_class=Library)
def get_library(id: str, service: TheService) -> Response:
    """Download a `.so` for `tvm.runtime.load_module`. The answer is 409 until a worker has built the library."""
    return Library(_part(service, id, "library"), headers={"Content-Disposition": f'attachment; filename="{id}.so"'})


def _part(service: Service, schedule_id: str, name: Literal["source", "library"]) -> bytes:
    with service.database.read() as connection:
        content = schedules.part(connection, plain_id("schedule", schedule_id), name)
    if content is None:
        raise _unbuilt(service, schedule_id, name)
    return content


def _unbuilt(service: Service, schedule_id: str, name: str) -> ProblemError:
    """Return the problem that says why a schedule has no source or library. A pruned one is asked for."""
    schedule = get_schedule(schedule_id, service)
    if schedule.pruned and not schedule.rebuild_error:
        with service.database.write() as connection:
            rebuilds.ask_for(connection, schedule_id)
        builder = f"a worker with {schedule.device} under {schedule.toolchain}"
        detail = f"this schedule's {name} was pruned; ask again once {builder} has rebuilt it"
        return ProblemError(409, detail, headers={"Retry-After": "1"})
    if schedule.has_library:  # It was built a moment ago.
        return ProblemError(409, f"this schedule's {name} is ready now; ask again", headers={"Retry-After": "1"})
    why = f"no worker with {schedule.device} under {schedule.toolchain} has rebuilt and checked it yet"
    if schedule.rebuild_error:
        why = f"it could not be rebuilt: {schedule.rebuild_error}"
    return ProblemError(409, f"this schedule {'was imported, and ' * schedule.imported}has no {name}: {why}")
