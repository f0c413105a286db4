"""The form that submits a job. It reads its inputs as workload files are read, and the API's own checks judge them."""

import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any, get_args

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError

from history_db import devices
from history_db.database import new_id
from service.context import Service
from service.http.api.parameters import Caller, TheService
from service.http.dashboard.parameters import OPS, STRATEGIES, Posted
from service.http.dashboard.rendering import PageRoute, render
from service.http.prefix import see_other
from service.jobs import submit
from service.jobs.requests import BudgetRequest, JobRequest
from service.problems import ProblemError, bad_field, invalid
from service.reader.fields import value_from_text, whole_number
from service.reader.text import InputError
from service.workload_fields import FIELDS, Kind, WorkloadFieldInfo
from tuner.ops import OPERATORS, Workload, parse_workload
from warmtune._runtime.signature import RANGED_FIELDS

_SWITCHES = ("history", "compare", "force")
_WHOLE_NUMBERS = ("max_trials", "seed", "priority")
_USUAL_OPS = ("matmul", "conv2d")
"""The form starts on the first of these, and their examples fill the fields that other operators share."""

router = APIRouter(route_class=PageRoute)


@router.get("/jobs/new")
def form_page(request: Request, service: TheService) -> Response:
    """Show the form, filled in from the address.

    An address with `op` holds a whole form that was interrupted by sign-in. One with `workload` tunes that again.
    """
    fields = dict(request.query_params)
    if "op" not in fields:
        workload = fields.pop("workload", "")
        again = _spelled(_pasted_workload(workload)) | {"force": "on"} if workload else {}
        fields = _examples() | {"op": _USUAL_OPS[0], "history": "on"} | again | fields
    return _show(request, service, fields, {})


@router.post("/jobs/new")
def submit_form(request: Request, service: TheService, token: Caller, fields: Posted) -> Response:
    try:
        job = submit.submit(service, _request(fields), token, _idempotency_key(fields))
    except ProblemError as problem:
        return _show(request, service, fields, _placed(problem), problem.status)
    return see_other(request, f"/jobs/{job.id}")


def _idempotency_key(fields: Mapping[str, str]) -> str | None:
    """Return a key that makes a second click on Submit give the same job, unless the form was edited in between."""
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest() if "form_id" in fields else None


def _show(
    request: Request, service: Service, fields: Mapping[str, str], errors: Mapping[str, str], status: int = 200
) -> Response:
    with service.database.read() as connection:
        offered = [entry for entry in devices.current(connection) if entry.offered_at is not None]
    choices = {"ops": OPS, "strategies": STRATEGIES, "offered": offered, "workload_fields": _in_form_order()}
    choices["ranged_ops"] = [op for op in OPS if any(op in FIELDS[name].ops for name in RANGED_FIELDS)]
    return render(
        request, "form.html", status, fields=fields, errors=errors, budget=BudgetRequest(), form_id=new_id(), **choices
    )


def _request(fields: Mapping[str, str]) -> JobRequest:
    given = {name: text for name, text in fields.items() if text}
    if given.get("op") == "json":
        workload: Any = _pasted_workload(given.get("workload", ""))
    else:  # The other operators' fields are sent too, though they are hidden.
        workload = _values(given, ["op", *(name for name, field in FIELDS.items() if given.get("op") in field.ops)])
    body = {
        "workload": workload,
        "budget": _values(given, BudgetRequest.model_fields),
        **_values(given, ("device", "strategy", "seed", "priority")),
        **{name: name in given for name in _SWITCHES},
    }
    try:
        return JobRequest.model_validate(body)
    except ValidationError as error:
        raise invalid(error.errors()) from None


def _pasted_workload(text: str) -> Workload:
    from service.reader.json_values import read_json  # The API must run without the rapidjson that this imports.

    try:
        found = list(itertools.islice(read_json(text), 2)) if "{" in text else []
    except InputError as error:
        raise bad_field("workload", str(error)) from None
    if len(found) != 1:
        raise bad_field("workload", "not valid JSON for one workload, which is a single JSON object")
    return found[0]


def _values(given: Mapping[str, str], names: Iterable[str]) -> dict[str, Any]:
    """Return the values of the named inputs, read as the cells of a workload file are."""
    values = {}
    for name in filter(given.__contains__, names):
        try:
            if name in FIELDS:
                values[name] = value_from_text(name, given[name])
            else:
                values[name] = whole_number(given[name][:40]) if name in _WHOLE_NUMBERS else given[name]
        except ValueError as error:
            raise bad_field(name, str(error)) from None
    return {name: value for name, value in values.items() if value is not None}


def _spelled(workload: Workload) -> dict[str, str]:
    """Return the workload's fields as they would be typed."""
    fields = {}
    for name, value in workload.model_dump(exclude_defaults=True).items():
        joint = "+" if FIELDS[name].kind == "words" else "," if name == "padding" else "x"
        if FIELDS[name].kind == "json":
            fields[name] = "\n".join(value) if name == "define" else json.dumps(value)
        elif isinstance(value, dict):
            fields[name] = "{min}..{max}".format_map(value)
        elif isinstance(value, tuple):
            is_plain = all(str(item).isalnum() and item != "x" for item in value)
            fields[name] = (joint if is_plain else ", ").join(map(str, value))
        else:
            fields[name] = str(value)
    return fields


@functools.cache
def _examples() -> dict[str, str]:
    """Return the required fields of every operator's first example, so that the form is valid whichever is chosen."""
    fields: dict[str, str] = {}
    for op in (*_USUAL_OPS, *OPS):
        example, declared = OPERATORS[op].examples[0], OPERATORS[op].request_fields()
        for name, text in _spelled(parse_workload(example)).items():
            if declared[name].is_required():  # One number for all axes suits convolutions of every rank.
                fields.setdefault(name, text.partition("x")[0] if FIELDS[name].kind == "sizes" else text)
    return fields


def _in_form_order() -> list[WorkloadFieldInfo]:
    """Return the fields other than `op`: first those that some operator requires, then the others by kind."""
    examples, kinds = _examples(), get_args(Kind)
    fields = (field for field in FIELDS.values() if field.name != "op")
    return sorted(fields, key=lambda field: (field.name not in examples, kinds.index(field.kind)))


def _placed(problem: ProblemError) -> dict[str, str]:
    """Return each message under the name of the input that it is about, or under "" if it is about none."""
    placed: dict[str, str] = {} if problem.errors else {"": problem.detail}
    for path, message in problem.errors:
        name, *inner = path.split(".")
        if name in ("workload", "budget") and inner:
            name = inner[0]
        if message not in placed.get(name, ""):
            placed[name] = f"{placed[name]}; {message}" if name in placed else message
    return placed
