"""Authentication and authorisation. The middleware runs before every route, so a new route is protected by default."""

import ipaddress
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from history_db import tokens
from history_db.database import UNAVAILABLE
from service.context import Service
from service.http.api.errors import respond
from service.http.prefix import route_path
from service.problems import ProblemError

COOKIE = "warmtune_token"
SIGN_IN = "/signin"
_READING_POSTS = ("/v1/schedules/lookup", "/v1/schedules/lookups", "/signout")
_ADMIN_PATHS = ("/v1/tokens", "/v1/import", "/v1/retune", "/v1/prune", "/maintenance")
_ADMIN_ACTIONS = ("/pin", "/unpin")
_OTHER_SITES = ("cross-site", "same-site")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_browsing(request: Request) -> bool:
    """Return whether a browser is asking for a page, and so should get a page rather than JSON."""
    return "text/html" in request.headers.get("accept", "") and not route_path(request.scope).startswith("/v1/")


class AuthMiddleware:
    """Refuses requests that are not allowed, and puts the caller's token in `request.state.token`.

    The token is None where the service has no tokens.
    """

    def __init__(
        self, app: ASGIApp, service: Service, refuse_browser: Callable[[Request, ProblemError], Awaitable[Response]]
    ) -> None:
        self._app = app
        self._refuse_browser = refuse_browser
        self._service = service
        self._hosts = {host.strip().lower() for host in service.settings.allowed_hosts.split(",")} - {""}
        self._tokens_required = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] == "http" and route_path(scope) != "/healthz":
            request = Request(scope, receive)
            if problem := await run_in_threadpool(self._problem, request):
                answer = await self._refuse_browser(request, problem) if is_browsing(request) else respond(problem)
        await answer(scope, receive, send)

    def _problem(self, request: Request) -> ProblemError | None:
        try:
            request.state.token = self._check(request)
        except UNAVAILABLE:
            return ProblemError(503, "the database is unavailable", headers={"Retry-After": "2"})
        except ProblemError as problem:
            return problem
        return None

    def _check(self, request: Request) -> tokens.Token | None:
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        bearer = secret.strip() if scheme.lower() == "bearer" else None
        secret, glance = bearer or request.cookies.get(COOKIE, ""), self._service.database.glance
        required = self._tokens_required or glance(tokens.required)
        if required:
            self._tokens_required = True
        token = glance(lambda connection: tokens.verify(connection, secret)) if secret and required else None

        if not required:
            self._check_host(request)
        if not (token and bearer):  # Another site's page can make a browser send a cookie, but not this header.
            self._check_origin(request)
        if not required or route_path(request.scope) == SIGN_IN:
            return token
        if token is None:
            detail = "the token is wrong or revoked" if secret else "send a token: `Authorization: Bearer TOKEN`"
            raise ProblemError(401, detail, headers={"WWW-Authenticate": "Bearer"})
        if not token.allows(needed := _scope_needed(request)):
            raise ProblemError(403, f"this needs a token with the {needed} scope; this one has {token.scope}")
        return token

    def _check_host(self, request: Request) -> None:
        """Refuse DNS rebinding: a page whose name was made to resolve to this machine still sends that name."""
        host = _hostname(f"//{request.headers.get('host', '')}")
        if not is_loopback(host) and host not in self._hosts:
            raise ProblemError(
                403,
                f"without tokens this service answers only as localhost, not as {host[:80]!r}: "
                "create a token, or list the name in WARMTUNE_ALLOWED_HOSTS",
            )

    def _check_origin(self, request: Request) -> None:
        """Refuse a request that another site's page made a browser send."""
        origin = request.headers.get("origin")
        if origin is None:
            foreign = request.method not in ("GET", "HEAD") and request.headers.get("sec-fetch-site") in _OTHER_SITES
        else:
            same = origin.partition("://")[2].lower() == request.headers.get("host", "").lower()
            foreign = not same and _hostname(origin) not in self._hosts
        if foreign:
            raise ProblemError(403, "requests from another site's pages are refused")


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _scope_needed(request: Request) -> tokens.Scope:
    path = route_path(request.scope)
    if path.startswith(_ADMIN_PATHS) or path.rstrip().endswith(_ADMIN_ACTIONS):  # A route also matches before a "\n".
        return "admin"
    return "read" if request.method in ("GET", "HEAD") or path in _READING_POSTS else "submit"
