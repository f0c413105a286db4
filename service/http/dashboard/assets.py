"""The stylesheet and scripts. plotly.js comes from the installed Python package, never from the internet."""

import functools
import gzip
import hashlib
import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

from fastapi import APIRouter, Request, Response

from service.problems import not_found
from service.workload_fields import OPS

router = APIRouter()


@dataclass(frozen=True)
class Asset:
    path: Path

    @functools.cached_property
    def url(self) -> str:
        """It changes with the file, so a browser may keep what it got for ever."""
        stat = self.path.stat()
        version = hashlib.sha256(f"{stat.st_size} {stat.st_mtime_ns}".encode()).hexdigest()[:12]
        return f"/static/{self.path.name}?v={version}"

    @functools.cached_property
    def compressed(self) -> bytes:
        return gzip.compress(self.path.read_bytes(), 3)

    @functools.cached_property
    def style_ids(self) -> list[str]:
        """plotly.js inlines a stylesheet for maps, which the pages' policy forbids, unless an element has its id."""
        return re.findall(r'getElementById\("([0-9a-f]{64})"\)', self.path.read_text(encoding="latin-1"))


@functools.cache
def assets() -> dict[str, Asset]:
    """By file name. Where plotly is not installed, pages go without their charts."""
    paths = list(Path(__file__).with_name("static").iterdir())
    plotly = importlib.util.find_spec("plotly")
    if plotly is not None and plotly.origin is not None:
        paths += Path(plotly.origin).parent.glob("package_data/plotly.min.js")
    return {path.name: Asset(path) for path in paths}


@router.get("/static/operators.css")
def get_operator_styles() -> Response:
    """The rules that hide the form's fields while an operator that lacks them is chosen."""
    rule = '.request:has([value="{0}"]:checked) [data-ops]:not([data-ops~="{0}"]) {{ display: none; }}\n'
    return Response("".join(map(rule.format, (*OPS, "json"))), media_type="text/css")


@router.get("/static/{name}")
def get_asset(name: str, request: Request) -> Response:
    asset = assets().get(name)
    if asset is None:
        raise not_found("file", name)
    media_type = "text/css" if name.endswith(".css") else "text/javascript"
    headers = {"Cache-Control": "private, max-age=31536000, immutable", "Vary": "Accept-Encoding"}
    if "gzip" in request.headers.get("accept-encoding", ""):
        return Response(asset.compressed, headers=headers | {"Content-Encoding": "gzip"}, media_type=media_type)
    return Response(asset.path.read_bytes(), headers=headers, media_type=media_type)
