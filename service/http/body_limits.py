"""Middleware that limits the size and nesting of each request's body, and times the answer."""

import re
import time

import numpy as np
from prometheus_client import Histogram
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.http.api.errors import respond
from service.http.prefix import route_path
from service.problems import ProblemError, bad_field

MAX_BODY_BYTES = 2**20
MAX_NESTING = 32
MAX_CONTAINERS = 50_000
STREAMED_PATHS = ("/v1/import",)
"""The routes that read a body of any size as it arrives."""

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class BodyLimitMiddleware:
    def __init__(self, app: ASGIApp, request_seconds: Histogram) -> None:
        self._app = app
        self._request_seconds = request_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        began = time.perf_counter()

        async def send_timed(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).setdefault("X-Content-Type-Options", "nosniff")
                route = getattr(scope.get("route"), "name", "other")
                self._request_seconds.labels(route, message["status"]).observe(time.perf_counter() - began)
            await send(message)

        try:
            if scope["method"] not in ("GET", "HEAD") and route_path(scope) not in STREAMED_PATHS:
                receive = await _bounded(scope, receive)
        except ProblemError as problem:
            await respond(problem)(scope, receive, send_timed)
        except ClientDisconnect:
            pass
        else:
            await self._app(scope, receive, send_timed)


async def read_body(request: Request, limit: int = MAX_BODY_BYTES) -> bytes:
    """Return the request's body, or raise a 413 as soon as it is known to be over the limit."""
    too_large = ProblemError(413, f"the body is over the limit of {limit / 2**20:g} MiB ({limit:,} bytes)")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)


async def _bounded(scope: Scope, receive: Receive) -> Receive:
    """Read the body within the limits, and return a `receive` function that replays it."""
    body = await read_body(Request(scope, receive))
    if route_path(scope).startswith("/v1/"):
        _check_structure(body)
        # `curl -d` calls its body a form. Pages on other sites are kept out by their Origin, not by this header.
        MutableHeaders(scope=scope)["content-type"] = "application/json"
    unread = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


def _check_structure(body: bytes) -> None:
    """Refuse JSON that would be costly to parse, from its brackets alone."""
    if body.count(b"[") + body.count(b"{") <= MAX_NESTING:  # So most requests are spared NumPy's fixed costs.
        return
    brackets = np.frombuffer(_STRING.sub(b"", body).translate(None, _NOT_BRACKETS), np.uint8)
    opening = np.isin(brackets, list(b"[{"))
    if np.where(opening, 1, -1).cumsum().max(initial=0) > MAX_NESTING:
        raise bad_field("body", f"it is nested more than {MAX_NESTING} deep, which is the limit")
    if opening.sum() > MAX_CONTAINERS:
        raise bad_field("body", f"it is over the limit of {MAX_CONTAINERS:,} lists and objects")
