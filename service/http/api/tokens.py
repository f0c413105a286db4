"""The routes that manage tokens. `service.http.auth` lets only admins reach them."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from history_db import tokens
from history_db.pages import Page
from history_db.tokens import NewToken, Scope, Token
from service.http.api.parameters import Cursor, Limit, TheService, plain_id
from service.jobs.requests import Request
from service.problems import not_found
from tuner.ops.lib.fields import Number

router = APIRouter(prefix="/v1/tokens", tags=["tokens"])


class TokenRequest(Request):
    name: str = Field(min_length=1, max_length=100, pattern=r"^[^\x00-\x1f\x7f-\x9f]+$")
    scope: Scope = "submit"
    quota: Annotated[int, Field(ge=1, le=1_000_000), Number] = 1000


@router.post("", status_code=201)
def create_token(request: TokenRequest, service: TheService) -> NewToken:
    """Create a token. Once the first one exists, every request needs a token."""
    with service.database.write() as connection:
        return tokens.create(connection, request.name, request.scope, request.quota)


@router.get("")
def list_tokens(service: TheService, limit: Limit = 100, cursor: Cursor = None) -> Page[Token]:
    with service.database.read() as connection:
        return tokens.page(connection, limit, cursor)


@router.post("/{id}/revoke")
def revoke_token(id: str, service: TheService) -> Token:
    with service.database.write() as connection:
        token = tokens.revoke(connection, plain_id("token", id))
    if token is None:
        raise not_found("token", id)
    return token
