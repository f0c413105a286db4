"""What a browser sends: the filters in a page's address, and a form's fields."""

from typing import Annotated, Any, Self, get_args
from urllib.parse import parse_qsl

import sqlalchemy as sa
from fastapi import Depends, Request
from pydantic import BaseModel, Field, model_validator

from history_db import devices
from service.context import Service
from service.http.api.parameters import device_filter
from service.jobs.requests import NAME_PATTERN, Op
from tuner.records import StrategyName
from warmtune._runtime.device import Device

ROWS = 50
"""The number of rows on one page of a list."""
OPS, STRATEGIES = get_args(Op), get_args(StrategyName)


class Filters(BaseModel):
    device: str | None = Field(default=None, max_length=200, pattern=NAME_PATTERN)
    op: Op | None = None

    @model_validator(mode="before")
    @classmethod
    def _blank_means_any(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if value != ""}

    def resolved(self, service: Service) -> Self:
        """Return the filters with the device read as the API reads it, so that `auto` becomes an id."""
        return self.model_copy(update={"device": device_filter(service, self.device)})

    @property
    def chosen(self) -> dict[str, Any]:
        """The filters that were set, for links that keep them."""
        return self.model_dump(exclude_defaults=True)


class ListFilters(Filters):
    cursor: str | None = Field(default=None, pattern=r"^[0-9]{1,18}$", exclude=True)


def read_fields(body: bytes) -> dict[str, str]:
    return {name: value.strip() for name, value in parse_qsl(body.decode(errors="replace"))}


async def _fields(request: Request) -> dict[str, str]:
    return read_fields(await request.body())


Posted = Annotated[dict[str, str], Depends(_fields)]


def devices_by_id(connection: sa.Connection) -> dict[str, Device]:
    return {entry.device.id: entry.device for entry in devices.current(connection)}
