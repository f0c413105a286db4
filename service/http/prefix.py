"""Serving under a path prefix, as behind a proxy that puts the service at `https://host/warmtune/`."""

import re

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from service.settings import PREFIX_PATTERN


class PrefixMiddleware:
    """Sets ASGI's `root_path` to the prefix, and makes `path` start with it, whether or not the proxy removed it.

    The prefix comes from the setting, or else the ASGI server, or else the proxy's `X-Forwarded-Prefix` header.
    """

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app = app
        self._prefix = prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            forwarded = Headers(scope=scope).get("x-forwarded-prefix", "")
            forwarded = forwarded if re.fullmatch(PREFIX_PATTERN, forwarded) else ""
            prefix = (self._prefix or scope.get("root_path") or forwarded).rstrip("/")
            path = scope["path"].removeprefix(prefix) if f"{scope['path']}/".startswith(f"{prefix}/") else scope["path"]
            scope.update({"root_path": prefix, "path": prefix + (path or "/")})
        await self._app(scope, receive, send)


def route_path(scope: Scope) -> str:
    """Return the request's path without the prefix, which is what routes and permissions are matched against."""
    return str(scope["path"].removeprefix(scope["root_path"]))


def prefixed(request: Request, path: str) -> str:
    """Return the address at which the caller reaches one of the service's paths."""
    return f"{request.scope['root_path']}{path}"


def see_other(request: Request, path: str) -> RedirectResponse:
    return RedirectResponse(prefixed(request, path), 303)
