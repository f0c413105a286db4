"""Middleware that limits the size and nesting of each request's body, and times the answer."""

import itertools
import re
import time

from prometheus_client import Histogram
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.http.api.errors import respond
from service.problems import ProblemError, bad_field

MAX_BODY_BYTES = 2**20
MAX_NESTING = 32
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
            if scope["method"] not in ("GET", "HEAD") and scope["path"] not in STREAMED_PATHS:
                receive = await _bounded(scope, receive)
        except ProblemError as problem:
            await respond(problem)(scope, receive, send_timed)
        except ClientDisconnect:
            pass
        else:
            await self._app(scope, receive, send_timed)


async def _bounded(scope: Scope, receive: Receive) -> Receive:
    """Read the body within the limits, and return a `receive` function that replays it."""
    too_large = ProblemError(413, f"the body is over the limit of 1 MiB ({MAX_BODY_BYTES:,} bytes)")
    declared = Headers(scope=scope).get("content-length", "")
    if declared.isdecimal() and float(declared) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in Request(scope, receive).stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    if scope["path"].startswith("/v1/"):
        if _nesting(bytes(body)) > MAX_NESTING:
            raise bad_field("body", f"it is nested more than {MAX_NESTING} deep, which is the limit")
        # `curl -d` calls its body a form. Pages on other sites are kept out by their Origin, not by this header.
        MutableHeaders(scope=scope)["content-type"] = "application/json"
    unread = [{"type": "http.request", "body": bytes(body)}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


def _nesting(text: bytes) -> int:
    brackets = _STRING.sub(b"", text).translate(None, _NOT_BRACKETS)
    return max(itertools.accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0)
