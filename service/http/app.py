"""The web application. It never loads the compiler."""

from typing import Any

from fastapi import Depends, FastAPI
from prometheus_client import Histogram

from service.context import Service
from service.http import dashboard
from service.http.api import fleet, health, history, jobs, models, savings, schedules, tokens
from service.http.api.errors import RESPONSES, answer_with_problems
from service.http.api.parameters import refuse_stray_parameters
from service.http.auth import Guard
from service.http.body_limits import Intake

_V1_ROUTERS = tuple(part.router for part in (jobs, schedules, models, savings, history, fleet, tokens))


def create_app(service: Service, *, guarded: bool = True) -> FastAPI:
    """Without `guarded` it is for a command in this process, whose user can already write the store."""
    app = _new_app(
        title="warmtune",
        version="1",
        summary="Finds the fastest kernel for a DNN operator, starting each search where similar ones ended.",
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    app.state.request_seconds = Histogram(
        "warmtune_request_seconds", "Time until the answer began.", ["route", "status"], registry=None
    )
    answer_with_problems(app)
    for router in _V1_ROUTERS:
        app.include_router(router, responses=RESPONSES, dependencies=[Depends(refuse_stray_parameters)])
    app.include_router(health.router, responses=RESPONSES)
    app.include_router(dashboard.router)
    app.add_middleware(Intake, request_seconds=app.state.request_seconds)
    if guarded:
        app.add_middleware(Guard, service=service)
    return app


def _new_app(**options: Any) -> FastAPI:
    try:
        from fastapi_offline import FastAPIOffline
    except ImportError:  # an offline install without it: the stock page would fetch its scripts from the internet
        return FastAPI(docs_url=None, **options)
    return FastAPIOffline(**options)
