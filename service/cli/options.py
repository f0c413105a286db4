"""Arguments and options that commands share."""

from typing import Annotated

import typer

File = Annotated[str, typer.Argument(metavar="FILE", help="One workload or a list of them; - is standard input.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON only.")]
Server = Annotated[
    str | None,
    typer.Option(metavar="URL", envvar="WARMTUNE_SERVER", help="A service to use instead of the local store."),
]
Token = Annotated[str | None, typer.Option("--token", envvar="WARMTUNE_TOKEN", help="The token for that service.")]
Device = Annotated[str, typer.Option("--device", help="auto, cuda, cpu, or a device's id.")]
DeviceFilter = Annotated[
    str | None, typer.Option("--device", help="Only auto, cuda, cpu, or a device's id.", show_default=False)
]
OpFilter = Annotated[str | None, typer.Option("--op", help="Only this operator.", show_default=False)]
