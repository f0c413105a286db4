"""The form that submits a job. It only shapes text into a request: the API's own checks judge it."""

import json
import re
from collections.abc import Mapping
from typing import Any, get_args

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import ValidationError

from history_db import devices
from service.context import Service
from service.http.api.parameters import Caller, TheService
from service.http.dashboard.parameters import OPS, STRATEGIES, Posted
from service.http.dashboard.rendering import PageRoute, render
from service.jobs import submit
from service.jobs.requests import BudgetRequest, JobRequest
from service.problems import ProblemError, bad_field, invalid
from service.workload_fields import FIELDS, Kind, WorkloadFieldInfo
from tuner.ops import OPERATORS, Workload, parse_workload

_SWITCHES = ("history", "compare", "force")
_FIRST_OP = "matmul"

router = APIRouter(route_class=PageRoute)


@router.get("/jobs/new")
def form_page(request: Request, service: TheService, workload: str = "", device: str = "auto") -> Response:
    """With `workload`, the form that tunes it again."""
    fields = _examples() | {"op": _FIRST_OP, "history": "on", "device": device}
    if workload:
        try:
            fields |= _spelled(parse_workload(_decoded(workload))) | {"force": "on"}
        except ValidationError as error:
            raise invalid(error.errors()) from None
    return _show(request, service, fields, {})


@router.post("/jobs/new")
def submit_form(request: Request, service: TheService, token: Caller, fields: Posted) -> Response:
    try:
        job = submit.submit(service, _request(fields), token)
    except ProblemError as problem:
        return _show(request, service, fields, _placed(problem, fields), problem.status)
    return RedirectResponse(f"/jobs/{job.id}", 303)


def _show(
    request: Request, service: Service, fields: Mapping[str, str], errors: Mapping[str, str], status: int = 200
) -> Response:
    with service.database.read() as connection:
        offered = [entry for entry in devices.current(connection) if entry.offered_at is not None]
    choices = {"ops": OPS, "strategies": STRATEGIES, "offered": offered, "workload_fields": _in_form_order()}
    return render(request, "form.html", status, fields=fields, errors=errors, budget=BudgetRequest(), **choices)


def _request(fields: Mapping[str, str]) -> JobRequest:
    given = {name: text for name, text in fields.items() if text}
    if given.get("op") == "json":
        workload = _decoded(given.get("workload", ""))
    else:  # the other operators' fields are sent too, though hidden
        names = ["op", *(name for name, field in FIELDS.items() if given.get("op") in field.ops)]
        workload = {name: _value(name, given[name]) for name in names if name in given}
    body: dict[str, Any] = {
        "workload": workload,
        "budget": {name: given[name] for name in BudgetRequest.model_fields if name in given},
        **{name: given[name] for name in ("device", "strategy", "seed", "priority") if name in given},
        **{name: name in given for name in _SWITCHES},
    }
    try:
        return JobRequest.model_validate(body)
    except ValidationError as error:
        raise invalid(error.errors()) from None


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise bad_field("workload", f"not valid JSON: {error}") from None


def _value(name: str, text: str) -> str | list[str]:
    if FIELDS[name].kind == "words":
        return re.findall(r"[^\s,+]+", text)
    parts = re.split(r"[\s,xX×]+", text)
    return parts if FIELDS[name].kind == "sizes" and len(parts) > 1 else text


def _spelled(workload: Workload) -> dict[str, str]:
    """The workload as it would be typed."""
    fields = {}
    for name, value in workload.model_dump(exclude_defaults=True).items():
        joint = "+" if FIELDS[name].kind == "words" else "," if name == "padding" else "x"
        fields[name] = joint.join(map(str, value)) if isinstance(value, tuple) else str(value)
    return fields


def _examples() -> dict[str, str]:
    """The required fields of every operator's first example, so that the form is valid whichever is chosen."""
    examples = (parse_workload(OPERATORS[op].examples[0]) for op in (*OPS, _FIRST_OP))
    return {name: text for example in examples for name, text in _spelled(example).items()}


def _in_form_order() -> list[WorkloadFieldInfo]:
    """The fields without `op`: first those that some operator requires, then the others by kind."""
    examples, kinds = _examples(), get_args(Kind)
    fields = (field for field in FIELDS.values() if field.name != "op")
    return sorted(fields, key=lambda field: (field.name not in examples, kinds.index(field.kind)))


def _placed(problem: ProblemError, fields: Mapping[str, str]) -> dict[str, str]:
    """Each message under the name of the input that it is about; under "", one about no input."""
    placed: dict[str, str] = {} if problem.errors else {"": problem.detail}
    for path, message in problem.errors:
        name, *inner = path.split(".")
        if name == "workload" and inner and fields.get("op") == "json":
            message = f"{'.'.join(inner)}: {message}"
        elif name in ("workload", "budget") and inner:
            name = inner[0]
        if message not in placed.get(name, ""):
            placed[name] = f"{placed[name]}; {message}" if name in placed else message
    return placed
