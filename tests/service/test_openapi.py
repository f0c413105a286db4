"""Requests generated from the OpenAPI spec, valid and not. None may get a 500, or an answer that the spec forbids."""

import os

import hypothesis
import pytest
from hypothesis import strategies

from tests.fixtures import matmul

schemathesis = pytest.importorskip("schemathesis")
from schemathesis.checks import not_a_server_error  # noqa: E402
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance  # noqa: E402

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 4))
CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]


def fuzz(operation, headers, real_id):
    """The statuses that it answered with."""
    statuses = set()
    cases = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]

    @hypothesis.settings(
        max_examples=EXAMPLES * (4 if operation.body else 1),
        derandomize=True,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategies.one_of(cases), strategies.booleans())
    def attempt(case, exists):
        if exists and real_id and case.path_parameters:
            case.path_parameters["id"] = real_id
        response = case.call(headers=headers)
        case.validate_response(response, checks=CHECKS)
        statuses.add(response.status_code)

    attempt()
    return statuses


def test_no_request_gets_a_500(store):
    job = store.tune(matmul())
    real_ids = {"/v1/jobs": job["id"], "/v1/schedules": job["best"]["schedule_id"]}
    real_ids["/v1/studies"] = store.open_study(space={"tile": [1, 2]})["id"]
    schema = schemathesis.openapi.from_asgi("/openapi.json", store.client.app, headers={"Host": "localhost"})
    token = store.client.post("/v1/tokens", json={"name": "fuzz", "scope": "admin"}).json()["token"]
    headers = {"Authorization": f"Bearer {token}"}
    statuses = set()
    for operation in (found.ok() for found in schema.get_all_operations()):
        statuses |= fuzz(operation, headers, real_ids.get(operation.path.partition("/{")[0]))
    assert {200, 202, 404, 422} <= statuses
