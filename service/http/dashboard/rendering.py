"""Renders templates as pages. Everything that a template writes is escaped, and errors are pages too."""

import base64
import contextlib
import functools
import hashlib
from collections.abc import Callable, Coroutine
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute

from history_db import workers
from history_db.database import UNAVAILABLE
from history_db.jobs import jobs
from service.http.api.errors import unavailable
from service.http.dashboard import formats
from service.http.dashboard.assets import assets
from service.http.prefix import route_path
from service.problems import ProblemError, invalid

if TYPE_CHECKING:
    import jinja2


def render(request: Request, template: str, status: int = 200, /, **values: Any) -> Response:
    """Render a page under the navigation bar, which shows how busy the service is."""
    activity = None
    if status != HTTPStatus.SERVICE_UNAVAILABLE:
        with contextlib.suppress(*UNAVAILABLE), request.app.state.service.database.read() as connection:
            activity = {state: jobs.count(connection, [state]) for state in jobs.OPEN}
            activity["workers"] = len(workers.alive(connection))
    token = getattr(request.state, "token", None)
    values |= {"section": route_path(request.scope).split("/")[1], "activity": activity, "token": token}
    values |= {f"may_{scope}": token is None or token.allows(scope) for scope in ("submit", "admin")}
    # plotly adds empty <style> elements, and fills them through the CSSOM, which the policy leaves alone.
    return _page(request, template, status, "", **values)


def render_problem(request: Request, problem: ProblemError) -> Response:
    return render(request, "error.html", problem.status, title=HTTPStatus(problem.status).phrase, problem=problem)


def render_alone(request: Request, template: str, status: int = 200, **values: Any) -> Response:
    """Render a page for a visitor with no token. Its stylesheet is inline, since they may fetch nothing else."""
    style = assets()["style.css"].path.read_text(encoding="utf-8")
    return _page(request, template, status, style, style=style, **values)


def _page(request: Request, template: str, status: int, allowed_style: str, /, **values: Any) -> Response:
    digest = base64.b64encode(hashlib.sha256(allowed_style.encode()).digest()).decode()
    headers = {
        "Content-Security-Policy": f"default-src 'none'; script-src 'self'; style-src 'self' 'sha256-{digest}'; "
        "img-src data:; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
        "Referrer-Policy": "same-origin",
        "Cache-Control": "no-store",
    }
    text = _templates().get_template(template).render(values, request=request, root=request.scope["root_path"])
    return HTMLResponse(text.encode(errors="replace"), status, headers)


@functools.cache
def _templates() -> "jinja2.Environment":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= formats.FILTERS
    environment.globals |= {"assets": assets(), "link": link}
    return environment


def link(path: str, *kept: dict[str, Any], **changed: Any) -> str:
    """Return the path with a query string, which leaves out the values that are None or empty."""
    merged = {name: value for query in (*kept, changed) for name, value in query.items()}
    query = urlencode({name: value for name, value in merged.items() if value not in (None, "")})
    return f"{path}?{query}" if query else path


class PageRoute(APIRoute):
    """A route that answers a problem with a page, where the API would answer with JSON."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        answer = super().get_route_handler()

        async def answer_or_explain(request: Request) -> Response:
            try:
                return await answer(request)
            except ProblemError as error:
                problem = error
            except RequestValidationError as error:
                problem = invalid(error.errors())
            except UNAVAILABLE as error:
                problem = unavailable(error)
            return await run_in_threadpool(render_problem, request, problem)

        return answer_or_explain
