"""What outside programs and old stores rely on. Anything may be added; nothing recorded in promised/ may go.

At a release, `python -m tests.service.test_promises` records the new names, and a store of the current schema.
"""

import gzip
import inspect
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
import typer
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import warmtune
from history_db.migrate import HEAD
from history_db.tables import metadata
from service import cli
from service.settings import Settings
from tests.fixtures import CPU, Scripted, Store, matmul

PROMISED = Path(__file__).parent / "promised"


def routes(spec):
    for path, operations in spec["paths"].items():
        for method, operation in operations.items():
            yield f"{method.upper()} {path}"
            yield from (f"{method.upper()} {path} {given['name']}" for given in operation.get("parameters", []))
    for name, schema in spec["components"]["schemas"].items():
        for field, described in schema.get("properties", {}).items():
            yield f"field {name.partition('-')[0]}.{field}"
            yield from (f"field {name.partition('-')[0]}.{field} {value}" for value in described.get("enum", []))


def commands(command, words):
    yield words
    yield from (f"{words} {flag}" for given in command.params for flag in given.opts + given.secondary_opts)
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{words} {name}")


def client():
    for name in warmtune.__all__:
        yield f"python {name}"
        owner = getattr(warmtune, name)
        members = {**getattr(owner, "__annotations__", {}), **vars(owner)} if inspect.isclass(owner) else {"": owner}
        for member, value in members.items():
            special = ("__call__",) if owner is warmtune.Kernel else ("__init__", "__call__")  # a client makes kernels
            if not member.startswith("_") or member in special:
                yield f"python {name}.{member}"
                parameters = inspect.signature(value).parameters if inspect.isfunction(value) else ()
                yield from (f"python {name}.{member} {parameter}" for parameter in parameters if parameter != "self")


def interface(store):
    settings = (f"WARMTUNE_{name.upper()}" for name in Settings.model_fields)
    command = typer.main.get_command(cli.app)
    return {*routes(store.client.app.openapi()), *commands(command, "warmtune"), *settings, *client()}


def test_no_route_field_command_setting_or_client_name_has_gone(sqlite_store):
    promised = set((PROMISED / "interface.txt").read_text().splitlines())
    assert sorted(promised - interface(sqlite_store)) == []


@pytest.mark.parametrize("packed", sorted(PROMISED.glob("store-*.sqlite.gz")), ids=lambda path: path.name)
def test_a_store_from_any_release_opens_whole(sqlite_settings, packed):
    sqlite_settings.home.mkdir()
    (sqlite_settings.home / "history.sqlite").write_bytes(gzip.decompress(packed.read_bytes()))

    store = Store(sqlite_settings)

    options = {"include_name": lambda name, kind, _: kind != "table" or name in metadata.tables}
    with store.database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection, opts=options), metadata) == []
    queued, seeded, cold = store.get("/v1/jobs")["items"]
    assert [job["status"] for job in (queued, seeded, cold)] == ["queued", "succeeded", "succeeded"]
    assert (seeded["seeds"][0]["workload"], seeded["saving"]["saved_s"]) == (cold["workload"], 2.0)
    assert [trial["latency_us"] for trial in store.get(f"/v1/jobs/{cold['id']}/trials")["items"]] == [20, None, 10]
    schedule = store.lookup(matmul()).json()["schedule"]
    assert store.client.get(f"/v1/schedules/{schedule['id']}/library").content == b"\x7fELF library"
    store.add_worker(CPU)
    assert store.submit(matmul())["repeat_of"] == cold["id"]
    assert store.run(queued, Scripted([(1, 5.0)]))["status"] == "succeeded"


def record():
    with tempfile.TemporaryDirectory() as home:
        store = Store(Settings(home=home, database_url=None))
        store.add_worker(CPU)
        store.tune(matmul(), [(1, 20.0), (2, None), (3, 10.0)])
        store.tune(matmul(k=96), [(1, 15.0)])
        store.submit(matmul(k=128))
        (PROMISED / "interface.txt").write_text("".join(f"{line}\n" for line in sorted(interface(store))))
        with closing(sqlite3.connect(f"{home}/history.sqlite")) as connection:
            connection.executescript(f"UPDATE workers SET host = 'host'; VACUUM INTO '{home}/copy'")
        (PROMISED / f"store-{HEAD}.sqlite.gz").write_bytes(gzip.compress(Path(home, "copy").read_bytes(), mtime=0))


if __name__ == "__main__":
    record()
