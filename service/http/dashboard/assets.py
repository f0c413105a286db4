"""Stylesheets and scripts. plotly.js and Swagger UI come from installed packages, never from the internet."""

import functools
import gzip
import hashlib
import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html

from service.problems import not_found
from service.workload_fields import OPS

_PACKAGED = {"plotly": "package_data/plotly.min.js", "fastapi_offline": "static/swagger-ui*"}

router = APIRouter()


@dataclass(frozen=True)
class Asset:
    path: Path

    @functools.cached_property
    def url(self) -> str:
        """The file's address, which changes with the file, so that a browser may cache it for ever."""
        stat = self.path.stat()
        version = hashlib.sha256(f"{stat.st_size} {stat.st_mtime_ns}".encode()).hexdigest()[:12]
        return f"/static/{self.path.name}?v={version}"

    @functools.cached_property
    def compressed(self) -> bytes:
        return gzip.compress(self.path.read_bytes(), 3)

    @functools.cached_property
    def style_ids(self) -> list[str]:
        """The ids of the stylesheets that plotly.js would inline, against the pages' policy, if no element had them."""
        return re.findall(r'getElementById\("([0-9a-f]{64})"\)', self.path.read_text(encoding="latin-1"))


@functools.cache
def assets() -> dict[str, Asset]:
    """Return the assets by file name. The packages that hold some of them are located, and never imported."""
    paths = list(Path(__file__).with_name("static").iterdir())
    for package, pattern in _PACKAGED.items():
        if (spec := importlib.util.find_spec(package)) and spec.origin:
            paths += Path(spec.origin).parent.glob(pattern)
    return {path.name: Asset(path) for path in paths}


@router.get("/static/operators.css")
def get_operator_styles() -> Response:
    """Return the rules that hide the form's fields while an operator that lacks them is chosen."""
    rule = '.request:has([value="{0}"]:checked) [data-ops]:not([data-ops~="{0}"]) {{ display: none; }}\n'
    return Response("".join(map(rule.format, (*OPS, "json"))), media_type="text/css")


def _find(name: str) -> Asset:
    if name not in assets():
        raise not_found("file", name)
    return assets()[name]


@router.get("/docs")
def api_page(request: Request) -> Response:
    root = request.scope.get("root_path", "")
    return get_swagger_ui_html(
        openapi_url=f"{root}/openapi.json",
        title="warmtune API",
        swagger_js_url=root + _find("swagger-ui-bundle.js").url,
        swagger_css_url=root + _find("swagger-ui.css").url,
        swagger_favicon_url="data:,",
    )


@router.get("/static/{name}")
def get_asset(name: str, request: Request) -> Response:
    asset = _find(name)
    media_type = "text/css" if name.endswith(".css") else "text/javascript"
    headers = {"Cache-Control": "private, max-age=31536000, immutable", "Vary": "Accept-Encoding"}
    if "gzip" in request.headers.get("accept-encoding", ""):
        return Response(asset.compressed, headers=headers | {"Content-Encoding": "gzip"}, media_type=media_type)
    return Response(asset.path.read_bytes(), headers=headers, media_type=media_type)
