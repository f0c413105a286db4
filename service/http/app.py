"""The web application. It never loads the compiler."""

from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import Histogram

from history_db.health import HealthCheck
from service.context import Service
from service.http import dashboard
from service.http.api import (
    events,
    fleet,
    health,
    history,
    jobs,
    maintenance,
    models,
    savings,
    schedules,
    studies,
    tokens,
    wanted,
)
from service.http.api.errors import RESPONSES, answer_with_problems, respond
from service.http.api.parameters import refuse_stray_parameters
from service.http.auth import AuthMiddleware, is_browsing
from service.http.body_limits import BodyLimitMiddleware
from service.http.dashboard.rendering import render_problem
from service.http.prefix import PrefixMiddleware
from service.jobs.watcher import JobWatcher
from service.problems import ProblemError

_V1_ROUTERS = tuple(
    part.router
    for part in (jobs, events, schedules, wanted, models, studies, savings, history, maintenance, fleet, tokens)
)


def _answer_missing_route(request: Request, error: Any) -> Response:
    if is_browsing(request):
        return render_problem(
            request, ProblemError(error.status_code, f"there is no page at {request.url.path[:80]!r}")
        )
    detail = f"there is no route {request.method} {request.scope['path'][:80]!r}"
    return respond(ProblemError(error.status_code, detail, headers=error.headers))


def create_app(service: Service, *, guarded: bool = True) -> FastAPI:
    """Build the application.

    With `guarded=False` it checks no tokens. That is for a command in this process, whose user can write the store.
    """
    app = FastAPI(
        title="warmtune",
        version="1",
        summary="Finds the fastest kernel for a DNN operator, starting each search where similar ones ended.",
        docs_url=None,  # FastAPI's own pages fetch their scripts from the internet.
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    app.state.health_check = HealthCheck(service.database)
    app.state.job_watcher = JobWatcher(service)
    app.state.request_seconds = Histogram(
        "warmtune_request_seconds", "Time until the answer began.", ["route", "status"], registry=None
    )
    answer_with_problems(app)
    for status in (404, 405):
        app.add_exception_handler(status, _answer_missing_route)
    for router in _V1_ROUTERS:
        app.include_router(router, responses=RESPONSES, dependencies=[Depends(refuse_stray_parameters)])
    app.include_router(health.router, responses=RESPONSES)
    app.include_router(dashboard.router)
    app.add_middleware(BodyLimitMiddleware, request_seconds=app.state.request_seconds)
    if guarded:
        app.add_middleware(AuthMiddleware, service=service, refuse_browser=dashboard.signin.refuse_browser)
    app.add_middleware(PrefixMiddleware, prefix=service.settings.path_prefix)
    return app
