"""Turns every error into RFC 9457 problem details."""

import json
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from history_db.database import UNAVAILABLE, cause
from service.logs import log
from service.problems import ProblemError, bad_field, invalid

MEDIA_TYPE = "application/problem+json"


class FieldError(BaseModel):
    field: str = Field(examples=["workload.stride"])
    message: str


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[FieldError] = []


RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Problem, "description": "The request is at fault."},
    503: {"model": Problem, "description": "The database is down or full. Try again."},
}


def respond(problem: ProblemError) -> Response:
    body = {
        "type": "about:blank",
        "title": HTTPStatus(problem.status).phrase,
        "status": problem.status,
        "detail": problem.detail,
        "errors": [{"field": field, "message": message} for field, message in problem.errors],
    }
    # The body uses ASCII escapes, since quoted input may hold lone surrogates, which UTF-8 cannot encode.
    return Response(json.dumps(body), problem.status, problem.headers, MEDIA_TYPE)


def unavailable(error: BaseException) -> ProblemError:
    log.debug("the database is unavailable: %s", cause(error))
    return ProblemError(503, f"the database is unavailable: {cause(error)}", headers={"Retry-After": "2"})


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, ProblemError):
        return respond(error)
    if isinstance(error, RequestValidationError):
        return respond(invalid(error.errors()))
    if isinstance(error, HTTPException) and error.status_code == HTTPStatus.NO_CONTENT:
        return Response(status_code=error.status_code)
    if isinstance(error, HTTPException) and isinstance(error.__cause__, ValueError):
        return respond(bad_field("body", "not valid JSON: it is not text, or a number in it is too long"))
    if isinstance(error, HTTPException):
        return respond(ProblemError(error.status_code, error.detail, headers=error.headers))
    if isinstance(error, UNAVAILABLE):
        return respond(unavailable(error))
    return respond(ProblemError(500, "the service failed; its log has the cause"))


def answer_with_problems(app: FastAPI) -> None:
    """Install the handlers that answer errors as problem details, and describe them in the OpenAPI spec."""
    for kind in (ProblemError, RequestValidationError, HTTPException, *UNAVAILABLE, Exception):
        app.add_exception_handler(kind, _handle)

    describe = app.openapi

    def describe_with_media_type() -> dict[str, Any]:
        """Correct the problems' media type, since FastAPI lists every model under application/json."""
        spec = describe()
        for operation in (operation for path in spec["paths"].values() for operation in path.values()):
            for status in RESPONSES:
                content = operation["responses"].get(str(status), {}).get("content", {})
                for media_type in set(content) - {MEDIA_TYPE}:
                    content[MEDIA_TYPE] = content.pop(media_type)
        spec["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        spec["security"] = [{"token": []}, {}]
        return spec

    app.openapi = describe_with_media_type  # type: ignore[method-assign]
