"""`warmtune export` and `warmtune import`."""

from typing import Annotated

import typer

from service.cli.options import Json, Server, Token


def export(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Gzipped if it ends in .gz; - is standard output.")],
    server: Server = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Write the whole history to FILE, as data: without source, libraries or tokens."""
    from service.cli.history_files import export_file

    export_file(file, server, token, as_json=as_json)


def import_(
    path: Annotated[
        str, typer.Argument(metavar="PATH", help="An exported file or a MetaSchedule log folder; - is standard input.")
    ],
    server: Server = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Add an exported history, or a MetaSchedule log. A bad file, or the same one again, changes nothing."""
    from service.cli.history_files import import_path

    import_path(path, server, token, as_json=as_json)
