"""The routes that list devices and workers."""

from dataclasses import asdict
from datetime import datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from history_db import devices, workers
from history_db.pages import Page
from history_db.workers import Worker, WorkerStatus
from service.http.api.parameters import Cursor, DeviceFilter, Limit, TheService

router = APIRouter(prefix="/v1", tags=["fleet"])


class Device(BaseModel):
    """One model of device, under the toolchain that its workers have."""

    id: str
    kind: Literal["cuda", "cpu"]
    model: str
    arch: str
    cores: int = Field(description="Multiprocessors of a GPU, or the threads that a CPU kernel uses.")
    toolchain: str
    memory_bytes: int
    cache_bytes: int
    shared_bytes: int
    peak_gbps: float = Field(description="The ceilings are nominal, and 0 where unknown.")
    peak_float32_tflops: float
    peak_half_tflops: float
    workers: int = Field(description="The number of its workers that are alive now.")
    offered_at: datetime | None = Field(description="Null for a device known only from an import.")


@router.get("/devices")
def list_devices(
    service: TheService,
    limit: Limit = 100,
    cursor: Annotated[str | None, Query(description="The `next` of the page before.")] = None,
    kind: Literal["cuda", "cpu"] | None = None,
) -> Page[Device]:
    """List the devices in the order of their ids."""
    with service.database.read() as connection:
        known = devices.current(connection)
    items = [
        Device.model_validate(vars(entry) | asdict(entry.device) | {"id": entry.device.id})
        for entry in known
        if kind in (None, entry.device.kind) and entry.device.id > (cursor or "")
    ]
    return Page(items=items[:limit], next=items[limit - 1].id if len(items) > limit else None)


@router.get("/workers")
def list_workers(
    service: TheService,
    limit: Limit = 100,
    cursor: Cursor = None,
    device: DeviceFilter = None,
    status: WorkerStatus | None = None,
) -> Page[Worker]:
    """List the workers, newest first. A worker that has ended is listed for a week."""
    with service.database.read() as connection:
        return workers.page(connection, limit, cursor, device=device, status=status)
