"""Signing in and out. The cookie holds the token itself, so revoking the token ends the session."""

import re
from http import HTTPStatus
from urllib.parse import quote, urlencode

from fastapi import APIRouter, Request, Response
from starlette.requests import ClientDisconnect

from history_db import tokens
from service.http.api.parameters import TheService
from service.http.auth import COOKIE, SIGN_IN
from service.http.body_limits import read_body
from service.http.dashboard.parameters import Posted, read_fields
from service.http.dashboard.rendering import render_alone
from service.http.prefix import route_path, see_other
from service.problems import ProblemError

KEPT_S = 30 * 86400
MAX_FORM_BYTES = 4000
"""A form up to this size is carried through sign-in. It travels in the address, whose length proxies limit."""

router = APIRouter()


@router.get(SIGN_IN)
def sign_in_page(request: Request, service: TheService, next: str = "/") -> Response:
    with service.database.read() as connection:
        if not tokens.required(connection):
            return see_other(request, _local(next))
    return render_alone(request, "signin.html", next=_local(next), error=None)


@router.post(SIGN_IN)
def sign_in(request: Request, service: TheService, fields: Posted) -> Response:
    secret, target = fields.get("token", ""), _local(fields.get("next", "/"))
    with service.database.read() as connection:
        if tokens.verify(connection, secret) is None:
            return render_alone(request, "signin.html", 401, next=target, error="This token is wrong or revoked.")
    response = see_other(request, target)
    # Behind a proxy that ends TLS, only the browser's Origin tells that it came over HTTPS.
    secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
    response.set_cookie(
        COOKIE, secret, KEPT_S, path=_cookie_path(request), secure=secure, httponly=True, samesite="lax"
    )
    return response


@router.post("/signout")
def sign_out(request: Request) -> Response:
    response = see_other(request, SIGN_IN)
    response.delete_cookie(COOKIE, _cookie_path(request))
    return response


async def refuse_browser(request: Request, problem: ProblemError) -> Response:
    """Answer a browser that `service.http.auth` has refused. One without a valid token is sent to sign in."""
    if problem.status != HTTPStatus.UNAUTHORIZED:
        title = HTTPStatus(problem.status).phrase
        return render_alone(request, "refused.html", problem.status, title=title, problem=problem)
    if route_path(request.scope) == "/signout":
        return sign_out(request)
    return see_other(request, f"{SIGN_IN}?next={quote(await _page_to_return_to(request), errors='replace')}")


async def _page_to_return_to(request: Request) -> str:
    """Return the address that was asked for or, after a post, that of the form's page with what was typed."""
    path, query = route_path(request.scope), request.scope["query_string"].decode("latin-1")
    if request.method == "POST" and path == "/jobs/new":
        try:
            query = urlencode(read_fields(await read_body(request, MAX_FORM_BYTES)))
        except (ProblemError, ClientDisconnect):
            query = ""
    elif request.method == "POST":
        path = re.sub("/(cancel|pin|unpin|rebuild)$", "", path)
    return f"{path}?{query}" if query else path


def _cookie_path(request: Request) -> str:
    return request.scope["root_path"] or "/"


def _local(path: str) -> str:
    """Return the path if it is on this site, and otherwise `/`. A sign-in link must not lead on to another site."""
    return path if re.fullmatch(r"(/|(/[A-Za-z0-9_.-]+)+)(\?[!-~]*)?", path) else "/"
