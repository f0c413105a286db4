"""Parameters that routes share."""

import re
from collections.abc import Iterator
from typing import Annotated

from fastapi import Depends, Query, Request
from fastapi.dependencies.models import Dependant

from history_db.tokens import Token
from service.context import Service
from service.jobs.devices import resolve_filter
from service.jobs.requests import NAME_PATTERN
from service.problems import bad_field, not_found

MAX_PAGE = 1000


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _token(request: Request) -> Token | None:
    return getattr(request.state, "token", None)


TheService = Annotated[Service, Depends(_service)]
Caller = Annotated[Token | None, Depends(_token)]
"""The token that the request was sent with. It is None where the service has no tokens."""
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]
Cursor = Annotated[str | None, Query(pattern=r"^[0-9]{1,18}$", description="The `next` of the page before.")]


def device_filter(
    service: TheService,
    device: Annotated[
        str | None,
        Query(max_length=200, pattern=NAME_PATTERN, description="`auto`, `cuda`, `cpu`, or an id from `/v1/devices`."),
    ] = None,
) -> str | None:
    return resolve_filter(service.database, device)


DeviceFilter = Annotated[str | None, Depends(device_filter)]
"""A filter that is an id, or `cuda` or `cpu` for every device of that kind.

`auto` becomes the id that a lookup uses.
"""


async def refuse_stray_parameters(request: Request) -> None:
    """Refuse an unknown or repeated query parameter, which FastAPI would silently ignore."""
    if not request.scope["query_string"]:
        return
    known = set(_query_names(request.scope["route"].dependant))
    for name in request.query_params:
        if name not in known:
            raise bad_field(name[:80], f"unknown parameter; this route takes {', '.join(sorted(known)) or 'none'}")
        if len(request.query_params.getlist(name)) > 1:
            raise bad_field(name, "given more than once")


def _query_names(dependant: Dependant) -> Iterator[str]:
    yield from (parameter.alias for parameter in dependant.query_params)
    for inner in dependant.dependencies:
        yield from _query_names(inner)


def plain_id(noun: str, text: str) -> str:
    """Return the text if it could be an id, and otherwise raise a 404. A database would refuse some other text."""
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", text):
        raise not_found(noun, text)
    return text
