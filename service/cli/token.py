"""`warmtune token`."""

import json
import sys
from enum import StrEnum
from typing import Annotated, Any

import typer

from service.cli.options import Json, Server, Token
from service.problems import bad_field

app = typer.Typer(help="Create, list and revoke tokens.", no_args_is_help=True, rich_markup_mode=None)


class Scope(StrEnum):
    read = "read"
    submit = "submit"
    admin = "admin"


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="Who or what it is for.")] = "unnamed",
    scope: Annotated[Scope, typer.Option(help="Each includes those before it.")] = Scope.submit,
    quota: Annotated[int, typer.Option(help="How many of its jobs may be queued or running at once.")] = 1000,
    server: Server = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Print a new token. From the first one on, every request needs a token."""
    from service.cli.connection import connect

    with connect(server, token) as connection:
        body = json.dumps({"name": name, "scope": scope.value, "quota": quota})
        made = connection.call("POST", "/v1/tokens", content=body)
    print(json.dumps(made) if as_json else made["token"])
    if not as_json:
        print(f"Token {made['id']} has the {scope.value} scope. It will not be shown again.", file=sys.stderr)


@app.command("list")
def list_tokens(server: Server = None, token: Token = None, as_json: Json = False) -> None:
    """List the tokens, without their secrets."""
    from service.cli.connection import connect

    with connect(server, token) as connection:
        for entry in connection.items("/v1/tokens"):
            print(json.dumps(entry) if as_json else _describe(entry))


@app.command()
def revoke(
    which: Annotated[str, typer.Argument(metavar="ID", help="The token's id, or its name.")],
    server: Server = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Revoke a token, at once."""
    from service.cli.connection import connect

    with connect(server, token) as connection:
        known = list(connection.items("/v1/tokens"))
        ids = [t["id"] for t in known if t["id"] == which or (t["name"] == which and not t["revoked_at"])]
        if len(ids) != 1:
            raise bad_field(
                "ID", f"{which!r} names {', '.join(ids) or 'no token'}; `warmtune token list` shows the ids"
            )
        entry = connection.call("POST", f"/v1/tokens/{ids[0]}/revoke")
    print(json.dumps(entry) if as_json else _describe(entry))


def _describe(entry: dict[str, Any]) -> str:
    state = "revoked" if entry["revoked_at"] else "valid"
    return f"{entry['id']}  {state:7}  {entry['scope']:6}  quota {entry['quota']:<6}  {entry['name']}"
