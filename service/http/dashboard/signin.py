"""Signing in and out. The cookie holds the token itself, so revoking the token ends the session."""

import re

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from history_db import tokens
from service.http.api.parameters import TheService
from service.http.auth import COOKIE, SIGN_IN
from service.http.dashboard.parameters import Posted
from service.http.dashboard.rendering import render_alone

KEPT_S = 30 * 86400

router = APIRouter()


@router.get(SIGN_IN)
def sign_in_page(service: TheService, next: str = "/") -> Response:
    with service.database.read() as connection:
        if not tokens.required(connection):
            return RedirectResponse(_local(next), 303)
    return render_alone("signin.html", next=_local(next), error=None)


@router.post(SIGN_IN)
def sign_in(request: Request, service: TheService, fields: Posted) -> Response:
    secret, target = fields.get("token", ""), _local(fields.get("next", "/"))
    with service.database.read() as connection:
        if tokens.verify(connection, secret) is None:
            return render_alone("signin.html", 401, next=target, error="This token is wrong or revoked.")
    response = RedirectResponse(target, 303)
    # Behind a proxy that ends TLS, only the browser's Origin tells that it came over HTTPS.
    secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
    response.set_cookie(COOKIE, secret, KEPT_S, secure=secure, httponly=True, samesite="lax")
    return response


@router.post("/signout")
def sign_out() -> Response:
    response = RedirectResponse(SIGN_IN, 303)
    response.delete_cookie(COOKIE)
    return response


def _local(path: str) -> str:
    """Return the path if it is on this site, and otherwise `/`. A sign-in link must not lead on to another site."""
    return path if re.fullmatch(r"(/|(/[A-Za-z0-9_.-]+)+)(\?[!-~]*)?", path) else "/"
